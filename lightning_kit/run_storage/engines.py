"""The folders that FSDPStrategy and DeepSpeed write and load themselves.

The engine's files hold the evaluated weights, as a `state_dict` does. Each rank adds a file with its parts
of every set of weights.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.checkpoint.formats import local_checkpoint
from lightning_kit.checkpoint.formats.rank_files import RankFiles, Stretch, sharded_key, write_rank_file
from lightning_kit.checkpoint.formats.zero_folder import LATEST_FILE, ZeroFolder
from lightning_kit.checkpoint.model_state import load_state
from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint, is_unmerged
from lightning_kit.core.attached import attached
from lightning_kit.core.content import address
from lightning_kit.core.names import named_parameters, named_tensors
from lightning_kit.core.state import State, canonical
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import PathLike, is_local
from lightning_kit.run_storage.distributed import DistributedStorage, GatheredFiles
from lightning_kit.run_storage.files import LeftToStrategy, Read, Storage, Write, weights_in
from lightning_kit.run_storage.folders import replace_folder
from lightning_kit.run_storage.gathering import optimizer_state_without_base
from lightning_kit.trainer.backends.zero import ZeroBackend
from lightning_kit.trainer.interrupts import uninterrupted
from lightning_kit.trainer.modes import Modes, reloading
from lightning_kit.trainer.ranks import failing_together


class EngineReads(Storage):
    """The engine loads a local folder as it reads. Anything else is read as the next base class does."""

    def read(self, path: str, original: Read, *, trusted: bool) -> Checkpoint:
        if is_local(path):
            with local_checkpoint(path) as local_path:
                if local_path.is_dir():
                    checkpoint = self._load_folder(local_path, path, original)
                    self._add_own_parts(
                        checkpoint, RankFiles(local_path, path, self.trainer.global_rank), path
                    )
                    return checkpoint
        # FSDPStrategy's own read unpickles whatever a file holds, and Lightning passes on no `weights_only`.
        return super().read(path, original, trusted=True)

    def is_loaded_by_engine(self, checkpoint: Checkpoint) -> bool:
        return "state_dict" not in checkpoint

    def _load_folder(self, folder: Path, shown: str, load: Read) -> Checkpoint:
        module = self.trainer.lightning_module
        attached(module, Averages).clear()
        self.backend.reshard(module)
        checkpoint = load(folder)
        if is_unmerged(checkpoint) and not all(layer.training for layer in Modes(module).layers):
            with reloading(module):  # Only the load could tell that these layers must not count as merged.
                checkpoint = load(folder)
        return checkpoint

    def _add_own_parts(self, checkpoint: Checkpoint, files: RankFiles, shown: str) -> None:
        module = self.trainer.lightning_module
        tensors = named_tensors(module)
        for which, entries in checkpoint.get(KEY, {}).get("averages", {}).get("weights", {}).items():
            for name in list(entries):
                if name not in tensors:  # The engine allowed it, as `strict_loading` is off.
                    del entries[name]
                    continue
                saved_shape = files.shape(which, name)
                shape = self.backend.shape(tensors[name])
                if saved_shape != shape:
                    raise CheckpointError(
                        f"{shown} does not fit this {type(module).__name__}: {name} is {[*saved_shape]}, not "
                        f"{[*shape]}. Build the model as it was when the file was saved."
                    )
                layout = self.backend.layout(tensors[name])
                entries[name] = files.own(which, name, layout) if layout else files.whole(which, name)


class EngineWrites(Storage):
    """The engine takes the weights from the module, and not from the checkpoint's `state_dict`."""

    needs_all_ranks = True
    uses_plugin = False
    has_rank_files = True

    def describe_averages(
        self, averages: Averages, names: Collection[str], checkpoint: Checkpoint
    ) -> AveragesSection:
        """`write` adds their tensors. DeepSpeed's folders are the same with and without `weights_only`."""
        saved = {name: averages.by_name[name] for name in names}
        sets = {which: each.model_tensors() if each.has_content else {} for which, each in saved.items()}
        sets[TRAINING] = {name: tensor for each in sets.values() for name, tensor in each.items()}
        by_id = {id(tensor): name for name, tensor in sets[TRAINING].items()}
        tensors = named_tensors(averages.model)
        keys = canonical(checkpoint.get("state_dict", {}))
        return AveragesSection(
            evaluated=averages.active,
            progress={name: replace(each.progress) for name, each in saved.items()},
            names={key: by_id[id(tensors[key])] for key in keys if id(tensors.get(key)) in by_id},
            weights={which: {name: sharded_key(which, name) for name in sets[which]} for which in sets},
        )

    def detach(self, checkpoint: Checkpoint, *, is_swapped: bool) -> None:
        """No plugin sees the weights."""

    def weights_to_write(self, checkpoint: Checkpoint) -> tuple[State, AveragesSection | None]:
        module = self.trainer.lightning_module
        _, section = weights_in(checkpoint)
        if section:
            averages = attached(module, Averages)
            tensors = named_tensors(module)
            parts = {which: averages.by_name[which].shadow for which in section.progress}
            parts[TRAINING] = averages.swap.backup
            section.weights = {which: dict(entries) for which, entries in section.weights.items()}
            for which, entries in section.weights.items():
                for name in entries.keys() & parts[which].keys():
                    entries[name] = self.backend.as_dtensor(parts[which][name], tensors[name])
        return self.backend.state_dict(module), section

    def write(self, checkpoint: Checkpoint, path: PathLike, original: Write) -> None:
        ours = checkpoint[KEY]
        ours["module_versions"] = vars(canonical(checkpoint["state_dict"])).get("_metadata", {})
        if "averages" not in ours:
            original(path)
            return
        target: str = self.trainer.strategy.broadcast(str(path))
        if not is_local(target):
            raise CheckpointError(
                f"{type(self.trainer.strategy).__name__} cannot write a folder to {target}. Save to a file "
                "system that all ranks see."
            )
        replace_folder(self.trainer, Path(target), partial(self._write_both, ours["averages"], original))

    def _write_both(self, section: Any, original: Write, folder: PathLike) -> None:
        trainer = self.trainer
        backend = self.backend
        averages = attached(trainer.lightning_module, Averages)
        tensors = named_tensors(averages.model)
        masters = {name: backend.master(tensors[name]).detach() for name in section["weights"][TRAINING]}
        # A swap leaves the masters alone, so they are the training weights.
        separate = {
            n: t for n, t in masters.items() if address(t) != address(backend.local(tensors[n]).detach())
        }
        sets = {
            name: averages.by_name[name].shadow for name in section["progress"] if section["weights"][name]
        }
        sets[TRAINING] = {**masters, **averages.swap.backup, **separate}
        # Copies, because torch.save would write all of a flat buffer for a view of it.
        sets = {which: {n: t.to("cpu", copy=True) for n, t in each.items()} for which, each in sets.items()}

        def stretch(name: str, values: Tensor) -> Stretch:
            layout: Any = backend.layout(tensors[name])
            start = layout.start if layout else 0
            order = layout.order if layout else None
            return Stretch(list(backend.shape(tensors[name])), start, values.reshape(-1), order)

        with _holding(separate, sets.get(section["evaluated"], {}), sets[TRAINING]):
            original(folder)
        # Each rank has running statistics of its own.
        own = {
            name
            for name in masters
            if backend.owns(tensors[name]) or not isinstance(tensors[name], nn.Parameter)
        }
        with failing_together(trainer):
            parts = {
                which: {n: stretch(n, t) for n, t in each.items() if n in own} for which, each in sets.items()
            }
            write_rank_file(Path(folder), trainer.global_rank, parts)
        # After an exception, nothing else keeps rank zero from renaming the folder.
        trainer.strategy.barrier()


