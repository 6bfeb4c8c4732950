"""Folders written by DeepSpeed, read in one process, without DeepSpeed and without running their pickles."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import clean_key
from lightning_kit.core.state import renamed
from lightning_kit.errors import CheckpointError
from lightning_kit.io.archive import load_file, verify_archive
from lightning_kit.io.formats import KEY, LATEST_FILE
from lightning_kit.io.storage import PathLike

# What DeepSpeed adds to Lightning's entries, and what of it holds weights.
_ENGINES_OWN = re.compile(r"module|optimizer|lr_scheduler|(frozen_)?param_(shapes|fragments)|ds_config")

Keep = Callable[[str, Tensor], Tensor]


class _Inert:
    """Stands in for DeepSpeed's own classes, such as its loss scaler."""

    def __init__(self, *_: Any) -> None:
        pass


class ZeroFolder:
    def __init__(self, path: Path, shown: PathLike, *, trusted: bool, verify: bool = True) -> None:
        self._folder = path / Path((path / LATEST_FILE).read_text().strip()).name
        self._shown = shown
        self._trusted = trusted
        self._verify = verify

    def checkpoint(self, *, read_tensors: bool, keep: Keep = lambda _, whole: whole) -> Checkpoint:
        """Assemble Lightning's entries and a `state_dict`. Trained tensors are the fp32 masters.

        `keep` gets each tensor as it is put together, and returns what is to stay of it.
        """
        is_split = any(self._folder.glob("zero_pp_rank_*_model_states.pt"))  # Stage 3.
        pattern = "zero_pp_rank_{}_mp_rank_00_model_states.pt" if is_split else "mp_rank_00_model_states.pt"
        first = self._load(pattern.format(0), verify=read_tensors)
        if first["mp_world_size"] != 1 or first.get("num_experts"):
            raise CheckpointError(
                f"{self._shown} is split by DeepSpeed's model or expert parallelism, which lightning_kit "
                "cannot put together. Load it with DeepSpeed."
            )
        excluded = set(
            first.get(KEY, {}).get("excluded", ())
        )  # DeepSpeed misses a tied tensor's other names.
        state = renamed(first["module"], lambda key: None if clean_key(key) in excluded else clean_key(key))
        # From stage 2 on, it otherwise lists the frozen parameters. Stage 1 never does.
        stage = first.get("ds_config", {}).get("zero_optimization", {}).get("stage", 0)
        if read_tensors and KEY not in first and stage > 1 and first.get("frozen_param_shapes", ()) is None:
            warn(f"{self._shown} was saved with exclude_frozen_parameters, and lacks any frozen parameters.")
        ranks, groups = range(first["dp_world_size"]), first["param_shapes"] or []
        shapes = {name: shape for group in groups for name, shape in group.items()}
        pieces: dict[str, list[Tensor]] = defaultdict(list)
        for rank in ranks if shapes and read_tensors else ():
            saved = self._load(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")["optimizer_state_dict"]
            for name, piece in _even_pieces(saved, groups, len(ranks)) if is_split else _stretches(saved):
                pieces[name].append(piece)
        if is_split and first.get("frozen_param_shapes"):
            shapes |= first["frozen_param_shapes"]
            for rank in ranks if read_tensors else ():
                own = self._load(pattern.format(rank)) if rank else first
                for name, piece in own["frozen_param_fragments"].items():
                    pieces[name].append(piece)

        whole = {
            name: keep(clean_key(name), torch.cat(pieces.pop(name))[: shape.numel()].view(shape))
            if read_tensors
            else torch.empty(shape, device="meta")
            for name, shape in shapes.items()
        }
        whole |= {tied: whole[name] for tied, name in (first["shared_params"] or {}).items() if name in whole}
        whole = renamed(whole, clean_key)
        state.update({key: whole[key] for key in whole.keys() & state.keys()})
        unsaved = state.keys() - whole.keys() - set(map(clean_key, first["buffer_names"])) if is_split else ()
        if lost := sorted(key for key in unsaved if getattr(state[key], "shape", None) == (0,)):
            raise CheckpointError(
                f"{self._shown} has no values for {first_names(lost)}: DeepSpeed saves a split parameter "
                "only if it is frozen or in the optimizer. Freeze what is not trained, and save during a fit."
            )
        return {**{k: v for k, v in first.items() if not _ENGINES_OWN.fullmatch(k)}, "state_dict": state}

    def _load(self, pattern: str, *, verify: bool = True) -> Any:
        """The file is mapped, so that the optimizer's state stays on disk."""
        path = next(self._folder.glob(pattern), None)
        if path is None:
            raise CheckpointError(
                f"{self._shown} is incomplete: {pattern} is missing. Copy it from its node."
            )
        shown = f"{self._shown}/{self._folder.name}/{path.name}"
        verify_archive(path, shown, contents=verify and self._verify, trusted=self._trusted)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [(_Inert, name) for name in names if name.startswith("deepspeed.")]
        with torch.serialization.safe_globals(stand_ins):
            return load_file(path, shown, trusted=self._trusted and len(stand_ins) < len(names), verify=False)


def _stretches(saved: Any) -> Iterator[tuple[str, Tensor]]:
    """Stages 1 and 2: a rank has one stretch of each group's parameters, and a table of what is in it."""
    for flat, table in zip(
        saved["single_partition_of_fp32_groups"], saved["param_slice_mappings"], strict=True
    ):
        for name, place in table.items():
            yield name, flat.detach()[place.start : place.start + place.numel]


def _even_pieces(saved: Any, groups: list[dict[str, torch.Size]], ranks: int) -> Iterator[tuple[str, Tensor]]:
    """Stage 3: a rank has an equal, padded share of every parameter."""
    for flat, shapes in zip(saved["fp32_flat_groups"], groups, strict=True):
        sizes = [-(-shape.numel() // ranks) for shape in shapes.values()]
        yield from zip(shapes, flat.detach()[: sum(sizes)].split(sizes), strict=True)
