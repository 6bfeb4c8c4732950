"""Gradients that an optimizer changes within its `step`, as a private one does when it clips and adds noise.

The update is made of the changed ones, and the others may be what that optimizer is there to keep secret.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_kit.core.content import is_dense
from lightning_kit.trainer.ranks import over_ranks
from lightning_kit.trainer.wrapping import Original
from lightning_kit.watch.watched import WatchedFit


class Handover:
    """Follows the optimizer whose gradients were read last, until a step is made of them."""

    def __init__(self, fit: WatchedFit) -> None:
        self._fit = fit
        self.optimizer: Optimizer | None = None
        self._seen: dict[str, tuple[Tensor | None, int]] = {}  # each gradient, and its sum
        self._is_unclipped = False

    def may_happen_in(self, optimizer: Optimizer) -> bool:
        """torch's own optimizers use what they are given, and an engine keeps its gradients to itself."""
        return not _has_torchs_step(type(optimizer)) and self._fit.backend.steps_taken() is None

    def begin(self, optimizer: Optimizer) -> None:
        self.end()
        if self.may_happen_in(optimizer):
            self.optimizer = optimizer
            self._seen = self._look_at(optimizer)
            self._is_unclipped = True

    def end(self) -> None:
        self.optimizer = None
        self._seen = {}
        self._is_unclipped = False

    def around_clipping(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """What the Trainer does to the gradients is not the optimizer's doing."""
        original(*args, **kwargs)
        if self.optimizer is not None and self._is_unclipped:
            self._seen = self._look_at(self.optimizer)
            self._is_unclipped = False

    def has_changed_before(self, inner: Optimizer) -> bool:
        """As a `step` begins within the optimizer's own."""
        if not self._concerns(inner):
            return False
        now = self._look_at(inner)
        earlier = {name: self._seen[name] for name in now if name in self._seen}
        self._seen |= {name: now[name] for name in earlier}
        return self._on_any_rank(any(now[name][1] != total for name, (_, total) in earlier.items()))

    def has_changed_after(self, optimizer: Optimizer) -> bool:
        """As a `step` ends. `super().step()` runs no hook, unless that class has had an instance."""
        if not self._concerns(optimizer):
            return False
        earlier = {name: self._seen.pop(name, (None, 0)) for name in self._fit.parameters_in(optimizer)}
        if optimizer is not self.optimizer or self._fit.scaling.is_scaled(optimizer):
            return False
        now = self._look_at(optimizer)
        # Others may have used a gradient's memory for their own sums. A sum of 0 is a cleared gradient.
        trusts_writes = _extends_torchs_step(optimizer)
        return self._on_any_rank(
            any(
                total not in (0, earlier[name][1]) and (trusts_writes or gradient is not earlier[name][0])
                for name, (gradient, total) in now.items()
            )
        )

    def _concerns(self, optimizer: Optimizer) -> bool:
        return bool(self._seen) and not self._seen.keys().isdisjoint(self._fit.parameters_in(optimizer))

    def _look_at(self, optimizer: Optimizer) -> dict[str, tuple[Tensor | None, int]]:
        gradients = {name: each.grad for name, each in self._fit.parameters_in(optimizer).items()}
        local = self._fit.backend.local
        parts = {name: local(each) for name, each in gradients.items() if each is not None}
        dense = {name: part for name, part in parts.items() if is_dense(part)}
        sums = dict(zip(dense, _sums([each.detach() for each in dense.values()]), strict=True))
        return {name: (gradient, sums.get(name, 0)) for name, gradient in gradients.items()}

    def _on_any_rank(self, found: bool) -> bool:
        fit = self._fit
        return bool(over_ranks(fit.trainer, int(found), "max")) if fit.settings.sharded else found


def _sums(gradients: list[Tensor]) -> list[int]:
    """The bits of each one's sum, so that NaN equals itself. Clipping and noise show in it, at one read."""
    sums = [each.real.sum(dtype=torch.promote_types(each.real.dtype, torch.float32)) for each in gradients]
    if not sums:
        return []
    return torch.stack([each.to(sums[0].device) for each in sums]).cpu().double().view(torch.int64).tolist()


def _has_torchs_step(kind: type) -> bool:
    return str(getattr(getattr(kind, "step", None), "__module__", "")).startswith("torch.")


def _extends_torchs_step(optimizer: Optimizer) -> bool:
    """Of torch's optimizers, only SGD with Nesterov's momentum writes to the gradients."""
    bases = (kind for kind in type(optimizer).__mro__ if kind is not Optimizer)
    is_nesterov = any(group.get("nesterov") for group in optimizer.param_groups)
    return any(map(_has_torchs_step, bases)) and not is_nesterov
