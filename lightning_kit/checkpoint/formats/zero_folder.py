"""Folders written by DeepSpeed, read in one process, without DeepSpeed and without running their pickles."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_kit.checkpoint.formats.container import FolderContainer
from lightning_kit.checkpoint.formats.rank_files import add_rank_files
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import clean_key
from lightning_kit.core.state import State, renamed
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import kind_of, locate, names_in
from lightning_kit.io.torch_file import load_file
from lightning_kit.io.unbuilt import Unbuilt
from lightning_kit.io.zips import has_checksums

LATEST_FILE = "latest"  # It names the subfolder that has the files.
_LIGHTNINGS_SUBFOLDER = "checkpoint"
_MODEL = "mp_rank_00_model_states.pt"
_SPLIT_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"  # Stage 3 has one for each rank.
_OPTIMIZER = "*zero_pp_rank_{}_mp_rank_00_optim_states.pt"
# What DeepSpeed adds to Lightning's entries, and what of it holds weights.
_ENGINES_OWN = re.compile(r"module|optimizer|lr_scheduler|(frozen_)?param_(shapes|fragments)|ds_config")

Keep = Callable[[str, Tensor], Tensor]


class ZeroFolder(FolderContainer):
    last_file = LATEST_FILE

    @staticmethod
    def recognises(folder: str, names: Collection[str]) -> bool:
        if _LIGHTNINGS_SUBFOLDER not in names:
            return False
        return kind_of(_first_file(f"{folder}/{_LIGHTNINGS_SUBFOLDER}")) == "file"

    @staticmethod
    def entries_file(folder: str) -> str:
        return _first_file(f"{folder}/{_subfolder(folder)}")

    @staticmethod
    def files(folder: str) -> list[str]:
        subfolder = _subfolder(folder)
        within = [f"{subfolder}/{name}" for name in names_in(f"{folder}/{subfolder}")]
        beside = [name for name in names_in(folder) if name != subfolder]
        return [*beside, *within]

    def has_checksums(self) -> bool:
        return has_checksums(self._first_file)

    def read(self, *, read_tensors: bool = True, lazy: bool = False) -> Checkpoint:
        checkpoint = self.engines_checkpoint(read_tensors=read_tensors, verify=read_tensors)
        add_rank_files(checkpoint, self.path, self.shown, read_tensors=read_tensors)
        return checkpoint

    def engines_checkpoint(
        self, *, read_tensors: bool, verify: bool, keep: Keep = lambda _, whole: whole
    ) -> Checkpoint:
        """Assemble Lightning's entries and a `state_dict`. Trained tensors are the fp32 masters.

        `keep` gets each tensor as it is put together, and returns what is to stay of it.
        """
        first = self._load(self._first_file.name, verify=verify, trusted=self.trusted)
        if first["mp_world_size"] != 1 or first.get("num_experts"):
            raise CheckpointError(
                f"{self.shown} is split by DeepSpeed's model or expert parallelism, which lightning_kit "
                "cannot put together. Load it with DeepSpeed."
            )
        if read_tensors and KEY not in first and _excludes_frozen(first):
            warn(
                f"{self.shown} was saved with exclude_frozen_parameters, and lacks any frozen parameters. "
                "Export an adapter or a trained submodule, or load it into a module that has its base, "
                "with `strict_loading = False`."
            )

        shapes = {name: shape for group in first["param_shapes"] or () for name, shape in group.items()}
        if self._is_split:
            shapes |= first.get("frozen_param_shapes") or {}
        if read_tensors:
            pieces = self._pieces(first, verify=verify)
            whole = {
                name: keep(clean_key(name), torch.cat(pieces.pop(name))[: shape.numel()].view(shape))
                for name, shape in shapes.items()
            }
        else:
            whole = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        entries = {key: value for key, value in first.items() if not _ENGINES_OWN.fullmatch(key)}
        return {**entries, "state_dict": self._state(first, whole)}

    @cached_property
    def _first_file(self) -> Path:
        return Path(self.entries_file(self.path.as_posix()))

    @property
    def _is_split(self) -> bool:
        return self._first_file.name != _MODEL

    def _pieces(self, first: Any, *, verify: bool) -> dict[str, list[Tensor]]:
        """Each parameter's elements, rank by rank."""
        ranks = first["dp_world_size"]
        pieces = defaultdict(list)
        for rank in range(ranks):
            found: list[tuple[str, Tensor]] = []
            if any(first["param_shapes"] or ()):
                saved = self._load(_OPTIMIZER.format(rank), verify=verify)["optimizer_state_dict"]
                found += _shares(saved, first["param_shapes"], ranks) if self._is_split else _stretches(saved)
            if self._is_split and first.get("frozen_param_shapes"):
                own = self._load(_SPLIT_MODEL.format(rank), verify=verify) if rank else first
                found += own["frozen_param_fragments"].items()
            for name, piece in found:
                pieces[name].append(piece)
        return pieces

    def _state(self, first: Any, whole: State) -> State:
        """The module's state dict, with the `whole` parameters under all their names."""
        # DeepSpeed misses a tied tensor's other names.
        excluded = set(first.get(KEY, {}).get("excluded", ()))
        state = renamed(first["module"], lambda key: None if clean_key(key) in excluded else clean_key(key))
        tied = {other: whole[name] for other, name in (first["shared_params"] or {}).items() if name in whole}
        whole = renamed(whole | tied, clean_key)
        state.update({key: whole[key] for key in whole.keys() & state.keys()})
        if self._is_split:
            unsaved = state.keys() - whole.keys() - set(map(clean_key, first["buffer_names"]))
            if lost := sorted(key for key in unsaved if getattr(state[key], "shape", None) == (0,)):
                raise CheckpointError(
                    f"{self.shown} has no values for {first_names(lost)}: DeepSpeed saves a split parameter "
                    "only if it is frozen or in the optimizer. Freeze what is not trained, and save during a "
                    "fit."
                )
        return state

    def _load(self, pattern: str, *, verify: bool, trusted: bool = False) -> Any:
        """The file is mapped, so that the optimizer's state stays on disk."""
        folder = self._first_file.parent
        path = next(folder.glob(pattern), None)
        if path is None:
            raise CheckpointError(f"{self.shown} is incomplete: {pattern} is missing. Copy it from its node.")
        shown = f"{self.shown}/{folder.name}/{path.name}"
        return load_file(path, shown, trusted=trusted, verify=verify, mapped=True)


