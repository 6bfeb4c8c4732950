"""The verdict on a step: whether its loss, its gradients and its statistics are fit for an update."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_kit.core.attached import attached
from lightning_kit.guard.buffers import BufferBackup
from lightning_kit.guard.measure import Reading, measure
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.steps import Skipping

# It gets the optimizer's index, the loss and the gradient norm, and says why they are a spike.
FindSpike = Callable[[int, float, float], str | None]
# It gets the optimizer and the loss of a finite step, and says whether a divergence calls that step off.
CheckStep = Callable[[Optimizer, float | None], bool]

_UNKNOWN = -1  # the index of an optimizer that the Trainer does not know


@dataclass
class BadStep:
    reason: str
    is_spike: bool
    is_divergence: bool = False  # Its own batch may be sound.
    last_good_step: float = math.inf  # The diagnosis lowers it if the weights are to blame.


class Judge:
    """Asked before each optimizer's step. Once it has found a step bad, so is the rest of that batch."""

    def __init__(
        self,
        trainer: pl.Trainer,
        backend: Backend,
        buffers: BufferBackup,
        find_spike: FindSpike | None,
        check_step: CheckStep,
    ) -> None:
        self._trainer = trainer
        self._backend = backend
        self._buffers = buffers
        self._find_spike = find_spike
        self._check_step = check_step
        self._skipping = attached(trainer.lightning_module, Skipping)  # Other callbacks count no step then.
        self.bad: BadStep | None = None
        self.has_judged = False  # in this batch
        self._losses: list[Tensor] = []  # since the last verdict
        self._exception: str | None = None  # the first since the last verdict
        # One backward pass may serve several optimizers. The first one's verdict covers all their gradients.
        self._has_read_all = False
        self._versions_read = WeakIdKeyDictionary()

    @property
    def is_skipping(self) -> bool:
        return self._skipping.is_set

    @property
    def has_losses(self) -> bool:
        return bool(self._losses)

    def has_bad_loss(self) -> bool:
        """On this rank, among the losses that await a verdict. It waits for the device."""
        return not all(self._backend.local(each).isfinite().all() for each in self._losses)

    def forget_losses(self) -> None:
        self._losses = []
        self._exception = None

    def start_batch(self) -> None:
        self.bad = None
        self.has_judged = False
        self._has_read_all = False
        self._skipping.is_set = False

    def close(self) -> None:
        self._skipping.is_set = False

    def note_loss(self, loss: Tensor) -> None:
        self._losses.append(loss)
        self._has_read_all = False

    def note_exception(self, reason: str) -> None:
        if not (self.bad or self._exception):
            self._exception = reason

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def is_bad(self, optimizer: Optimizer) -> bool:
        """All ranks must ask together, and get the same answer."""
        if not (self.bad or self._has_passed(optimizer)):
            self.bad = self._verdict(optimizer)
            self.has_judged = True
            self._skipping.is_set = self.bad is not None
            self.forget_losses()
        return self.bad is not None

    def _has_passed(self, optimizer: Optimizer) -> bool:
        """Whether an earlier optimizer's verdict holds for this one, which spares a wait for the device."""
        if not (self._has_read_all and optimizer in self._trainer.optimizers):
            return False
        # A plain `backward` may have come since. Ranks might disagree on that, so they measure again.
        return self._trainer.world_size == 1 and all(
            self._versions_read.get(each) == each._version for each in self._backend.gradients_in(optimizer)
        )

    def _verdict(self, optimizer: Optimizer) -> BadStep | None:
        known = self._trainer.optimizers
        index = known.index(optimizer) if optimizer in known else _UNKNOWN
        reads_all = index != _UNKNOWN and not self._has_read_all
        reading = self._read(optimizer, [each for each in known if reads_all and each is not optimizer])
        self._has_read_all = index != _UNKNOWN and (self._has_read_all or self.has_losses)

        if fault := reading.fault():
            return BadStep(self._exception or fault, is_spike=False)
        if self._check_step(optimizer, reading.loss if self.has_losses else None):
            return BadStep("the run has diverged", is_spike=False, is_divergence=True)
        # The window must not get one backward pass twice, or a step that had none.
        is_new_pass = self.has_losses or (reads_all and reading.norm != 0)
        if self._find_spike is None or not (is_new_pass and reading.has_finite_gradients):
            return None
        spike = self._find_spike(index, reading.loss, reading.norm)
        return BadStep(spike, is_spike=True) if spike else None

    def _read(self, optimizer: Optimizer, others: list[Optimizer]) -> Reading:
        self._buffers.before_update()
        spoiled = self._buffers.has_spoiled_statistics(self._trainer.strategy.root_device)
        reading = measure(self._trainer, self._backend, [optimizer, *others], self._losses, spoiled)
        self._versions_read.update({each: each._version for each in self._backend.gradients_in(*others)})
        return reading
