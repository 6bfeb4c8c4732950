"""Reading an executable: a `torch.export` archive or an ONNX file, with the kit's record inside."""

import json
import threading
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from lightning_kit import __version__
from lightning_kit.core.arguments import choice
from lightning_kit.core.versions import require
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.executable.call_check import CallCheck, show_all
from lightning_kit.executable.onnx_file import RECORD_LIMIT, fetch_and_verify, is_onnx, read_onnx_record
from lightning_kit.executable.onnx_program import OnnxProgram, require_onnx, runtime_version
from lightning_kit.executable.record import (
    MISMATCH_POLICIES,
    Record,
    Value,
    compare,
    current_versions,
    parse_record,
)
from lightning_kit.io.storage import PathLike, local_copy
from lightning_kit.io.zips import name_within, open_archive, verify_archive

RECORD_NAME = "extra/lightning_kit.json"
# To trace or to load, torch changes the whole process and then puts back what it found: two threads would
# put back each other's changes, for good.
ONE_AT_A_TIME = threading.RLock()


class Executable:
    """An exported model. Call it as the model was called; `metadata` is its record."""

    def __init__(self, program: Callable[..., Any], record: Record, device: torch.device) -> None:
        self.metadata = record.to_dict()
        self._program = program
        self._record = record
        self._device = device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = CallCheck(self._record.inputs or {}, self._record.sizes).conform(args, kwargs)
        args, kwargs = call.map(lambda _, tensor: tensor.to(self._device)).split()
        try:
            return self._program(*args, **kwargs)
        except AssertionError as error:  # How torch reports a condition on sizes that the trace relied on.
            raise ConfigError(
                f"{self!r} was not exported for inputs of these sizes. {error}\n"
                "Export it again with dynamic_shapes and an example of such a size."
            ) from error

    def __repr__(self) -> str:
        return f"{self._record.model}({show_all(self._record.inputs or {})})"


def load_executable(
    path: PathLike, *, device: str | torch.device | None = None, on_mismatch: str = "warn"
) -> Executable:
    """Load an exported model, without its source and without Lightning.

    An executable is code: loading one can run anything. Load it only from a source that you trust. Its
    checksums find damage, not tampering, and fail for a file that another tool has changed.

    Args:
        path: The `.pt2` or `.onnx` file, as a path or URL.
        device: Where the model runs, the CPU by default. Inputs are moved there. ONNX runs on the CPU.
        on_mismatch: "warn", "error" or "ignore", for a file from other versions of the kit or its runtime.

    Returns:
        A callable that takes the arguments of `forward`, and raises `ConfigError` for a wrong dtype or shape.
        Its `metadata` is the file's record, and printing it shows its inputs.
    """
    choice("on_mismatch", on_mismatch, MISMATCH_POLICIES)
    target = _usable_device(device)
    if is_onnx(path):
        return _load_onnx(path, target, on_mismatch)
    program, record = open_program(path, on_mismatch)
    if target.type != "cpu":
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(program, target)
    return Executable(program.module(), record, target)


def _load_onnx(path: PathLike, device: torch.device, on_mismatch: str) -> Executable:
    require_onnx("onnxruntime")
    if device.type != "cpu":
        raise ConfigError(
            f"load_executable runs ONNX on the CPU. For {device}, open {path} with "
            "onnxruntime.InferenceSession and that device's provider."
        )
    with _verified(path) as (local, record):
        compare(record, path, on_mismatch, {"lightning_kit": __version__} | runtime_version(), {})
        try:
            program = OnnxProgram(local, list(record.inputs or {}), record.outputs or Value(type="tensor"))
        except Exception as error:
            raise CheckpointError(
                f"This ONNX Runtime cannot open {path}, which was checked with "
                f"{record.versions.get('onnxruntime')}. Use that version."
            ) from error
    return Executable(program, record, device)


def open_program(path: PathLike, on_mismatch: str) -> tuple[torch.export.ExportedProgram, Record]:
    """Check and load a `.pt2` file."""
    require("An executable")
    with _verified(path) as (local, record):
        compare(record, path, on_mismatch, current_versions(), {})
        try:
            with local.open("rb") as file:
                return load_program(file), record
        except Exception as error:
            raise CheckpointError(
                f"torch {torch.__version__} cannot open {path}, which torch {record.versions.get('torch')} "
                "wrote. Use that version, and first import any library whose operators the model calls."
            ) from error


@contextmanager
def _verified(path: PathLike) -> Iterator[tuple[Path, Record]]:
    with local_copy(path) as local:
        if local.is_dir():
            raise CheckpointError(f"{path} is a folder, not an executable. Name a .pt2 or .onnx file.")
        if is_onnx(path):
            record = read_record(local, path)
            model = fetch_and_verify(local, path)
        else:
            model = local
            verify_archive(local, str(path))
            record = read_record(local, path)
        if record is None:
            raise CheckpointError(
                f"{path} is not an executable of lightning_kit. Read a checkpoint with load_weights, and "
                "another .pt2 file with torch.export.load."
            )
        yield model, record


def load_program(file: IO[bytes]) -> torch.export.ExportedProgram:
    with ONE_AT_A_TIME, warnings.catch_warnings():
        # torch 2.11 warns about its own way of reading the weights.
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.export.load(file)


def read_record(local: PathLike, shown: PathLike) -> Record | None:
    """A local executable's record, read without running anything in it. None for any other zip file."""
    if is_onnx(shown):
        return read_onnx_record(Path(local), shown)
    try:
        with open_archive(Path(local)) as archive:
            # What is left of a cut file may end in one of the zip files that torch nests in it.
            if any(first.header_offset for first in archive.infolist()[:1]):
                raise ValueError("it is truncated")
            entry = next((e for e in archive.infolist() if name_within(e) == RECORD_NAME), None)
            if entry is None:
                return None
            if entry.file_size > RECORD_LIMIT:
                raise ValueError("its record is larger than 256 MiB")
            with archive.open(entry) as stream:  # Without a size, all is unpacked before it is cut to length.
                saved = json.loads(stream.read(entry.file_size))
    except (zipfile.BadZipFile, zlib.error, ValueError, RecursionError) as error:
        raise CheckpointError(f"{shown} is damaged ({error}). Use another copy.") from error
    return parse_record(saved, shown)


def _usable_device(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device="cpu" if device is None else device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ConfigError(
            f"device={device!r} cannot be used here: {error}\nLeave device out for the CPU."
        ) from error
