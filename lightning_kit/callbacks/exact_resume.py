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
from lightning_kit.trainer.lightning import among, namespace, private, refuse_duplicate


class ExactResume(PlainPickle, CheckpointSection):
    """Make a run that is stopped at any optimizer step and resumed equal to one that never stopped.

    Args:
        seed: Decides the random numbers. By default a resume takes the checkpoint's, and a new run draws one
            from torch, so that it follows `seed_everything`. Another seed on a resume is used, with a
            warning.

    **Signals.** SIGTERM and Ctrl-C to any rank let the optimizer step or the validation batch finish. Each
    `ModelCheckpoint(save_last=True)` then writes `last.ckpt`, and the process ends with status 0 or 1, as in
    Lightning. A second Ctrl-C stops without saving. An unmonitored `last.ckpt` is also written at the fit's
    end. On several ranks, listening for a signal costs an all-reduce of one number in each batch. There a
    signal waits for the end of a validation over an iterable dataset, and for the next step.

    **Random numbers.** The global generators are reseeded from the seed, the epoch and the batch, and put
    back after the fit. Validating or saving more often changes no training batch, and nor does `num_workers`,
    for one map-style loader. A run keeps the seeding rules that it began with, also after an upgrade. Your
    own seeds keep their meaning:

    - A training loader's `generator` decides the order together with the run's seed, so loaders that were
      seeded alike stay paired. A validation loader's starts each validation from the state that you gave it.
    - A seed in a validation hook or a stream's `__iter__` holds until that pass ends.
    - Ranks that were seeded alike draw alike in hooks, validation, samplers and streams. They always draw
      differently in a training step and in loading a map-style batch. `train_dataloader` and `val_dataloader`
      always start from the same seed on all ranks, so a `random_split` there agrees, and a seed that you set
      in them ends with the call. The order of a `DistributedSampler` agrees too.

    **Data.** A `DataLoader` over a map-style dataset skips the consumed indices. Any other loader is read
    again from the epoch's start, and so are several loaders that each have a `worker_init_fn`. A
    `StatefulDataLoader`'s place within the epoch is not used, because it leaves out augmentation's random
    numbers and a shuffle buffer. For a stream that outlasts an epoch, the dataset, sampler or loader that
    holds the place needs `state_dict` and `load_state_dict`, with tensors and primitives. torchdata's
    `nodes.Loader` and litdata's `StreamingDataLoader` have them. A dataset in persistent workers also needs
    `StatefulDataLoader`, whose workers then report their state with every batch. A resume reads the first
    item of four passes, to see whether a stream goes on. Call a Hugging Face stream's `set_epoch` in
    `on_train_start` too. As in Lightning alone, batches that were fetched ahead are lost when
    `limit_train_batches` ends an epoch.

    **Hooks.** A resume first does what the saved step still owed: validation, plateau schedulers and the
    epoch's end. Epoch means and torchmetrics go on, so a metric that is never reset is saved with all that it
    has gathered. Layers that the run thawed, froze or put in eval mode stay so. `on_train_epoch_start` does
    not run again in a resumed epoch, except in Lightning's progress bars, `GradientAccumulationScheduler` and
    `StochasticWeightAveraging`. A run that `EarlyStopping` ended stays ended. The end hooks run twice for an
    epoch that `max_steps` cut short. Checkpoint callbacks get `on_train_batch_end` after the module, and only
    in batches that end with a step.

    **A resume that cannot be exact warns,** with the reason: the file is from within a step, the seed, the
    Trainer's options or the data have changed, a loader has `in_order=False`, or another fit ran in the same
    process. These cannot be detected:

    - Kernels that are not deterministic, and other threads that draw from the global generators.
    - State that no checkpoint holds: a dataset's own generator, a module's plain attributes, buffers that
      differ between ranks, or the place of a validation stream.
    - Random choices made before the fit, and validation by the clock if training reacts to it.
    - The work of the module's `on_validation_end`, which comes after `ModelCheckpoint` has saved.
    - A stop within the epoch in which `StochasticWeightAveraging` measures BatchNorm's statistics.

    DDP on three or more ranks may add up the first resumed step's gradients in another order, which changes
    the last bits. A `training_step` that takes `dataloader_iter` is refused, and so are devices other than
    CPU, CUDA and MPS.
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
        _refuse_unrecognised_checkpoints(trainer)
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


def _refuse_unrecognised_checkpoints(trainer: pl.Trainer) -> None:
    own = namespace(trainer).__name__
    for callback in among(private(trainer, "callbacks"), "ModelCheckpoint"):
        if callback not in trainer.checkpoint_callbacks:
            raise ConfigError(
                f"This Trainer is from {own}, and its {type(callback).__name__} from Lightning's other "
                'package, so ckpt_path="last" and "best" would miss its files. '
                f"Use {own}.callbacks.ModelCheckpoint."
            )
