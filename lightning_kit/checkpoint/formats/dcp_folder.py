"""Folders written by torch.distributed.checkpoint, read without a process group and without unpickling."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from lightning_kit.checkpoint.formats.container import FolderContainer
from lightning_kit.checkpoint.formats.rank_files import add_rank_files, sharded_key
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.messages import first_names
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import KEY, USE_ANOTHER, check_size
from lightning_kit.io.storage import PathLike
from lightning_kit.io.torch_file import load_file
from lightning_kit.io.zips import has_checksums, verify_archive

META_FILE = "meta.pt"
INDEX_FILE = ".metadata"
INDEX_KEY = f"{KEY}_index"  # In the meta.pt of a folder at a URL: the name of its own copy of that file.
_STATE_KEYS = ("state_dict", "model")  # The second is FSDPStrategy's.
_INDEX_GLOBALS = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in it")
        # Neither system can make the other's kind of path.
        return Path if module.startswith("pathlib") else super().find_class(module, name)


def read_index(file: Path, shown: PathLike, *, trusted: bool) -> Any:
    if file.exists():
        check_size(file.stat().st_size, shown, trusted=trusted)
    try:
        index = _IndexUnpickler(io.BytesIO(file.read_bytes())).load()
        size = sum(piece.length for where, piece in index.storage_data.items() if where.offset is None)
    except Exception as error:  # Damaged bytes can fail in any way.
        raise CheckpointError(
            f"{shown} is damaged: its .metadata cannot be read ({error}). {USE_ANOTHER}"
        ) from error
    check_size(size, shown, trusted=trusted)
    return index


class DcpFolder(FolderContainer):
    last_file = META_FILE

    @staticmethod
    def recognises(folder: str, names: Collection[str]) -> bool:
        return any(name.endswith(".distcp") for name in names)

    @staticmethod
    def entries_file(folder: str) -> str:
        return f"{folder}/{META_FILE}"

    def __init__(self, path: Path, shown: PathLike, *, trusted: bool) -> None:
        super().__init__(path, shown, trusted=trusted)
        self.meta: Checkpoint = load_file(
            path / META_FILE, f"{shown}/{META_FILE}", trusted=trusted, verify=True
        )
        name = Path(self.meta.pop(INDEX_KEY, INDEX_FILE)).name
        self.index = read_index(path / name, shown, trusted=trusted)

    def has_checksums(self) -> bool:
        return has_checksums(self.path / META_FILE)

    def verify(self, rank: int, world_size: int) -> None:
        """Check this rank's share of the pieces."""
        for piece in list(self.index.storage_data.values())[rank::world_size]:
            verify_archive(*self._piece(piece), trusted=self.trusted)

    def read(self, *, read_tensors: bool = True, lazy: bool = False) -> Checkpoint:
        values = self.blanks("cpu" if read_tensors else "meta")
        if read_tensors:
            self._fill(values, lazy=lazy)
        checkpoint = self.assemble(values)
        add_rank_files(checkpoint, self.path, self.shown, read_tensors=read_tensors)
        return checkpoint

    def blanks(self, device: str) -> dict[str, Any]:
        """An empty tensor for each flat key, or None where the entry is no tensor."""
        return {
            key: torch.empty(e.size, dtype=e.properties.dtype, device=device) if hasattr(e, "size") else None
            for key, e in self.index.state_dict_metadata.items()
        }

    def _fill(self, blanks: dict[str, Any], *, lazy: bool) -> None:
        for where, piece in self.index.storage_data.items():
            key = where.fqn
            if blanks[key] is None:
                continue
            shard = self._load(piece)
            if lazy and self.index.planner_data[key][0] not in _STATE_KEYS:
                blanks[key] = torch.empty_like(blanks[key], device="meta")
            else:
                region = [slice(at, at + size) for at, size in zip(where.offset, shard.shape, strict=True)]
                blanks[key][tuple(region)] = shard

    def assemble(self, values: dict[str, Any]) -> Checkpoint:
        """Put the filled `blanks` in their places, and read the entries that are no tensors."""
        trees = self._nested(values)
        state = trees.pop("state_dict")
        ours = self.meta.get(KEY, {})
        vars(state)["_metadata"] = ours.get("module_versions", {})
        # Only `state_dict` is saved from every rank, so our own tensors travel in it.
        for which, tensors in ours.get("averages", {}).get("weights", {}).items():
            for name in tensors:
                tensors[name] = state.pop(sharded_key(which, name), tensors[name])
        optimizers: list[dict[str, Any]] = []
        while tree := trees.pop(f"optimizer_{len(optimizers)}", None):
            groups = [group for _, group in sorted(tree["param_groups"].items())]
            optimizers.append({"state": tree.get("state", {}), "param_groups": groups})
        if trees and not state:
            raise CheckpointError(
                f"{self.shown} has no entry called 'model' or 'state_dict', but {first_names(trees)}. Load "
                "it with fabric.load, and save the weights as 'model'."
            )
        checkpoint = {**self.meta, **trees, "state_dict": state}  # Fabric's users name its other entries.
        if optimizers:
            checkpoint["optimizer_states"] = optimizers
        return checkpoint

    def _nested(self, values: dict[str, Any]) -> dict[str, Any]:
        """Undo the flattening of the keys."""
        pieces = {where.fqn: piece for where, piece in self.index.storage_data.items()}
        trees: dict[str, Any] = {"state_dict": OrderedDict()}
        trees["model"] = trees["state_dict"]
        for key, value in values.items():
            *parents, leaf = self.index.planner_data[key]
            branch = trees
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[leaf] = self._load(pieces[key]) if value is None else value
        del trees["model"]
        return trees

    def _load(self, piece: Any) -> Any:
        return load_file(*self._piece(piece), trusted=self.trusted, verify=True)

    def _piece(self, piece: Any) -> tuple[io.BytesIO, str]:
        """Its bytes, which are a zip of torch's, and the name of its file."""
        path = self.path / Path(piece.relative_path).name
        if not path.is_file():
            raise CheckpointError(
                f"{self.shown} is incomplete: {path.name} is missing. Copy it from its node."
            )
        with path.open("rb") as file:
            file.seek(piece.offset)
            data = file.read(min(piece.length, path.stat().st_size))
        return io.BytesIO(data), f"{self.shown}/{path.name}"
