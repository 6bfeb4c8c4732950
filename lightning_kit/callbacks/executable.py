"""ExecutableMetadataCallback: a record in every checkpoint, and a model that runs without its source."""

import os
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf

from lightning_kit.core.arguments import checked, choice, flag
from lightning_kit.core.nested import copy_tensors
from lightning_kit.core.rng import set_rng_state
from lightning_kit.errors import ConfigError
from lightning_kit.executable.best import best_tracker
from lightning_kit.executable.call import Call, FirstCall, holds_values
from lightning_kit.executable.exported_part import find_exported
from lightning_kit.executable.exporter import Exporter
from lightning_kit.executable.record import MISMATCH_POLICIES, Input, compare, parse_record
from lightning_kit.executable.run_record import record_of, rng_of_this_rank, versions
from lightning_kit.executable.tracing.standalone import refuse_tensor_parallel
from lightning_kit.executable.tracing.write import check_export_path
from lightning_kit.io.outputs import check_writable
from lightning_kit.io.storage import PathLike, absolute
from lightning_kit.pipeline.roles import CheckpointSection
from lightning_kit.trainer.backends import refuse_unsupported
from lightning_kit.trainer.callback import PlainPickle
from lightning_kit.trainer.options import options_to_compare
from lightning_kit.trainer.ranks import on_rank_zero

# A program that sets no seed gets one of 64 bits from torch. A date and a time, as digits, have fewer.
_LEAST_DRAWN_SEED = 2**46


