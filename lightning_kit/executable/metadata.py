"""What a checkpoint or an executable says about itself, and whether it is whole."""

import zipfile
from pathlib import Path
from typing import Any

from lightning_kit.checkpoint.formats import local_checkpoint, open_checkpoint
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import NonfiniteSection
from lightning_kit.checkpoint.summary import entries_and_sections, summary
from lightning_kit.core.content import address, content_size
from lightning_kit.core.nested import tensors_in
from lightning_kit.executable.load import read_record
from lightning_kit.executable.onnx_file import fetch_and_verify, is_onnx, read_onnx_record
from lightning_kit.executable.record import Record
from lightning_kit.io.storage import PathLike
from lightning_kit.io.zips import has_checksums, verify_archive
from lightning_kit.nonfinite.mark import mark_of


def read_metadata(path: PathLike, *, trusted: bool = False) -> dict[str, Any]:
    """Describe a checkpoint or an executable, without reading its weights.

    Args:
        path: The file or sharded folder.
        trusted: Open a checkpoint's pickled objects. Without it, no code from the file runs.

    Returns:
        The fields of the file's record. A checkpoint also has `step`, `epoch`, `config`, `evaluated` (the set
        in its `state_dict`), `averages` (the count of updates for each), `layout` (another library's
        average), `sizes`, `omitted`, `base_size`, `base_file` and `nonfinite`, whose `last_finite` names the
        last good file.
    """
    with local_checkpoint(path) as local_path:
        reader = _open(local_path, path, trusted=trusted, check_bytes=False)
    if isinstance(reader, Record):
        return reader.to_dict()
    sizes = _sizes(entries_and_sections(reader.checkpoint))
    nonfinite = reader.sections.nonfinite
    return {
        **summary(reader.checkpoint, reader.evaluated, reader.updates, sizes),
        "layout": ", ".join(dict.fromkeys(each.layout for each in reader.foreign.values())) or None,
        "nonfinite": nonfinite.summary() if nonfinite else None,
    }


def verify(path: PathLike, *, trusted: bool) -> tuple[str, NonfiniteSection | None, bool]:
    """Check a file and its base file. Returns the base's state, any mark, and whether there are checksums."""
    with local_checkpoint(path) as local_path:
        reader = _open(local_path, path, trusted=trusted, check_bytes=True)
        if isinstance(reader, Record):
            return "included", None, is_onnx(path) or has_checksums(local_path)
        with open_checkpoint(local_path, trusted=trusted) as container:
            is_checked = container.has_checksums()
    mark = mark_of(reader)
    reader.check_unchanged()
    return _verify_base(reader), mark, is_checked


def _verify_base(reader: CheckpointReader) -> str:
    if not reader.sections.base.tensors:
        return "included"
    if reader.sections.base.file is None:
        return "not saved"
    reader.state()
    return "verified"


def _open(local_path: Path, path: PathLike, *, trusted: bool, check_bytes: bool) -> CheckpointReader | Record:
    if is_onnx(path):
        onnx_record = read_onnx_record(local_path, path)
        if check_bytes:
            fetch_and_verify(local_path, path)
        return onnx_record
    record = read_record(local_path, path) if zipfile.is_zipfile(local_path) else None
    if record is None:
        return CheckpointReader(
            path, trusted=trusted, read_tensors=check_bytes, mapped=True, downloaded=local_path
        )
    if check_bytes:
        verify_archive(local_path, path)
    return record


def _sizes(sections: dict[str, Any]) -> dict[str, int]:
    sizes = {}
    for name, section in sections.items():
        distinct = {address(tensor): tensor for tensor in tensors_in(section).values()}
        sizes[name] = sum(t.nbytes if t.is_meta else content_size(t) for t in distinct.values())
    return sizes
