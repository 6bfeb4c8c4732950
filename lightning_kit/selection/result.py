"""The checkpoint of a selection's winner."""

from collections.abc import MutableMapping
from functools import partial
from typing import Any

from lightning_kit.checkpoint.descriptions import scores
from lightning_kit.checkpoint.sections import Checkpoint, sections_of
from lightning_kit.checkpoint.weight_sets import label_of
from lightning_kit.core.content import digest
from lightning_kit.core.parallel_keys import parallel_parts
from lightning_kit.core.state import canonical, renamed
from lightning_kit.errors import ConfigError
from lightning_kit.frozen.base_file import base_paths
from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import PathLike
from lightning_kit.runs.average import write_with_base
from lightning_kit.runs.listing import AVERAGED_FROM, SELECTED
from lightning_kit.selection.loading import Member
from lightning_kit.selection.search import Search
from lightning_kit.trainer.modes import Modes, unmerged
from lightning_kit.trainer.ranks import on_rank_zero


def check_save_hook(module: Any) -> None:
    """Before the search, so that no trial is spent in vain."""
    try:
        _saved_by_module(module, {"epoch": 0, "global_step": 0})
    except Exception as error:
        raise ConfigError(
            f"out= needs the module's on_save_checkpoint, which fails outside a fit: {error!r}. Let it "
            "handle a weights-only checkpoint, or pass the Trainer that fitted the module."
        ) from error


def write_result(module: Any, search: Search, out: PathLike) -> None:
    """The weights are the module's, as they were scored. The rest is from the winner's newest file."""
    winner = search.trials[0]
    members = winner.candidate.members
    path, checkpoint = search.loader.checkpoint_of(members or (Member(search.files.last, None),))
    ours = checkpoint[KEY]
    base = sections_of(checkpoint, path).base
    ours["averages"] = label_of(SELECTED).model_dump()
    ours["parallel"] = parallel_parts(module)
    ours["unmerged"] = bool(Modes(module).layers)
    ours[scores.SECTION] = [{"monitor": search.scorer.monitor, "mode": search.mode, "value": winner.score}]
    ours[SELECTED] = {
        "name": winner.name,
        "score": winner.score,
        "monitor": search.scorer.monitor,
        "mode": search.mode,
        "members": [search.files.label(member) for member in members],
        "recomputed_statistics": search.scorer.batchnorm is not None,
        "trials": [{"name": trial.name, "score": trial.score} for trial in search.trials],
    }
    if not members:
        ours[AVERAGED_FROM] = []
        # The module's own weights won, and the newest file may be another run's.
        stored = checkpoint.get("hyper_parameters", {})
        for name, value in module.hparams.items():
            if isinstance(stored, MutableMapping) and name in stored and _is_plain(value):
                stored[name] = value
    with unmerged(module):
        checkpoint.update(_saved_by_module(module, checkpoint))
        state = canonical(checkpoint["state_dict"])
        omitted = base.tensors.keys() & state.keys()
        intact = {key for key in omitted if digest(state[key]) == base.tensors[key].digest}
        checkpoint["state_dict"] = renamed(state, lambda key: None if key in intact else key)
        if "base" in ours:
            kept = base.renamed(lambda key: key if key in intact else None)
            ours["base"] = {**kept.model_dump(), "file": base.file if intact else None}
        on_rank_zero(search.scorer.trainer, partial(write_with_base, checkpoint, base_paths(base, path), out))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return type(value) in (type(None), bool, int, float, str)


def _saved_by_module(module: Any, checkpoint: Checkpoint) -> Checkpoint:
    """Its state and what its hook adds. The hyperparameters stay the file's, which may hold stand-ins."""
    saved = {key: checkpoint.get(key) for key in ("epoch", "global_step", "pytorch-lightning_version")}
    saved["state_dict"] = module.state_dict()
    saved["hyper_parameters"] = dict(module.hparams)
    module.on_save_checkpoint(saved)
    saved.pop("hyper_parameters", None)
    return saved