class ExecutableMetadataCallback(PlainPickle, CheckpointSection):
    """Record what each checkpoint was made with, compare that on load, and export the trained model.

    Args:
        export_path: A `.pt2` or `.onnx` path or URL, whose folder is created. The end of fit writes the
            evaluated weights there, as `export_executable` does. The export is tried after the first batch,
            too.
        export_module: The dotted name of the part to describe and export. By default, the whole module.
        export_best: Export the best file of the first `ModelCheckpoint` with a `monitor`, and not the last
            weights.
        dynamic_shapes: The sizes that may vary besides the batch, as for `export_executable`.
        on_mismatch: "warn", "error" or "ignore", for a checkpoint from other versions or Trainer options.
        restore_rng: When a fit resumes, give each rank the random state that it had at the save. A new seed
            is left alone, since that is the usual way round a bad stretch of data.

    **What is compared.** Every load compares `precision` and the versions of the kit, Python, torch and
    Lightning, patch releases aside. A resumed fit also compares `accelerator`, `world_size`,
    `accumulate_grad_batches`, `gradient_clip_val`, `gradient_clip_algorithm`, `deterministic`, `benchmark`
    and `tf32`. No option is ever applied to your Trainer.

    **The inputs** are the exported part's `example_input_array`, or else those of its first call. Set an
    example if `forward` reads a string or a number from the batch, which would be built into the file, or if
    the module is compiled, where watching the call costs a compilation. A checkpoint records only the inputs'
    structure, dtypes, shapes and flags.

    **A fit that returns has written its export,** unless it was interrupted or a `fast_dev_run`. If the
    export fails or the weights are not finite, `fit` saves `export-failed-<id>.ckpt` in `default_root_dir`,
    and raises a `CheckpointError`. An earlier file at `export_path` stays as it is. With `export_best`, a
    best checkpoint from before the NaN is exported as usual.
    """

    section = "metadata"
    _not_pickled = ("_exporter", "_first_call", "_inputs", "_example")
    _first_call: FirstCall | None = None
    _inputs: dict[str, Input] | None = None
    _example: Call | None = None
    _is_watched = False
    _batch_has_values = False

    @checked
    def __init__(
        self,
        *,
        export_path: PathLike | None = None,
        export_module: str | None = None,
        export_best: bool = False,
        dynamic_shapes: Any = None,
        on_mismatch: str = "warn",
        restore_rng: bool = True,
    ) -> None:
        self.export_module = None if export_module is None else str(export_module)
        self.on_mismatch = choice("on_mismatch", on_mismatch, MISMATCH_POLICIES)
        self.restore_rng = flag("restore_rng", restore_rng)
        if OmegaConf.is_config(dynamic_shapes):
            dynamic_shapes = OmegaConf.to_container(dynamic_shapes, resolve=True)
        self._export_best = flag("export_best", export_best)
        self._dynamic_shapes = dynamic_shapes
        if export_path is not None:
            check_export_path("export_path", export_path)
        elif self._export_best or dynamic_shapes is not None:
            raise ConfigError("export_best and dynamic_shapes do nothing alone. Set export_path='model.pt2'.")
        self._export_path = None if export_path is None else absolute(export_path)
        self._module_id: int | None = None
        self._seed = 0
        self._rng: dict[str, Any] | None = None
        self._may_resume = False
        self._in_first_batch = False
        self._fit_ended = False

    @cached_property
    def _exporter(self) -> Exporter | None:
        if self._export_path is None:
            return None
        return Exporter(self._export_path, self.export_module, self._export_best, self._dynamic_shapes)

    @property
    def _exports(self) -> bool:
        return self._export_path is not None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and self._exporter:
            refuse_unsupported(trainer, type(self).__name__)
            if self._exporter.best and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                best_tracker(trainer)
            on_rank_zero(trainer, partial(check_writable, self._exporter.path))
        if stage == "fit" or id(pl_module) != self._module_id:
            self._module_id = id(pl_module)
            self._inputs = None
            self._example = None
            self._seed = int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed()))
        if stage == "fit":  # Ranks may have seeds of their own, and the record has rank zero's.
            self._seed = trainer.strategy.broadcast(self._seed)
        self._may_resume = stage == "fit"
        self._fit_ended = False
        self._rng = None

    def describe(self, trainer: pl.Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        # A load that follows a save of this run is a tuner's, which goes back to its temporary file.
        self._may_resume = False
        record = record_of(trainer, self._seed)
        if self._first_call:  # A save from inside the first batch.
            self._note(self._first_call.call())
        record.submodule = self.export_module
        record.inputs = self._inputs
        record.purpose = "training" if "optimizer_states" in checkpoint else "inference"
        return record.to_dict()

    def review(self, trainer: pl.Trainer, saved: Any, checkpoint: dict[str, Any], path: str) -> None:
        if saved is None:
            return
        record = parse_record(saved, path)
        if self._may_resume:  # Until a call is seen. If the run was finished, none will be.
            self._inputs = self._inputs or record.inputs
        compare(record, path, self.on_mismatch, versions(trainer), options_to_compare(trainer))
        is_reseeded = self._seed != record.seed and self._seed < _LEAST_DRAWN_SEED
        if self._may_resume and self.restore_rng and not is_reseeded:
            self._seed = record.seed
            self._rng = rng_of_this_rank(trainer, record, path)
            self._restore_rng(trainer)  # For the loaders, which are seeded before training starts.

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        exported = find_exported(pl_module, self.export_module)
        if self._exporter:
            refuse_tensor_parallel(exported)
        example = getattr(exported, "example_input_array", None)
        self._is_watched = example is None
        self._batch_has_values = False
        if example is None:
            self._first_call = FirstCall(exported)
        else:
            call = Call.from_example(exported, example)
            self._note(call.map(lambda _, tensor: trainer.precision_plugin.convert_input(tensor)))
        self._in_first_batch = True

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._restore_rng(trainer)
        self._may_resume = False
        self._rng = None

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._note_batch(batch)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        if self._in_first_batch:
            self._note_batch(batch)
            self._in_first_batch = False
            self._stop_watching()
            if self._exporter:
                self._exporter.dry_run(trainer, self._call(), record_of(trainer, self._seed))

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._fit_ended = True

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        # Not in on_fit_end, where list order would decide whether other callbacks have had their last word.
        self._stop_watching()
        if not (self._exporter and self._fit_ended) or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        record = record_of(trainer, self._seed)
        if self._in_first_batch:
            self._exporter.export_untrained(trainer, self._call(), self._inputs, record)
        else:
            self._exporter.export(trainer, self._call(), record)

    def _call(self) -> Call | None:
        if self._example and self._is_watched:
            return self._example.from_batch(batch_has_values=self._batch_has_values)
        return self._example

    def _note_batch(self, batch: Any) -> None:
        if self._first_call and self._exporter:
            self._batch_has_values |= holds_values(batch)

    def _restore_rng(self, trainer: pl.Trainer) -> None:
        if self._rng:
            set_rng_state(self._rng, trainer.strategy.root_device)

    def _stop_watching(self, *_: Any, **__: Any) -> None:
        if first_call := self._first_call:
            self._first_call = None
            first_call.close()
            self._note(first_call.call())

    on_exception = _stop_watching

    def _note(self, call: Call | None) -> None:
        if call:
            self._inputs = call.describe()
            if self._exporter:
                self._example = replace(call, arguments=copy_tensors(call.arguments, "cpu"))
