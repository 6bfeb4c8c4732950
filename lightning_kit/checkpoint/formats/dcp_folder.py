"""Folders written by torch.distributed.checkpoint, read without a process group and without unpickling."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.messages import first_names
from lightning_kit.errors import CheckpointError
from lightning_kit.io.archive import load_file, verify_archive
from lightning_kit.io.around_objects import load_around_objects
from lightning_kit.io.formats import IF_TRUSTED, KEY, META_FILE, check_size
from lightning_kit.io.storage import PathLike

INDEX_FILE = ".metadata"
INDEX_KEY = f"{KEY}_index"  # In the meta.pt of a folder at a URL: the name of its own copy of that file.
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


def sharded_key(which: str, name: str) -> str:
    """Only `state_dict` is saved from every rank, so our own tensors travel in it under these keys."""
    return f"{KEY}.averages.{which}.{name}"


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
        raise CheckpointError(f"{shown} is damaged: its .metadata cannot be read ({error}).") from error
    check_size(size, shown, trusted=trusted)
    return index


class Folder:
    def __init__(self, path: Path, shown: PathLike | None = None, *, trusted: bool) -> None:
        self.path = path
        self.shown = shown or path
        self.trusted = trusted
        if not (path / META_FILE).is_file():
            raise CheckpointError(
                f"{self.shown} is a folder, but no whole sharded checkpoint: it has no {META_FILE}."
            )
        self.meta: Checkpoint = load_file(
            path / META_FILE, f"{self.shown}/{META_FILE}", trusted=trusted, verify=True
        )
        name = Path(self.meta.pop(INDEX_KEY, INDEX_FILE)).name
        self.index = read_index(path / name, self.shown, trusted=trusted)

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check this rank's share of the pieces."""
        for piece in list(self.index.storage_data.values())[rank::world_size]:
            self._read(piece)

    def checkpoint(self, *, read_tensors: bool, read_optimizers: bool = True) -> Checkpoint:
        """Assemble what a gathered save would have written. Tensors that are not read are meta tensors."""
        values = self.blanks("cpu" if read_tensors else "meta")
        for where, piece in self.index.storage_data.items():
            if read_tensors and values[where.fqn] is not None:
                part = self._load(piece)
                if not read_optimizers and self.index.planner_data[where.fqn][0] not in (
                    "state_dict",
                    "model",
                ):
                    values[where.fqn] = torch.empty_like(values[where.fqn], device="meta")
                    continue
                region = tuple(
                    slice(at, at + size) for at, size in zip(where.offset, part.shape, strict=True)
                )
                values[where.fqn][region] = part
        return self.assemble(values)

    def blanks(self, device: str) -> dict[str, Any]:
        """An empty tensor for each flat key, or None where the entry is no tensor."""
        return {
            key: torch.empty(e.size, dtype=e.properties.dtype, device=device) if hasattr(e, "size") else None
            for key, e in self.index.state_dict_metadata.items()
        }

    def assemble(self, values: dict[str, Any]) -> Checkpoint:
        """Put the filled `blanks` in their places, and read the entries that are no tensors."""
        pieces = {where.fqn: piece for where, piece in self.index.storage_data.items()}
        trees: dict[str, Any] = {"state_dict": OrderedDict()}
        trees["model"] = trees["state_dict"]  # FSDPStrategy's name for it
        for key, value in values.items():
            *parents, leaf = self.index.planner_data[key]
            branch = trees
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[leaf] = self._load(pieces[key]) if value is None else value
        del trees["model"]
        state, ours = trees.pop("state_dict"), self.meta.get(KEY, {})
        vars(state)["_metadata"] = ours.get("module_versions", {})
        for which, tensors in ours.get("averages", {}).get("weights", {}).items():
            tensors.update({n: state.pop(key) for n in tensors if (key := sharded_key(which, n)) in state})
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

    def _read(self, piece: Any) -> io.BytesIO:
        path = self.path / Path(piece.relative_path).name
        if not path.is_file():
            raise CheckpointError(
                f"{self.shown} is incomplete: {path.name} is missing. Copy it from its node."
            )
        with path.open("rb") as file:
            file.seek(piece.offset)
            data = io.BytesIO(file.read(min(piece.length, path.stat().st_size)))
        verify_archive(data, f"{self.shown}/{path.name}", trusted=self.trusted)
        data.seek(0)
        return data

    def _load(self, piece: Any) -> Any:
        try:
            return load_around_objects(self._read(piece), trusted=self.trusted)
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"{self.shown} holds pickled objects. {IF_TRUSTED}") from error
