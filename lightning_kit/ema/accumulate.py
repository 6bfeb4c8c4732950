"""One running average of a model's tensors. Under sharding, each rank holds the average of its own shards."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.content import address
from lightning_kit.core.names import named_tensors
from lightning_kit.core.shards import is_sharded, local, reshard
from lightning_kit.ema.kernels import Pairs, exchange
from lightning_kit.ema.schedule import Progress, Schedule
from lightning_kit.ema.selection import Scan, Selection
from lightning_kit.errors import LightningKitError
from lightning_kit.trainer.interrupts import uninterrupted


class Average:
    def __init__(self, model: nn.Module, schedule: Schedule, selection: Selection) -> None:
        self.model, self.schedule, self.selection = model, schedule, selection
        self.reset()

    def reset(self, shadow: dict[str, Tensor] | None = None, progress: Progress | None = None) -> None:
        """Start afresh, or from saved tensors, which become this average's own."""
        self.progress = progress or Progress()
        self.last_decay: float | None = None
        self.parked: dict[str, Tensor] | None = None  # the training weights, while the average is applied
        self._shadow = shadow or {}
        self._lent: set[str] = set()
        self._is_lasting = self._mended = False
        self._live: dict[str, Tensor] = {}
        self._scan: Scan | None = None
        self._pairs = Pairs([])

    @property
    def shadow(self) -> dict[str, Tensor]:
        """The average, by name."""
        live = self.live()
        if not self._mended:
            _mend_infinities(self._shadow, live)
            self._mended = True
        return self._shadow

    def live(self) -> dict[str, Tensor]:
        """The model's tensors that are averaged. One that has begun to train joins at its present value."""
        if self._scan is not None and self._scan.is_current():
            return self._live
        if self.parked is not None:
            reshard(self.model)
            tensors = named_tensors(self.model)
            return {name: tensors.get(name, tensor) for name, tensor in self._live.items()}
        with torch.inference_mode(False), torch.no_grad():
            self._rescan()
        return self._live

    def _rescan(self) -> None:
        # Pruning and parametrizations give a parameter a new name; its average follows it.
        by_tensor = {id(tensor): self._shadow[name] for name, tensor in self._live.items()}
        scan = Scan(self.model, self.selection, self._shadow)
        shadow = {}
        for name, tensor in scan.live.items():
            weight = local(tensor).detach()
            dtype = weight.dtype if weight.element_size() >= 4 else torch.float32
            device = self.selection.device or weight.device
            known = by_tensor.get(id(tensor), self._shadow.get(name))
            if known is not None and self._live.get(f"{name}_orig") is tensor:
                known = known * (weight != 0).to(known.device)  # Pruning was made permanent.
            if known is not None and known.shape == weight.shape:
                shadow[name] = known.to(device, torch.promote_types(dtype, known.dtype))
            else:
                shadow[name] = weight.to(device, dtype, copy=True)
        self._pairs = Pairs((shadow[name], local(tensor)) for name, tensor in scan.live.items())
        self._shadow, self._live, self._scan = shadow, scan.live, scan

    def configure(self, schedule: Schedule, selection: Selection) -> None:
        """Go on under other settings, and let go of the tensors that they no longer select."""
        self._refuse_if_applied()
        selection.check(self.model)
        selected = selection.candidates(self.model, named_tensors(self.model))
        self.schedule, self.selection = schedule, selection
        kept = {name: t for name, t in self._shadow.items() if name in selected and self.has_content}
        self.reset(kept, self.progress)

    @property
    def has_started(self) -> bool:
        return self.progress.steps >= self.schedule.start_step or self.progress.num_updates > 0

    @property
    def has_content(self) -> bool:
        """Whether a step has been taken since it started. Until then there is nothing to keep or to lose."""
        return self.has_started and bool(self.progress.averaged_steps or self.progress.pending)

    def prepare(self) -> None:
        """Call before an optimizer step, so that a newly trained tensor joins at its value before it."""
        self._refuse_if_applied()
        if self.has_started:
            self.live()

    def _refuse_if_applied(self) -> None:
        if self.parked is not None:
            raise LightningKitError(
                "The module holds the averaged weights, so training now would destroy both sets. Leave the "
                "use_weights block first; during a fit, give copy_to another module."
            )

    def step(self) -> None:
        """Count one optimizer step, and update the average if the schedule says so."""
        self.prepare()
        with uninterrupted(), torch.inference_mode():
            if (decay := self.schedule.advance(self.progress)) is not None:
                self._pairs.lerp(1 - decay)
                self.last_decay, self._mended = decay, False

    @torch.inference_mode()
    def distance(self) -> float:
        """|average - weights| / |weights|. With shards this is a collective."""
        sharded = next(filter(is_sharded, self.live().values()), None)
        sums = self._pairs.squared_norms()
        if sharded is not None:
            sums = sums.to(sharded.device)
            torch.distributed.all_reduce(sums)
        difference, weights = sums.tolist()
        return math.sqrt(difference / weights) if weights else 0.0

    def apply(self, *, lend: bool) -> None:
        """Put the average into the model.

        With `lend`, parameters trade memory with their averages where they can, so nothing is allocated.
        The others, and buffers (which a forward pass may write), get a copy and keep a backup.
        """
        shadow, live = self.shadow, self.live()
        weights = {name: local(tensor).detach() for name, tensor in live.items()}
        sharers = Counter(weight.untyped_storage().data_ptr() for weight in weights.values())
        lent = {
            name
            for name, weight in weights.items()
            if lend
            and isinstance(live[name], nn.Parameter)
            and (weight.dtype, weight.device) == (shadow[name].dtype, shadow[name].device)
            and sharers[weight.untyped_storage().data_ptr()] == 1
            and weight.numel()
        }
        with torch.inference_mode(False):
            parked = {
                name: shadow[name].detach() if name in lent else weight.to(shadow[name].device, copy=True)
                for name, weight in weights.items()
            }
        with uninterrupted(), torch.inference_mode():
            for name, weight in weights.items():
                if name in lent:
                    exchange(weight, parked[name])
                    shadow[name].data = weight
                else:
                    weight.copy_(shadow[name])
            self.parked, self._lent, self._is_lasting = parked, lent, not lend
        torch.clear_autocast_cache()

    def restore(self) -> None:
        """Bring back the training weights, bit for bit."""
        if self.parked is None:
            return
        live = self.live()
        with uninterrupted(), torch.inference_mode():
            for name, tensor in live.items():
                weight, average = local(tensor).detach(), self._shadow[name]
                # Statistics that `update_bn` recomputed for an average left in the model are the average's.
                is_kept = self._is_lasting and not isinstance(tensor, nn.Parameter)
                if is_kept and weight.shape == average.shape and not weight.equal(average.to(weight)):
                    average.copy_(weight)
                # If the model was moved or cast meanwhile, the average has simply kept the old memory.
                if name in self._lent and address(weight) == address(average):
                    exchange(weight, self.parked[name])
                    average.data = self.parked[name]
                elif weight.shape == self.parked[name].shape:
                    weight.copy_(self.parked[name])
            self.parked = None
        torch.clear_autocast_cache()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scan": None, "_pairs": Pairs([])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Spawned ranks receive their tensors in memory that they all share.
        self._shadow = {name: tensor.clone() for name, tensor in self._shadow.items()}


@torch.inference_mode()
def _mend_infinities(shadow: dict[str, Tensor], live: dict[str, Tensor]) -> None:
    """`lerp_` turns a constant infinity, such as a mask's, into NaN. Mending on reads keeps updates fast."""
    sums = [average.sum().abs() for average in shadow.values()]
    totals = torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []
    for (name, average), total in zip(shadow.items(), totals, strict=True):
        if math.isnan(total):
            weight = local(live[name]).to(average)
            average.copy_(torch.where(average.isnan() & weight.isinf(), weight, average))
