"""Safetensors: a header in JSON, and then the tensors' bytes."""

import json
from typing import IO, Any

from lightning_kit.checkpoint.formats.container import FileContainer
from lightning_kit.checkpoint.formats.outline import Outline, Unread
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import check_size
from lightning_kit.io.storage import PathLike


class SafetensorsFile(FileContainer):
    has_only_weights = True
    can_be_mapped = True

    @staticmethod
    def recognises(start: bytes) -> bool:
        return start[4:9] == b"\0\0\0\0{"  # The header's length takes eight bytes.

    @staticmethod
    def outline(file: IO[bytes], shown: PathLike) -> Outline:
        length = int.from_bytes(file.read(8), "little")
        check_size(length, shown)
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        end = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        file.seek(end - 1)
        if not file.read(1):
            raise CheckpointError(f"{shown} is truncated.")
        state = {key: Unread((None, 0, entry["shape"])) for key, entry in header.items()}
        return Outline({"model": state})

    def read(self, *, read_tensors: bool = True, lazy: bool = False) -> Any:
        from lightning_kit.io.tensor_file import load_tensors

        return {"model": load_tensors(self.path, self.shown)}
