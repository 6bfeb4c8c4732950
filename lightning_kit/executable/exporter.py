"""Exporting from a Trainer: every rank gives its weights, rank zero writes, and all hear how it went."""

import os
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn

from lightning_kit.checkpoint.sections import RESUME_RESTORES_RATE, warn_if_diverged
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import class_name, clean_key, join
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.executable.best import load_best, loads_alone
from lightning_kit.executable.call import Call
from lightning_kit.executable.call_check import show_all
from lightning_kit.executable.exported_part import find_exported
from lightning_kit.executable.load import ONE_AT_A_TIME, read_record
from lightning_kit.executable.rebuilt_call import rebuilt_call
from lightning_kit.executable.record import Input, Record
from lightning_kit.executable.tracing.standalone import forbidding_calls_to, gather_shards, standalone_copy
from lightning_kit.executable.tracing.write import replacing, write_executable
from lightning_kit.io.storage import folder_of, local_copy, make_folder
from lightning_kit.nonfinite.check import check_finite, entries_of
from lightning_kit.pipeline.roles import evaluated_weights
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.log import KitLogger
from lightning_kit.trainer.ranks import failing_together, on_rank_zero

log = KitLogger(__name__)


class _DryRun(Exception):
    """Leaves `replacing` without replacing the target."""


@dataclass(frozen=True)
class Exporter:
    """Every rank must call each public method. Only rank zero's `call` is used."""

    path: str
    export_module: str | None
    best: bool
    dynamic_shapes: Any

    def dry_run(self, trainer: pl.Trainer, call: Call | None, record: Record) -> None:
        """Do all that `export` does, with the present weights, and throw the file away."""
        self._write(trainer, call, record, keep=False)

    def export(self, trainer: pl.Trainer, call: Call | None, record: Record) -> None:
        """A failure saves the run first: the error ends the user's script, perhaps before its own save."""
        try:
            self._export(trainer, call, record)
        except Exception as error:
            rescue = os.path.join(trainer.default_root_dir, f"export-failed-{uuid.uuid4().hex[:8]}.ckpt")
            rescue = trainer.strategy.broadcast(rescue)
            trainer.save_checkpoint(rescue, weights_only=False)
            raise CheckpointError(
                f"Training is complete and saved in {rescue}, but {self.path} was not written: {error}\n"
                "Mend that, load the saved file, and call export_executable."
            ) from error

    def export_untrained(
        self, trainer: pl.Trainer, call: Call | None, inputs: dict[str, Input] | None, record: Record
    ) -> None:
        """For a fit in which no batch ran. `inputs` are those of the checkpoint that it resumed."""
        is_rebuilt = trainer.strategy.broadcast(call is None)
        try:
            self._export(trainer, rebuilt_call(inputs) if is_rebuilt else call, record)
        except Exception as error:
            if not (is_rebuilt and isinstance(error, ConfigError)):
                raise CheckpointError(f"{self.path} was not written: {error}") from error
            cause = f"{error} No batch ran that could show the inputs: set example_input_array."
            if not on_rank_zero(trainer, partial(self._has_export_of, trainer.global_step, record.seed)):
                raise CheckpointError(f"{self.path} was not written: {cause}") from error
            warn(f"{self.path} has this run's seed and step, and stays. It was not written again: {cause}")

    def _has_export_of(self, step: int, seed: int) -> bool:
        with suppress(CheckpointError, FileNotFoundError), local_copy(self.path) as local_path:
            earlier = read_record(local_path, self.path)
            if earlier and earlier.seed == seed and earlier.step is not None:
                return earlier.step <= step if self.best else earlier.step == step
        return False

    def _export(self, trainer: pl.Trainer, call: Call | None, record: Record) -> None:
        with ExitStack() as weights:
            with failing_together(trainer):
                weights.enter_context(evaluated_weights(trainer))
            if not self.best:
                self._refuse_nonfinite(trainer)
            self._write(trainer, call, record, keep=True)

    def _refuse_nonfinite(self, trainer: pl.Trainer) -> None:
        module = trainer.lightning_module
        backend = trainer_backend(trainer)
        backend.reshard(module)
        exported = find_exported(module, self.export_module)
        prefix = next(join(clean_key(name), "") for name, each in module.named_modules() if each is exported)
        state = {key: each for key, each in backend.state_dict(module).items() if key.startswith(prefix)}
        if nonfinite := check_finite(trainer, entries_of(state)):
            raise CheckpointError(
                f"The model has NaN or inf in {first_names(nonfinite.tensors[TRAINING])}. Any file at that "
                "path is an earlier one. Resume from a checkpoint before the failure, or set "
                f"export_best=True. {RESUME_RESTORES_RATE}"
            )

    def _write(self, trainer: pl.Trainer, call: Call | None, record: Record, *, keep: bool) -> None:
        module = trainer.lightning_module
        backend = trainer_backend(trainer)
        backend.reshard(module)
        exported = find_exported(module, self.export_module)
        loads_best = keep and self.best
        source = module if loads_best and not loads_alone(exported, module) else exported
        full_tensors = gather_shards(source, backend)
        with failing_together(trainer), suppress(_DryRun):
            if not trainer.is_global_zero:
                return
            if call is None:
                raise ConfigError(self._no_inputs(exported))
            record.purpose = "inference"
            record.model = class_name(exported)
            record.submodule = self.export_module
            record.weights = attached(module, Averages).active
            record.machine = {}  # A file that travels names no host and no path.
            make_folder(folder_of(self.path))
            with replacing(self.path) as file, ONE_AT_A_TIME, forbidding_calls_to(module):
                if loads_best:
                    copied = self._best_copy(trainer, source, full_tensors, record)
                else:
                    copied = standalone_copy(exported, full_tensors)
                record = write_executable(file, self.path, copied, call, self.dynamic_shapes, record)
                if not keep:
                    raise _DryRun
            log.info(f"Exported {record.model}({show_all(record.inputs or {})}) to {self.path}")
            warn_if_diverged(
                record.diverged_at, self.path, "Export an earlier checkpoint for those from before."
            )

    def _best_copy(
        self, trainer: pl.Trainer, source: nn.Module, full_tensors: dict[int, Tensor], record: Record
    ) -> nn.Module:
        """The file is loaded into a copy of `source`, so the user's load hooks act on that alone."""
        is_whole = source is trainer.lightning_module

        def load(copied: nn.Module) -> None:
            saved = load_best(trainer, copied, None if is_whole else self.export_module, self.export_module)
            record.step = saved.checkpoint["global_step"]
            record.epoch = saved.checkpoint["epoch"]
            record.weights = saved.evaluated
            record.diverged_at = saved.sections.divergence.diverged_at

        copied = standalone_copy(source, full_tensors, load)
        return find_exported(copied, self.export_module) if is_whole else copied

    def _no_inputs(self, exported: nn.Module) -> str:
        where = f"self.{self.export_module}" if self.export_module else "self"
        names = ", ".join(repr(name) for name, _ in exported.named_children()) or "it has none"
        return (
            f"export_path is set, but the first batch did not call {where}(...), so its inputs are unknown. "
            f"Set {where}.example_input_array, or set export_module to the part that is called ({names})."
        )
