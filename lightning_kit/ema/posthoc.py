"""Power-function averages, and combining their snapshots into any other (Karras et al., arXiv 2312.02696).

The average with exponent g at step t weighs the weights of step s in proportion to s^g.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from lightning_kit.core.arguments import number
from lightning_kit.errors import ConfigError

_WIDEST = 12**-0.5  # the relative width of a plain mean, whose exponent is 0
_HORIZONS = 30  # An exponential average has no weight to speak of further back.
_MOST_BINS = 4096
_SMALLEST_DIFFERENCE = 1e-8  # between stored profiles, squared and relative, that is made use of


class Profile(NamedTuple):
    step: int
    exponent: float

    def overlap(self, other: "Profile") -> float:
        early, late = sorted((self, other))
        scale = (self.exponent + 1) * (other.exponent + 1) / (self.exponent + other.exponent + 1)
        return float(scale / late.step * (early.step / late.step) ** late.exponent)

    @property
    def norm(self) -> float:
        return self.overlap(self)


class Exponential:
    """The profile of the classic average at `step`, with no share for the initial weights."""

    def __init__(self, step: int, decay: float) -> None:
        first = max(step - int(_HORIZONS / (1 - decay)), 0)
        self._edges = np.unique(np.linspace(first, step, _MOST_BINS + 1).round())
        shares = np.diff(decay ** (step - self._edges))
        shares /= shares.sum()
        self._heights = shares / np.diff(self._edges)
        self.norm = float(self._heights @ shares)

    def overlap(self, other: Profile) -> float:
        shares = np.diff(np.minimum(self._edges / other.step, 1) ** (other.exponent + 1))
        return float(self._heights @ shares)


class Width(NamedTuple):
    """How far an average reaches back."""

    argument: str  # "sigma_rel" or "decay"
    value: float

    @classmethod
    def of(cls, sigma_rel: Any, decay: Any) -> "Width":
        if (sigma_rel is None) == (decay is None):
            raise ConfigError(
                "An average needs one width. Give either sigma_rel (--sigma-rel), relative to the run, or "
                "decay (--decay), as for a classic exponential average."
            )
        if decay is None:
            exponent_of("sigma_rel", sigma_rel)
            return cls("sigma_rel", float(sigma_rel))
        return cls("decay", number("decay", decay, "above 0 and below 1", lambda x: 0 < x < 1))

    def __str__(self) -> str:
        return f"{self.argument}={self.value:.10g}"

    def at(self, step: int) -> Profile | Exponential:
        if self.argument == "decay":
            return Exponential(step, self.value)
        return Profile(step, exponent_of(self.argument, self.value))


def exponent_of(argument: str, sigma_rel: Any) -> float:
    """Solve sigma_rel^2 = (g + 1) / ((g + 2)^2 (g + 3)) for g."""
    inverse = number(argument, sigma_rel, "from 0.001 to 0.288", lambda x: 0.001 <= x < _WIDEST) ** -2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


def power_decay(exponent: float, step: int) -> float:
    return float((1 - 1 / step) ** (exponent + 1))


class Fit(NamedTuple):
    """The nearest to a wanted profile that two snapshots can make, over the steps between them."""

    earlier: list[float]  # the shares of the averages in each of the two
    later: list[float]
    norm: float  # the result's overlap with itself, which is also that with the wanted profile


def fit_between(
    earlier: tuple[Profile, ...], later: tuple[Profile, ...], wanted: Profile | Exponential
) -> Fit:
    """`earlier` is empty for a first snapshot, which reaches back to the start.

    An average, less what is left in it of the one before, weighs only the steps between the two. Such pieces
    of different intervals do not overlap, so the least squares over all snapshots are those of each interval.
    """
    left = np.array([[_left_in(new, old) for old in earlier] for new in later])
    gram = np.array([[a.overlap(b) for b in later] for a in later])
    smallest = _SMALLEST_DIFFERENCE * gram.max()
    target = np.array([wanted.overlap(each) for each in later])
    if earlier:
        gram -= left @ np.array([[a.overlap(b) for b in earlier] for a in earlier]) @ left.T
        target -= left @ np.array([wanted.overlap(each) for each in earlier])
    sizes, directions = np.linalg.eigh(gram)
    # Nearly equal profiles would get huge opposite shares, which magnify the snapshots' rounding.
    kept = directions[:, sizes > smallest]
    shares = kept @ (kept.T @ target / sizes[sizes > smallest])
    return Fit((-shares @ left).tolist(), shares.tolist(), float(shares @ target))


def _left_in(new: Profile, old: Profile) -> float:
    """The share of an earlier average in a later one. Two machines may round an exponent differently."""
    return (old.step / new.step) ** (new.exponent + 1) if math.isclose(new.exponent, old.exponent) else 0
