"""The size of modules' outputs, summed on the device over all the calls in a step."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.module_tracker import ModuleTracker

from lightning_kit.core.content import is_dtensor
from lightning_kit.core.messages import warn
from lightning_kit.core.nested import tensors_in
from lightning_kit.trainer.lightning import private
from lightning_kit.watch.outputs import OutputHooks
from lightning_kit.watch.statistics import measure
from lightning_kit.watch.watched import Collector, WatchedFit


class Activations(Collector):
    """Rank zero's alone: the ranks' batches may run different modules, so a collective could hang."""

    def __init__(self, fit: WatchedFit) -> None:
        super().__init__(fit)
        self._hooks: OutputHooks | None = None
        self._tracker = ModuleTracker()
        self._measured: dict[str, list[Tensor]] = defaultdict(list)
        self._sizes: dict[str, int] = defaultdict(int)
        self._has_warned = False

    def start_forward(self) -> None:
        trainer = self.fit.trainer
        watchlist = self.fit.watchlist
        if trainer.is_global_zero:
            model = trainer.lightning_module
            roots = [root for _, root in watchlist.roots(model)]
            self._hooks = OutputHooks(roots, watchlist.modules(model), self._observe)

    def end_forward(self) -> None:
        if self._hooks:
            self._hooks.close()
        self._hooks = None

    def after_step(self) -> None:
        if not (self._measured or self._has_warned) and self.fit.saw_gradients:
            self._has_warned = True
            warn(
                "log='activations' saw no watched module run. It cannot see inside torch.compile: compile "
                "the model's blocks one by one to see their outputs. modules= must name modules "
                "that training_step calls."
            )

    def scalars(self) -> dict[str, float]:
        if not self._measured:
            return {}
        pieces = [piece for each in self._measured.values() for piece in each]
        table = torch.stack([piece.to(pieces[0].device) for piece in pieces]).cpu().numpy()
        ends = np.cumsum([len(each) for each in self._measured.values()])
        scalars = {}
        for name, rows in zip(self._measured, np.split(table, ends[:-1]), strict=True):
            norms, peaks, nonzeros = rows.T
            size = self._sizes[name]
            scalars[f"activation_rms/{name}"] = float(np.linalg.norm(norms)) / math.sqrt(size)
            scalars[f"activation_max/{name}"] = float(peaks.max())
            scalars[f"activation_zeros/{name}"] = float(size - nonzeros.sum()) / size
        return scalars

    def end_step(self) -> None:
        self._measured.clear()
        self._sizes.clear()

    def _observe(self, name: str, output: Any) -> None:
        """Measure now: the next layer may overwrite the output, and keeping it would cost its memory."""
        in_step = private(self.fit.trainer.lightning_module, "_current_fx_name") == "training_step"
        if not in_step or self._tracker.is_bw:  # In backward, activation checkpointing repeats a call.
            return
        # What follows the first tensor is states, caches, masks and attention weights. A loss may precede it.
        tensor = min(
            filter(_is_readable, tensors_in(output).values()), key=lambda t: not t.dim(), default=None
        )
        if tensor is not None:
            # Selective checkpointing replays the operations that it sees, by their number.
            with _disable_current_modes(), torch.no_grad():
                part = self.fit.backend.local(tensor.detach())
                if part.numel():
                    self._measured[name] += measure(part)
                    self._sizes[name] += part.numel()


def _is_readable(tensor: Any) -> bool:
    """Integers are indices or masks. A partial sum, a tracer's tensor or one in `vmap` has no values."""
    is_partial = is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)
    is_hidden = is_partial or tensor.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return (tensor.is_floating_point() or tensor.is_complex()) and not (is_hidden or is_fake(tensor))
