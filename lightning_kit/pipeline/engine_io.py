"""The folders that FSDPStrategy and DeepSpeed write and load themselves.

The engine's files hold the evaluated weights, as a `state_dict` does. Each rank adds a file with its parts
of every set of weights.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lightning_kit.checkpoint.formats.rank_files import RankFiles, Stretch, sharded_key, write_rank_file
from lightning_kit.checkpoint.formats.zero_folder import LATEST_FILE, ZeroFolder
from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint, is_unmerged
from lightning_kit.core.attached import attached
from lightning_kit.core.content import address
from lightning_kit.core.names import clean_key, named_parameters, named_tensors
from lightning_kit.core.state import State, renamed, spelled_as
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.errors import CheckpointError
from lightning_kit.io.formats import KEY
from lightning_kit.io.storage import PathLike, is_local
from lightning_kit.pipeline.dcp_io import write_folder
from lightning_kit.trainer.backends import Backend, backend_of, trainer_backend
from lightning_kit.trainer.interrupts import uninterrupted
from lightning_kit.trainer.modes import Modes, reloading
from lightning_kit.trainer.ranks import failing_together


def parts_section(averages: Averages, saved: Collection[str], state: State) -> AveragesSection:
    """Describe the `saved` averages, whose tensors `write` adds to the folder."""
    kept = {name: average for name in saved if (average := averages.by_name[name]).has_content}
    sets = {which: kept[which].model_tensors() if which in kept else {} for which in saved}
    sets[TRAINING] = {name: tensor for each in sets.values() for name, tensor in each.items()}
    by_id, tensors = {id(t): name for name, t in sets[TRAINING].items()}, named_tensors(averages.model)
    return AveragesSection(
        evaluated=averages.active,
        progress={name: replace(averages.by_name[name].progress) for name in saved},
        names={key: name for key in map(clean_key, state) if (name := by_id.get(id(tensors.get(key))))},
        weights={which: {name: sharded_key(which, name) for name in each} for which, each in sets.items()},
    )


def write(
    trainer: pl.Trainer, checkpoint: Checkpoint, path: PathLike, original: Callable[[PathLike], None]
) -> None:
    checkpoint[KEY]["module_versions"] = vars(renamed(checkpoint["state_dict"], clean_key)).get(
        "_metadata", {}
    )
    if trainer_backend(trainer).excludes_frozen:
        parameters = named_parameters(trainer.lightning_module)
        checkpoint[KEY]["excluded"] = [name for name, each in parameters if not each.requires_grad]
    if "averages" not in checkpoint[KEY]:
        original(path)
        return
    path = trainer.strategy.broadcast(str(path))
    if not is_local(path):
        raise CheckpointError(
            f"{type(trainer.strategy).__name__} cannot write a folder to {path}. Save to a file system that "
            "all ranks see."
        )
    write_folder(trainer, Path(path), partial(_write_both, trainer, checkpoint[KEY]["averages"], original))


def _write_both(
    trainer: pl.Trainer, section: Any, original: Callable[[PathLike], None], folder: PathLike
) -> None:
    averages, backend = attached(trainer.lightning_module, Averages), backend_of(trainer.lightning_module)
    tensors = named_tensors(averages.model)
    masters = {name: backend.master(tensors[name]).detach() for name in section["weights"][TRAINING]}
    # A swap leaves the masters alone, so they are the training weights.
    separate = {n: t for n, t in masters.items() if address(t) != address(backend.local(tensors[n]).detach())}
    sets = {name: averages.by_name[name].shadow for name in section["progress"] if section["weights"][name]}
    sets[TRAINING] = {**masters, **averages.swap.backup, **separate}
    # Copies, because torch.save would write all of a flat buffer for a view of it.
    sets = {which: {n: t.to("cpu", copy=True) for n, t in each.items()} for which, each in sets.items()}

    def part(name: str, values: Tensor) -> Stretch:
        layout: Any = backend.layout(tensors[name])
        start, order = (layout.start, layout.order) if layout else (0, None)
        return Stretch(list(backend.shape(tensors[name])), start, values.reshape(-1), order)

    with _holding(separate, sets.get(section["evaluated"], {}), sets[TRAINING]):
        original(folder)
    # Each rank has running statistics of its own.
    own = {
        name for name in masters if backend.owns(tensors[name]) or not isinstance(tensors[name], nn.Parameter)
    }
    with failing_together(trainer):
        parts = {which: {n: part(n, t) for n, t in each.items() if n in own} for which, each in sets.items()}
        write_rank_file(Path(folder), trainer.global_rank, parts)
    trainer.strategy.barrier()  # After an exception, nothing else keeps rank zero from renaming the folder.


@contextmanager
def _holding(masters: State, evaluated: State, training: State) -> Iterator[None]:
    """DeepSpeed's own tools take the weights from the masters, and must find those that were scored."""

    def put(weights: State) -> None:
        with uninterrupted(), torch.inference_mode():
            for name in masters.keys() & evaluated.keys():
                masters[name].copy_(weights[name])

    try:
        put(evaluated)
        yield
    finally:
        put(training)


