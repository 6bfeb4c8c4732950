"""Power-function averages, and combining their snapshots into any other (Karras et al., arXiv 2312.02696).

The average with exponent g at step t weighs the weights of step s in proportion to s^g.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_kit.core.arguments import number

_WIDEST = 12**-0.5  # the relative width of a plain mean, whose exponent is 0


class Profile(NamedTuple):
    step: int
    exponent: float


def exponent_of(argument: str, sigma_rel: Any) -> float:
    """Solve sigma_rel^2 = (g + 1) / ((g + 2)^2 (g + 3)) for g."""
    inverse = number(argument, sigma_rel, "from 0.001 to 0.288", lambda x: 0.001 <= x < _WIDEST) ** -2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


def power_decay(exponent: float, step: int) -> float:
    return float((1 - 1 / step) ** (exponent + 1))


def _overlap(a: Profile, b: Profile) -> float:
    early, late = sorted((a, b))
    scale = (a.exponent + 1) * (b.exponent + 1) / ((a.exponent + b.exponent + 1) * late.step)
    return float(scale * (early.step / late.step) ** late.exponent)


def combine(stored: Sequence[Profile], wanted: Profile) -> tuple[list[float], float]:
    """The shares of the stored averages that come nearest to the wanted one, and the relative error."""
    gram = np.array([[_overlap(a, b) for b in stored] for a in stored])
    target = np.array([_overlap(a, wanted) for a in stored])
    # Nearly equal profiles would get huge opposite shares, which magnify the snapshots' rounding.
    shares = np.linalg.lstsq(gram, target, rcond=1e-10)[0]
    shares /= shares.sum()
    norm = _overlap(wanted, wanted)
    residual = norm - 2 * shares @ target + shares @ gram @ shares
    return shares.tolist(), float(np.sqrt(max(residual, 0) / norm))