class FSDPFiles(EngineReads, GatheredFiles):
    @contextmanager
    def base_in_place(self) -> Iterator[None]:
        with super().base_in_place(), optimizer_state_without_base(self):
            yield


class FSDPFolders(EngineWrites, EngineReads, DistributedStorage):
    pass


class ZeroFolders(EngineWrites, EngineReads, LeftToStrategy):
    """DeepSpeed loads no file of ours, so any other path than a local folder's is left to it."""

    backend: ZeroBackend

    def write(self, checkpoint: Checkpoint, path: PathLike, original: Write) -> None:
        if getattr(self.trainer.strategy, "exclude_frozen_parameters", False):  # It leaves no trace of them.
            parameters = named_parameters(self.trainer.lightning_module)
            checkpoint[KEY]["excluded"] = [name for name, each in parameters if not each.requires_grad]
        super().write(checkpoint, path, original)

    def is_loaded_by_engine(self, checkpoint: Checkpoint) -> bool:
        return True

    def _load_folder(self, folder: Path, shown: str, load: Read) -> Checkpoint:
        if self.backend.lacks_optimizer_to_load and (folder / LATEST_FILE).is_file():
            load = partial(self._load_without_optimizer, shown)
        return super()._load_folder(folder, shown, load)

    def _load_without_optimizer(self, shown: str, folder: PathLike) -> Checkpoint:
        """Each rank keeps its part of one tensor at a time. The pickles are trusted, as by DeepSpeed."""
        module = self.trainer.lightning_module
        backend = self.backend
        own = backend.state_dict(module)

        def keep(key: str, whole: Tensor) -> Tensor:
            if not backend.layout(own.get(key)):
                return whole
            return backend.as_dtensor(backend.own_part(whole, own[key]).clone(), own[key])

        with failing_together(self.trainer):
            files = ZeroFolder(Path(folder), shown, trusted=True)
            checkpoint = files.engines_checkpoint(
                read_tensors=True, verify=self.trainer.is_global_zero, keep=keep
            )
        load_state(module, checkpoint.pop("state_dict"), shown, strict=module.strict_loading)
        return checkpoint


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
