"""An exponential moving average for plain PyTorch loops."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.arguments import checked
from lightning_kit.core.content import digest
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import clean_key, named_tensors
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.schedule import Progress, Schedule, Warmup
from lightning_kit.ema.selection import Selection
from lightning_kit.ema.swap import Swap
from lightning_kit.errors import CheckpointError, LightningKitError
from lightning_kit.old_pickles import upgraded
from lightning_kit.trainer.backends import backend_of, supported_backend
from lightning_kit.trainer.interrupts import uninterrupted
from lightning_kit.trainer.ranks import gather_from_ranks


class EMA:
    """Average a model's trainable weights in a loop of your own, by the rules of `EMACallback`.

    Args:
        model: The model. If it is sharded, pass the wrapper, and call every method on every rank.
        decay: The most that a step keeps of the average. By default 0.999.
        warmup: How the decay rises at first.
        inv_gamma: The time scale of "inverse_power" and "ema_pytorch".
        power: Their exponent.
        start_step: Calls of `update` to wait before averaging.
        every_n_steps: Update at every n-th call, with the same horizon.
        include: Name patterns for the tensors to average. By default, all that train.
        exclude: Name patterns for tensors to leave out.
        buffers: Name patterns for the buffers to average. By default, normalisation statistics.
        device: Where to keep the average. By default, beside the weights.
    """

    __module__ = "lightning_kit"  # Pickles find it there, wherever this file is.

    @checked
    def __init__(
        self,
        model: nn.Module,
        decay: float | None = None,
        *,
        warmup: Warmup = "ratio",
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        start_step: int = 0,
        every_n_steps: int = 1,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        buffers: str | Iterable[str] | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        schedule = Schedule.parse(decay, warmup, start_step, every_n_steps, inv_gamma, power)
        selection = Selection.parse(include, exclude, buffers, device)
        supported_backend(model, "EMA")
        selection.check(model)
        self._average = Average(model, schedule, selection)
        self._average.prepare()
        self._swap = Swap()
        self._is_applied = False

    @property
    def shadow(self) -> dict[str, Tensor]:
        """The average, from name to tensor. It is empty before `start_step`."""
        return self._average.shadow if self._average.has_started else {}

    def update(self) -> None:
        """Call after each optimizer step. One that DeepSpeed did not take is not counted."""
        self._refuse_if_applied("update()")
        average = self._average
        if (average.backend if average.has_started else backend_of(average.model)).skipped_step:
            return
        average.step()
        if not average.progress.averaged_steps:
            average.prepare()  # At `start_step`, these are the weights that the average starts from.

    def apply_shadow(self) -> None:
        """Put the average into the model. Until `restore`, a write to a parameter changes its average."""
        self._refuse_if_applied("apply_shadow()")
        with uninterrupted():
            if self._average.has_started:
                self._swap.apply(self._average, in_place=True)
            self._is_applied = True

    def restore(self) -> None:
        """Bring back the training weights, bit for bit."""
        if not self._is_applied:
            raise LightningKitError(
                "The average is not applied, so there is nothing to restore. "
                "`with average.applied():` pairs the two calls."
            )
        with uninterrupted():
            self._swap.restore()
            self._is_applied = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average inside the block."""
        self._refuse_if_applied("applied()")
        try:
            self.apply_shadow()
            yield
        finally:
            if self._is_applied:
                self.restore()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and primitives only. As with a module's state dict, the tensors are not copies.

        A sharded model's average is gathered on the host of every rank, so all ranks must call this.
        """
        shadow = dict(self.shadow)
        backend = self._average.backend
        if shadow and self._average.is_split:
            gather_from_ranks("EMA.state_dict")
            tensors = self._average.model_tensors()
            shadow = {
                n: backend.full_tensor(backend.as_dtensor(t, tensors[n])).cpu() for n, t in shadow.items()
            }
        return {"shadow": shadow, **self._average.progress.to_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue a saved average.

        Args:
            state: What `state_dict` returned.
        """
        self._refuse_if_applied("load_state_dict()")
        saved = {clean_key(name): tensor for name, tensor in state["shadow"].items()}
        backend = backend_of(self._average.model)
        backend.reshard(self._average.model)
        tensors = named_tensors(self._average.model)
        known = {name: tensor for name, tensor in saved.items() if name in tensors}
        if all(tensor.shape == backend.shape(tensors[name]) for name, tensor in known.items()):
            known = {name: backend.own_part(tensor, tensors[name]) for name, tensor in known.items()}
        elif backend.reduction_device(tensors.values()):
            _refuse_one_ranks_parts(saved)
        local = backend.local
        if misfits := [n for n in saved if n not in known or local(tensors[n]).shape != known[n].shape]:
            raise CheckpointError(
                f"The saved average is another model's: this one has no tensor of the same name and shape "
                f"for {first_names(misfits)}. Build the model as it was when the average was saved."
            )
        self._average.reset(
            {name: tensor.clone() for name, tensor in known.items()}, Progress.from_dict(state)
        )
        self._average.prepare()

    def __getstate__(self) -> dict[str, Any]:
        pickled = {"_pickled_average": self._average.plain_state(), "_pickled_backup": self._swap.backup}
        return {
            **{key: value for key, value in vars(self).items() if key not in ("_average", "_swap")},
            **pickled,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded(state))

    # After a load, these two are made on first use: a subclass may have a `__setstate__` of its own.
    @cached_property
    def _average(self) -> Average:
        average = Average.__new__(Average)
        average.__setstate__(vars(self).pop("_pickled_average"))
        return average

    @cached_property
    def _swap(self) -> Swap:
        backup = vars(self).pop("_pickled_backup")
        return Swap(self._average, backup) if self._average.is_active else Swap()

    def _refuse_if_applied(self, call: str) -> None:
        if self._is_applied:
            raise LightningKitError(
                f"The average is applied to the model. Call restore() before {call}. "
                "`with average.applied():` pairs the two calls."
            )


def _refuse_one_ranks_parts(saved: dict[str, Tensor]) -> None:
    """Earlier releases gave each rank its own parts as the state, and those still load on that rank."""
    if len(set(gather_from_ranks("EMA.load_state_dict", digest(saved)))) == 1:
        raise CheckpointError(
            "The saved average is another model's, or holds only one rank's part of each tensor. Build the "
            "model as it was when the average was saved, load each rank's own file, or start a new average."
        )
