"""Exporting from a Trainer: every rank gives its weights, rank zero writes, and all hear how it went."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
from torch import nn

from lightning_kit.checkpoint.finite_check import check_finite
from lightning_kit.checkpoint.loaders import temporarily_loaded
from lightning_kit.checkpoint.nonfinite import entries_of
from lightning_kit.checkpoint.pipeline import evaluated_weights
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import Checkpoint, NonfiniteSection
from lightning_kit.core.arguments import suggest
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import class_name, clean_key, join, named_modules, named_tensors
from lightning_kit.core.parallel_keys import parallel_parts, with_parallel
from lightning_kit.core.state import State, renamed
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.export.call import Call
from lightning_kit.export.call_check import show_all
from lightning_kit.export.record import Record
from lightning_kit.export.standalone import forbidding_calls_to, gather_shards, standalone_copy
from lightning_kit.export.trace import write_executable
from lightning_kit.io.storage import atomic_write, folder_of, make_folder
from lightning_kit.trainer.backends import backend_of, trainer_backend
from lightning_kit.trainer.log import KitLogger
from lightning_kit.trainer.modes import unmerged
from lightning_kit.trainer.ranks import failing_together

log = KitLogger(__name__)


class _DryRun(Exception):
    """Leaves `atomic_write` without replacing the target."""


def find_part(module: nn.Module, name: str | None) -> nn.Module:
    """The module that `export_module` names, with its wrappers, as the training code calls it."""
    if name is None:
        return module
    paths: dict[str, nn.Module] = dict(module.named_modules(remove_duplicate=False))
    spellings = clean_key(name), with_parallel(clean_key(name), parallel_parts(module))
    found = next((part for path, part in paths.items() if clean_key(path) in spellings), None)
    if found is None:
        names = [path for path, _ in named_modules(module) if path]
        raise ConfigError(
            f"export_module={name!r} is no part of {type(module).__name__}. {suggest(name, names)}"
        )
    return backend_of(module).unwrapped(found)


def best_tracker(trainer: pl.Trainer) -> Any:
    """The first ModelCheckpoint that keeps a best file."""
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "monitor", None) and getattr(callback, "save_top_k", 0):
            return callback
    raise ConfigError("export_best=True needs a best checkpoint. Add ModelCheckpoint(monitor='val_loss').")


@contextmanager
def _holding_file(trainer: pl.Trainer, path: str) -> Iterator[Checkpoint]:
    """As `temporarily_loaded`. Under an engine, each rank changes only its parts, and no master."""
    module, backend = trainer.lightning_module, trainer_backend(trainer)
    if not backend.hides_weights:
        with temporarily_loaded(module, path) as checkpoint:
            yield checkpoint
        return

    def put(parts: State) -> None:
        backend.reshard(module)
        for key, part in parts.items():
            backend.local(tensors[key]).detach().copy_(part)
        backend.publish(module, [tensors[key] for key in parts])

    with attached(module, Averages).suspended(), unmerged(module):
        with failing_together(trainer):
            reader = CheckpointReader(path, trusted=True, lazy=True)
            state, tensors = renamed(reader.state(module=module), clean_key), named_tensors(module)
            if odd := state.keys() ^ (tensors.keys() & map(clean_key, backend.state_dict(module))):
                raise CheckpointError(
                    f"{path} differs from the module's parameters and buffers in {first_names(sorted(odd))}. "
                    "Load it into a new module with load_weights, and call export_executable on that."
                )
            best = {key: backend.own_part(each, tensors[key]) for key, each in state.items()}
        backup = {key: backend.local(tensors[key]).detach().to("cpu", copy=True) for key in best}
        try:
            put(best)
            yield reader.checkpoint
        finally:
            put(backup)


@dataclass(frozen=True)
class Exporter:
    """Every rank must call `dry_run` and `export`. Only rank zero's `call` is used."""

    path: str
    part: str | None
    best: bool
    dynamic_shapes: Any

    def dry_run(self, trainer: pl.Trainer, call: Call | None, record: Record) -> None:
        """Do all that `export` does, with the present weights, and throw the file away."""
        self._write(trainer, call, record, keep=False)

    def export(self, trainer: pl.Trainer, call: Call | None, record: Record) -> None:
        """A failure saves the run first: the error ends the user's script, perhaps before its own save."""
        try:
            with ExitStack() as weights:
                with failing_together(trainer):
                    if self.best:
                        path = self._best_path(trainer)
                        saved = weights.enter_context(_holding_file(trainer, path))
                        record.step, record.epoch = saved["global_step"], saved["epoch"]
                    else:
                        weights.enter_context(evaluated_weights(trainer))
                if not (mark := self._nonfinite(trainer)):
                    self._write(trainer, call, record, keep=True)
        except Exception as error:
            rescue = os.path.join(trainer.default_root_dir, f"export-failed-{uuid.uuid4().hex[:8]}.ckpt")
            rescue = trainer.strategy.broadcast(rescue)
            trainer.save_checkpoint(rescue, weights_only=False)
            raise CheckpointError(
                f"Training is complete and saved in {rescue}, but {self.path} was not written: {error}"
            ) from error
        if mark:
            warn(
                f"{self.path} was not written: the model has NaN or inf in "
                f"{first_names(mark.tensors[TRAINING])}. Any earlier file there is left as it is."
            )

    def _nonfinite(self, trainer: pl.Trainer) -> NonfiniteSection | None:
        """The mark for what the exported part holds now."""
        module = trainer.lightning_module
        (backend := trainer_backend(trainer)).reshard(module)
        part = find_part(module, self.part)
        prefix = next(join(name, "") for name, each in module.named_modules() if each is part)
        state = {key: each for key, each in backend.state_dict(module).items() if key.startswith(prefix)}
        return check_finite(trainer, entries_of(state))

    def _best_path(self, trainer: pl.Trainer) -> str:
        tracker = best_tracker(trainer)
        path: str = trainer.strategy.broadcast(tracker.best_model_path)
        if not path:
            raise CheckpointError(f"export_best=True, but no checkpoint was saved for {tracker.monitor!r}.")
        return path

    def _write(self, trainer: pl.Trainer, call: Call | None, record: Record, *, keep: bool) -> None:
        (backend := trainer_backend(trainer)).reshard(trainer.lightning_module)
        part = find_part(trainer.lightning_module, self.part)
        full_tensors = gather_shards(part, backend)
        with failing_together(trainer), suppress(_DryRun):
            if not trainer.is_global_zero:
                return
            if call is None:
                raise ConfigError(self._no_inputs(part))
            record.purpose, record.model = "inference", class_name(part)
            record.machine = {}  # A file that travels names no host and no path.
            make_folder(folder_of(self.path))
            with atomic_write(self.path) as file, forbidding_calls_to(trainer.lightning_module):
                copied = standalone_copy(part, full_tensors)
                record = write_executable(file, copied, call, self.dynamic_shapes, record)
                if not keep:
                    raise _DryRun
            log.info(f"Exported {record.model}({show_all(record.inputs or {})}) to {self.path}")

    def _no_inputs(self, part: nn.Module) -> str:
        where = f"self.{self.part}" if self.part else "self"
        names = ", ".join(repr(name) for name, _ in part.named_children()) or "it has none"
        return (
            f"export_path is set, but the first batch did not call {where}(...), so its inputs are unknown. "
            f"Set {where}.example_input_array, or set export_module to the part that is called ({names})."
        )
