"""When an average is updated, and how far each update moves it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter

from lightning_kit.core.arguments import choice, number, whole_number

Warmup = str | Callable[[int], float]

DEFAULT_DECAY = 0.999


@dataclass
class Progress:
    """How far an average has come."""

    steps: int = 0
    averaged_steps: int = 0  # those after `start_step`
    num_updates: int = 0
    # What "debias" divides by: the sum of the weights that the updates so far were given.
    bias_correction: Annotated[float, Field(alias="mass")] = 0.0
    pending: bool = False  # the optimizer has stepped, and the average has not yet been told
    run: str = ""  # for post-hoc EMA: the run's id, and the snapshots that led up to this state
    snapshots: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()  # the ways to their default folder, from that of the checkpoints

    def to_dict(self) -> dict[str, Any]:
        """The fields under the keys that files have."""
        return dict(_STORED.dump_python(self, by_alias=True))

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "Progress":
        return _STORED.validate_python(saved)


_STORED = TypeAdapter(Progress)


WARMUPS: dict[str, Callable[["Schedule", int], float]] = {
    # `advance` then corrects it to decay (1 - decay^(n-1)) / (1 - decay^n): the initial weights get no share.
    "debias": lambda schedule, n: 1.0,
    "none": lambda schedule, n: 1.0,
    "ratio": lambda schedule, n: (1 + n) / (10 + n),
    "inverse_power": lambda schedule, n: 1 - (1 + n / schedule.inv_gamma) ** -schedule.power,
    # ema-pytorch's own rule. It copies the weights until `start_step`, so its n counts from the first step.
    "ema_pytorch": lambda schedule, n: WARMUPS["inverse_power"](
        schedule, max(n - 1 - schedule.start_step, 0)
    ),
}


@dataclass(frozen=True)
class Schedule:
    """The decay of the n-th averaged step, n = 1, 2, ..., is the lesser of `decay` and the warm-up's."""

    decay: float
    warmup: Warmup
    start_step: int = 0
    every_n_steps: int = 1
    inv_gamma: float = 1.0
    power: float = 2 / 3

    @classmethod
    def parse(
        cls, decay: Any, warmup: Any, start_step: Any, every_n_steps: Any, inv_gamma: Any, power: Any
    ) -> Self:
        if decay is None:  # A function is followed, unless the user has set a cap.
            decay = 1.0 if callable(warmup) else DEFAULT_DECAY
        limits = "from 0 to 1" if callable(warmup) else "at least 0 and less than 1"
        return cls(
            number("decay", decay, limits, lambda x: 0 <= x < 1 or (x == 1 and callable(warmup))),
            warmup if callable(warmup) else choice("warmup", "none" if warmup is None else warmup, WARMUPS),
            whole_number("start_step", start_step, 0),
            whole_number("every_n_steps", every_n_steps, 1),
            number("inv_gamma", inv_gamma, "greater than 0", lambda x: 0 < x < math.inf),
            number("power", power, "greater than 0", lambda x: 0 < x < math.inf),
        )

    def advance(self, progress: Progress) -> float | None:
        """Count one step. Return the decay of its update, or None if it has no update."""
        progress.pending = False
        progress.steps += 1
        # ema-pytorch updates at n = 1, k + 1, ..., and its decay is that of an update, not of a step.
        is_ema_pytorch = self.warmup == "ema_pytorch"
        if progress.steps <= self.start_step and not (progress.num_updates or is_ema_pytorch):
            return None
        progress.averaged_steps += 1
        if (progress.averaged_steps - is_ema_pytorch) % self.every_n_steps:
            return None
        decay = self._decay_of_step(progress.averaged_steps) ** (1 if is_ema_pytorch else self.every_n_steps)
        progress.num_updates += 1
        progress.bias_correction = (
            decay * progress.bias_correction + (1 - decay) if self.warmup == "debias" else 1.0
        )
        return 1 - (1 - decay) / progress.bias_correction

    def _decay_of_step(self, n: int) -> float:
        if callable(self.warmup):
            ramp = number(f"warmup({n})", float(self.warmup(n)), "from 0 to 1", lambda x: 0 <= x <= 1)
        else:
            ramp = WARMUPS[self.warmup](self, n)
        return min(ramp, self.decay)
