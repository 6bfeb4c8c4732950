"""What an export, a mean or an import may be called, and what it may replace.

Only an earlier output is replaced unasked. Its contents do not tell it from a Trainer's checkpoint or a
pretrained model, so each output bears a mark. docs/formats.md says where.
"""

import hashlib
import os
import posixpath
import struct
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import IO

import xxhash

from lightning_kit.core.messages import first_names
from lightning_kit.errors import ConfigError, LightningKitError
from lightning_kit.io.storage import (
    TEMPORARY,
    PathLike,
    absolute,
    atomic_write,
    discard,
    folder_of,
    is_local,
    is_same,
    kind_of,
    locate,
    make_folder,
    names_in,
    real_path,
    refuse_special_file,
    scratch_folder,
)

OUTPUT_MARK = "lightning-kit output"
MANIFEST = ".lightning-kit-output"

EXECUTABLE_SUFFIXES = (".pt2", ".onnx")
_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".tar", ".pkl")
_OTHER_SUFFIXES = (
    *(*EXECUTABLE_SUFFIXES, ".gguf", ".engine", ".tflite", ".mlpackage", ".pb", ".keras", ".h5"),
    *(".npz", ".npy", ".msgpack", ".json", ".gz"),
)
_OVERWRITE = "Choose another path, or pass overwrite=True (--overwrite)."

Writer = Callable[[IO[bytes]], object]


def suffix_of(path: PathLike) -> str:
    name = absolute(path) if is_local(path) else locate(path)[1].partition("?")[0]
    return posixpath.splitext(name.rstrip("/"))[1].lower()


def format_of(out: PathLike) -> str:
    """The format for a name. `check_suffix` refuses one that promises a third."""
    return "lightning" if suffix_of(out) == ".ckpt" else "safetensors"


def check_suffix(out: PathLike, format: str) -> None:
    """Refuse a name that promises another format. An unknown suffix promises nothing."""
    files = {
        "safetensors": (".safetensors",),
        "lightning": _TORCH_SUFFIXES,
        "executable": EXECUTABLE_SUFFIXES,
    }
    own = files.get(format, ())
    if suffix_of(out) in {".safetensors", *_TORCH_SUFFIXES, *_OTHER_SUFFIXES}.difference(own):
        remedy = f"End it in {own[0]}" if own else "Name a folder"
        kind = "a file of torch.save's" if format == "lightning" else format
        raise ConfigError(
            f"{out} would hold {kind}, which its suffix belies. {remedy}, or choose another format."
        )


def refuse_inputs(out: PathLike, inputs: Iterable[PathLike]) -> None:
    """An output has less than its input, so not even `overwrite` replaces that."""
    for path in inputs:
        is_within = real_path(out).startswith(f"{real_path(path)}/")
        if (is_within or is_same(out, path)) and kind_of(path):
            raise ConfigError(
                f"Writing onto {path} itself would lose its other weights, with no way back. Choose "
                "another path."
            )


def check_file(out: PathLike, format: str, *, overwrite: bool | None) -> None:
    """Refuse a name that belies the format, or that is taken by anything but an earlier output.

    `overwrite` is None where the user has no such argument.
    """
    check_suffix(out, format)
    refuse_special_file(out)
    kind = kind_of(out)
    if kind == "directory" or str(out).endswith(("/", os.sep)):
        raise ConfigError(f"Cannot write {out}: it is a folder, and the result is one file. Name a file.")
    if kind and not overwrite and not _is_output(out):
        remedy = "Choose another path." if overwrite is None else _OVERWRITE
        raise ConfigError(f"{out} exists, and is no earlier export or mean. {remedy}")


def _is_output(path: PathLike) -> bool:
    filesystem, inner = locate(path)
    with filesystem.open(inner, "rb", block_size=2**16) as file:
        start = file.read(256)
        if not start:  # An empty file, as `tempfile` makes, has nothing to lose.
            return True
        if f'"made_as":"{OUTPUT_MARK}"'.encode() in start:  # the metadata of safetensors
            return True
        file.seek(max(filesystem.size(inner) - len(OUTPUT_MARK), 0))
        return bool(file.read() == OUTPUT_MARK.encode())