def read(trainer: pl.Trainer, load: Callable[[Path], Checkpoint], folder: Path, shown: str) -> Checkpoint:
    """Let the engine load its files, and put this rank's parts in the section that it returns."""
    module = trainer.lightning_module
    averages, backend = attached(module, Averages), backend_of(module)
    averages.clear()
    backend.reshard(module)
    if not backend.loads_folders and (folder / LATEST_FILE).is_file():
        load = partial(_load_without_optimizer, trainer, backend, shown)
    checkpoint = load(folder)
    if is_unmerged(checkpoint) and not all(layer.training for layer in Modes(module).layers):
        with reloading(module):  # Only the load could tell that these layers must not count as merged.
            checkpoint = load(folder)
    tensors = named_tensors(module)
    files = RankFiles(folder, shown, trainer.global_rank)
    for which, entries in checkpoint.get(KEY, {}).get("averages", {}).get("weights", {}).items():
        for name in list(entries):
            if name not in tensors:  # The engine allowed it, as `strict_loading` is off.
                del entries[name]
            elif (shape := files.shape(which, name)) != backend.shape(tensors[name]):
                raise CheckpointError(
                    f"{shown} does not fit this {type(module).__name__}: {name} is {[*shape]}, not "
                    f"{[*backend.shape(tensors[name])]}. Build the model as it was when the file was saved."
                )
            elif layout := backend.layout(tensors[name]):
                entries[name] = files.own(which, name, layout)
            else:
                entries[name] = files.whole(which, name)
    return checkpoint


def _load_without_optimizer(trainer: pl.Trainer, backend: Backend, shown: str, folder: Path) -> Checkpoint:
    """Each rank keeps its part of one tensor at a time. The pickles are trusted, as DeepSpeed trusts them."""
    module = trainer.lightning_module
    own = {
        clean_key(key): value for key, value in backend.state_dict(module).items() if backend.layout(value)
    }

    def keep(key: str, whole: Tensor) -> Tensor:
        return (
            backend.as_dtensor(backend.own_part(whole, own[key]).clone(), own[key]) if key in own else whole
        )

    with failing_together(trainer):
        files = ZeroFolder(folder, shown, trusted=True)
        checkpoint = files.engines_checkpoint(read_tensors=True, verify=trainer.is_global_zero, keep=keep)
        state, placeholders = checkpoint.pop("state_dict"), renamed(module.state_dict(), clean_key)
        for key in own.keys() & state.keys():
            backend.write(own[key], backend.own_part(state[key], own[key]))
            state[key] = placeholders[key]
        module.load_state_dict(spelled_as(module, state), strict=module.strict_loading)
    backend.publish(module, module.parameters())
    return checkpoint
