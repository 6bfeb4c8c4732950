"""A resume that continues the same run, bit for bit."""

import inspect
from typing import Any

import pytorch_lightning as pl
import torch

from lightning_kit.core.arguments import checked, whole_number
from lightning_kit.core.versions import require
from lightning_kit.errors import ConfigError
from lightning_kit.pipeline.roles import CheckpointSection
from lightning_kit.resume.fit import ResumableFit
from lightning_kit.resume.section import resume, section_of
from lightning_kit.trainer.backends import refuse_unsupported
from lightning_kit.trainer.callback import PlainPickle
from lightning_kit.trainer.lightning import refuse_duplicate


class ExactResume(PlainPickle, CheckpointSection):
    """Makes a run that is stopped at any optimizer step and resumed equal to one that never stopped.

    The fit's random numbers, the order of the data included, are derived from the seed, the epoch and the
    batch. Loaders and ranks that were seeded alike stay alike. SIGTERM and Ctrl-C let the step finish, and
    each `ModelCheckpoint(save_last=True)` then writes its `last.ckpt`. A resume that cannot be exact warns,
    with the reason.

    Args:
        seed: Decides the random numbers. By default a resume takes the checkpoint's, and a new run draws one
            from torch, so that it follows `seed_everything`.
    """

    section = "resume"
    _not_pickled = ("_fit",)
    _fit: ResumableFit | None = None

    @checked
    def __init__(self, seed: int | None = None) -> None:
        require("ExactResume")
        self.seed = None if seed is None else whole_number("seed", seed, minimum=0)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        self.teardown()  # In case another callback's error got in its way.
        refuse_duplicate(trainer, ExactResume, "Remove the other.")
        _refuse_what_cannot_be_replayed(trainer)
        refuse_unsupported(trainer, type(self).__name__)
        seed = int(torch.randint(2**48, (), device="cpu")) if self.seed is None else self.seed
        self._fit = ResumableFit(trainer, trainer.strategy.broadcast(seed))

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._fit is not None:
            self._fit.close()  # It is kept, for a save after the fit.

    on_exception = teardown

    def describe(self, trainer: pl.Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        fit = self._fit
        if fit is None or fit.trainer is not trainer or "optimizer_states" not in checkpoint:
            return {}
        return section_of(fit)

    def review(self, trainer: pl.Trainer, saved: Any, checkpoint: dict[str, Any], path: str) -> None:
        fit = self._fit
        # An engine's read has taken the optimizers' state out. Weights-only files lack the schedulers' too.
        if fit is not None and trainer.state.fn == "fit" and "lr_schedulers" in checkpoint:
            resume(fit, saved, path, self.seed)


def _refuse_what_cannot_be_replayed(trainer: pl.Trainer) -> None:
    device = trainer.strategy.root_device
    if device.type not in ("cpu", "cuda", "mps"):
        raise ConfigError(
            f"ExactResume cannot seed the generator of {device}: "
            "it knows the CPU, CUDA and MPS. Remove the callback."
        )
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        raise ConfigError(
            "ExactResume cannot count the batches that training_step takes from `dataloader_iter`. "
            "Take `batch` instead, or remove the callback."
        )