def mark_as_output(file: IO[bytes]) -> None:
    """Give a finished zip the mark as its comment, whose length is the zip's last two bytes."""
    file.seek(-2, os.SEEK_END)
    file.write(struct.pack("<H", len(OUTPUT_MARK)) + OUTPUT_MARK.encode())


def refuse_file(out: PathLike) -> None:
    if kind_of(out) == "file":
        raise ConfigError(f"{out} is a file, and the result is a folder. Name a folder.")


def check_folder(out: PathLike, names: Iterable[str], rivals: tuple[str, ...], *, overwrite: bool) -> None:
    """Refuse to put these files into a folder that has another model.

    A file whose name starts with one of `rivals` would be loaded with the new ones, or in their place.
    """
    refuse_file(out)
    present = set(names_in(out))
    listed = _listed(out)
    replaced = [] if overwrite else sorted(present.intersection(names))
    if taken := [name for name in replaced if _line(posixpath.join(absolute(out), name), name) not in listed]:
        raise ConfigError(
            f"{out} has {first_names(taken)}, edited or not from an earlier export. {_OVERWRITE}"
        )
    if stale := sorted(name for name in present.difference(names) if name.startswith(rivals)):
        raise ConfigError(
            f"{out} already holds {first_names(stale)}, which from_pretrained would load too. "
            "Choose another folder."
        )


def _line(path: PathLike, name: str) -> str:
    """A file's entry in the manifest."""
    filesystem, inner = locate(path)
    with filesystem.open(inner, "rb") as file:
        return f"{hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()} {name}"


def _write_manifest(folder: str, lines: Iterable[str]) -> None:
    with atomic_write(posixpath.join(folder, MANIFEST)) as file:
        file.write("".join(f"{line}\n" for line in sorted(lines)).encode())


def _listed(folder: PathLike) -> list[str]:
    filesystem, inner = locate(posixpath.join(absolute(folder), MANIFEST))
    return filesystem.read_text(inner, "utf-8").splitlines() if filesystem.exists(inner) else []


def write_folder(out: PathLike, files: Mapping[str, Writer], config: str) -> None:
    """Write all the files before any is replaced.

    The one called `config` leaves first and arrives last, so that a mixture of two exports never loads.
    """
    make_folder(out)
    folder = absolute(out)
    lines = set()
    with ExitStack() as replacing:
        for name in sorted(files, key=lambda name: name != config):
            file = replacing.enter_context(atomic_write(posixpath.join(folder, name)))
            files[name](file)
            file.flush()
            lines.add(_line(file.name, name))
        _write_manifest(folder, lines.union(_listed(out)))  # An export that is cut short can be repeated.
        discard(posixpath.join(folder, config))
    _write_manifest(folder, lines)


def scratch_near(out: PathLike) -> AbstractContextManager[Path]:
    """A temporary folder on the disk of an output, if it has one. The system's own may be in memory."""
    places = [absolute(out), *map(str, Path(absolute(out)).parents)] if is_local(out) else []
    return scratch_folder(next(filter(os.path.isdir, places), None))


def check_writable(path: PathLike) -> None:
    """Refuse, before a long job, a path at which no file can be put. Its folder need not exist yet."""
    refuse_special_file(path)
    try:
        if kind_of(path) == "directory":
            raise IsADirectoryError("it is a folder")
        _write_probe(folder_of(path))
    except LightningKitError:
        raise
    except Exception as error:  # Each server has errors of its own.
        raise ConfigError(f"{path} cannot be written: {error}. Choose another path.") from error


def _write_probe(folder: str) -> None:
    if is_local(folder):
        nearest = next(each for each in (Path(folder), *Path(folder).parents) if os.path.lexists(each))
        tempfile.TemporaryFile(dir=nearest).close()
        return
    probe = posixpath.join(folder, f".{uuid.uuid4().hex}{TEMPORARY}")
    make_folder(folder)
    with atomic_write(probe):
        pass
    discard(probe)