def _subfolder(folder: str) -> str:
    filesystem, inner = locate(f"{folder}/{LATEST_FILE}")
    with filesystem.open(inner, "rb") as file:
        name = str(file.read(256).decode(errors="replace").strip())
    if name not in names_in(folder):
        raise CheckpointError(
            f"{folder} is incomplete: the subfolder that {LATEST_FILE!r} names is missing. "
            "Copy it from where it was written."
        )
    return name


def _first_file(subfolder: str) -> str:
    is_split = any(re.fullmatch(_SPLIT_MODEL.format(r"\d+"), name) for name in names_in(subfolder))
    return f"{subfolder}/{_SPLIT_MODEL.format(0) if is_split else _MODEL}"


def _excludes_frozen(first: Any) -> bool:
    """From stage 2 on, DeepSpeed otherwise lists the frozen parameters. Stage 1 never does."""
    stage = first.get("ds_config", {}).get("zero_optimization", {}).get("stage", 0)
    return bool(stage > 1 and first.get("frozen_param_shapes", ()) is None)


def _stretches(saved: Any) -> Iterator[tuple[str, Tensor]]:
    """Stages 1 and 2: a rank has one stretch of each group's parameters, and a table of what is in it."""
    groups = zip(saved["single_partition_of_fp32_groups"], saved["param_slice_mappings"], strict=True)
    for flat, table in groups:
        for name, address in table.items():
            # It is built if the user has put DeepSpeed's class on torch's list of safe ones.
            fields = address.state if isinstance(address, Unbuilt) else vars(address)
            yield name, flat.detach()[fields["start"] : fields["start"] + fields["numel"]]


def _shares(saved: Any, groups: list[dict[str, torch.Size]], ranks: int) -> Iterator[tuple[str, Tensor]]:
    """Stage 3: a rank has an equal, padded share of every parameter."""
    for flat, shapes in zip(saved["fp32_flat_groups"], groups, strict=True):
        sizes = [math.ceil(shape.numel() / ranks) for shape in shapes.values()]
        yield from zip(shapes, flat.detach()[: sum(sizes)].split(sizes), strict=True)
