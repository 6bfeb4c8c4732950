"""One running average of a model's tensors. Under sharding, each rank holds the average of its own shards."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.attached import ByValue
from lightning_kit.core.extremes import nonfinite_values
from lightning_kit.core.names import named_tensors
from lightning_kit.ema.kernels import Pairs
from lightning_kit.ema.schedule import Progress, Schedule
from lightning_kit.ema.selection import Scan, Selection
from lightning_kit.ema.unconfirmed import Unconfirmed
from lightning_kit.errors import LightningKitError
from lightning_kit.trainer.backends import Backend, backend_of
from lightning_kit.trainer.interrupts import uninterrupted


class Average:
    def __init__(self, model: nn.Module, schedule: Schedule, selection: Selection) -> None:
        self.model = model
        self.schedule = schedule
        self.selection = selection
        self.reset()

    def reset(self, shadow: dict[str, Tensor] | None = None, progress: Progress | None = None) -> None:
        """Start afresh, or from saved tensors, which become this average's own."""
        self._progress = progress or Progress()
        self._last_decay: float | None = None
        self._unconfirmed: Unconfirmed | None = None
        self.is_active = False  # whether it stands in the model, in place of the training weights
        self._shadow = shadow or {}
        self._until_step: set[str] = set()
        self._is_repaired = False
        self._tensors: dict[str, Tensor] = {}
        self._scan: Scan | None = None
        self.backend = Backend()  # that of the latest `model_tensors`
        self._pairs = Pairs([])

    @property
    def progress(self) -> Progress:
        self._confirm()
        return self._progress

    @property
    def last_decay(self) -> float | None:
        self._confirm()
        return self._last_decay

    @property
    def ahead(self) -> Progress:
        """As `progress`, without a wait for the device. It may count steps that a GradScaler has skipped."""
        return self._unconfirmed.ahead if self._unconfirmed else self._progress

    def _confirm(self) -> None:
        if self._unconfirmed:
            self._progress, self._last_decay = self._unconfirmed.confirm()
            self._unconfirmed = None

    @property
    def shadow(self) -> dict[str, Tensor]:
        """The average, by name."""
        return self.read()[1]

    def read(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The model's tensors and their averages."""
        tensors = self.model_tensors()
        if not self._is_repaired:
            _repair_infinities(self._shadow, tensors, self.backend)
            self._is_repaired = True
        return tensors, self._shadow

    def model_tensors(self) -> dict[str, Tensor]:
        """The model's tensors that are averaged. One that has begun to train joins at its present value."""
        if self._scan is not None and (self._scan.is_current() or self.backend.is_in_forward):
            return self._tensors
        if self.is_active:
            self.backend = backend_of(self.model)
            self.backend.reshard(self.model)
            tensors = named_tensors(self.model)
            return {name: tensors.get(name, tensor) for name, tensor in self._tensors.items()}
        with torch.inference_mode(False), torch.no_grad():
            self._rescan()
        return self._tensors

    def _rescan(self) -> None:
        # Pruning and parametrizations give a parameter a new name; its average follows it.
        by_tensor = {id(tensor): self._shadow[name] for name, tensor in self._tensors.items()}
        scan = Scan(self.model, self.selection, self._shadow)
        shadow = {}
        master = scan.backend.master
        for name, tensor in scan.tensors.items():
            weight = master(tensor).detach()
            is_coarse = weight.element_size() < 4 and weight.is_floating_point()
            dtype = torch.float32 if is_coarse else weight.dtype
            device = self.selection.device or weight.device
            known = by_tensor.get(id(tensor), self._shadow.get(name))
            if known is not None and self._tensors.get(f"{name}_orig") is tensor:
                known = known * (weight != 0).to(known.device)  # Pruning was made permanent.
            if known is not None and known.shape == scan.backend.shape(tensor) != weight.shape:
                known = scan.backend.own_part(known, tensor).clone()  # The model has been sharded since.
            if known is not None and known.shape == weight.shape:
                shadow[name] = known.to(device, torch.promote_types(dtype, known.dtype))
            else:
                shadow[name] = weight.to(device, dtype, copy=True)
        is_own = self.selection.is_own
        updated = [(shadow[name], master(t)) for name, t in scan.tensors.items() if not is_own(t)]
        self._pairs = Pairs(updated)
        self._shadow = shadow
        self._tensors = scan.tensors
        self._scan = scan
        self.backend = scan.backend

    @contextmanager
    def following(self) -> Iterator[None]:
        """The block sets up an engine, which may split the tensors in another way than the last one did."""
        tensors = self.model_tensors() if self.has_content else {}
        before = self.backend
        wrap = before.as_dtensor if before.hides_weights else lambda part, _: part
        shards = {name: wrap(self._shadow[name], tensor) for name, tensor in tensors.items()}
        yield
        self._scan = None
        if not shards:
            return
        backend = backend_of(self.model)
        if backend.hides_weights:
            tensors = {**tensors, **named_tensors(self.model)}
            with torch.inference_mode(False):
                for name in list(shards):
                    part = backend.own_part(before.full_tensor(shards.pop(name)), tensors[name])
                    self._shadow[name] = part.to(self._shadow[name], copy=True)

    def configure(self, schedule: Schedule, selection: Selection) -> None:
        """Go on under other settings, and let go of the tensors that they no longer select."""
        self.refuse_if_active()
        selection.check(self.model)
        selected = selection.candidates(self.model, named_tensors(self.model))
        self.schedule = schedule
        self.selection = selection
        kept = {name: t for name, t in self._shadow.items() if name in selected and self.has_content}
        self.reset(kept, self.progress)

    @property
    def has_started(self) -> bool:
        def by(progress: Progress) -> bool:
            return progress.steps >= self.schedule.start_step or progress.num_updates > 0

        return by(self._progress) or (by(self.ahead) and by(self.progress))

    @property
    def has_content(self) -> bool:
        """Whether a step has been taken since it started. Until then there is nothing to keep or to lose."""
        return self.has_started and bool(self.progress.averaged_steps or self.progress.pending)

    def prepare(self) -> None:
        """Call before an optimizer step, so that a newly trained tensor joins at its value before it."""
        self.refuse_if_active()
        while self._until_step:
            name = self._until_step.pop()
            self._scan = None
            self._shadow.pop(name, None)
            self._tensors.pop(name, None)
        if self.has_started:
            self.model_tensors()

    def keep_until_step(self, buffers: dict[str, Tensor]) -> None:
        """Hold values of its own for buffers that are not averaged. The next step outdates them."""
        self._shadow.update(buffers)
        self._until_step.update(buffers)
        self._scan = None

    def refuse_if_active(self) -> None:
        if self.is_active:
            raise LightningKitError(
                "The module holds the averaged weights, so training now would destroy both sets. Leave the "
                "use_weights block first; during a fit, give copy_to another module."
            )

    def step(self) -> None:
        """Count one optimizer step, and update the average if the schedule says so."""
        self.prepare()
        with uninterrupted(), torch.inference_mode():
            decay = self.schedule.advance(self.progress)
            if decay is not None:
                self._pairs.lerp(1 - decay)
                self._last_decay = decay
                self._is_repaired = False

    def step_unless(self, skipped: Tensor) -> None:
        """As `step`, if this flag on the device is false. It seldom waits for the device."""
        self.prepare()
        with uninterrupted(), torch.inference_mode():
            steps = self._unconfirmed or Unconfirmed(self._progress, self._last_decay, skipped.device)
            progress = replace(steps.ahead)
            decay = self.schedule.advance(progress)
            share = steps.add(progress, decay, skipped)
            self._unconfirmed = steps
            if decay is not None:
                self._pairs.lerp(share)
                self._is_repaired = False
            # An update that may still be to come would have to be tried at every step.
            if steps.is_full or (decay is not None and self.schedule.every_n_steps > 1):
                self._confirm()

    @property
    def is_split(self) -> bool:
        """Whether other ranks hold parts of it."""
        return self.backend.reduction_device(self._tensors.values()) is not None

    @torch.inference_mode()
    def distance(self) -> float:
        """|average - weights| / |weights|. If it `is_split`, this is a collective."""
        tensors = self.model_tensors()
        if device := self.backend.reduction_device(tensors.values()):
            owned = (n for n, t in tensors.items() if self.backend.owns(t) and not self.selection.is_own(t))
            pairs = Pairs((self._shadow[name], self.backend.master(tensors[name])) for name in owned)
            sums = pairs.squared_norms().to(device)
            torch.distributed.all_reduce(sums)
        else:
            sums = self._pairs.squared_norms()
        difference, weights = sums.tolist()
        return math.sqrt(difference / weights) if weights else 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.plain_state(), "shadow": ByValue(self._shadow)}

    def plain_state(self) -> dict[str, Any]:
        """Tensors and plain data, which `EMA` stores in its own pickle."""
        return {
            "model": self.model,
            "schedule": vars(self.schedule),
            "selection": vars(self.selection),
            "progress": self.progress.to_dict(),
            "shadow": self._shadow,
            "tensors": self._tensors,
            "is_active": self.is_active,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model = state["model"]  # It may hold this average, and so be empty as yet.
        self.schedule = Schedule(**state["schedule"])
        self.selection = Selection(**state["selection"])
        # Spawned ranks receive an `EMA`'s tensors in memory that they all share.
        shadow = {name: tensor.clone() for name, tensor in state["shadow"].items()}
        self.reset(shadow, Progress.from_dict(state["progress"]))
        self._tensors = state["tensors"]
        self.is_active = state["is_active"]


@torch.inference_mode()
def _repair_infinities(shadow: dict[str, Tensor], tensors: dict[str, Tensor], backend: Backend) -> None:
    """`lerp_` turns a constant infinity, such as a mask's, into NaN. A repair on reads keeps updates fast."""
    for name, values in nonfinite_values(shadow).items():
        if "nan" in values:
            average = shadow[name]
            weight = backend.local(tensors[name]).to(average)
            average.copy_(torch.where(average.isnan() & weight.isinf(), weight, average))
