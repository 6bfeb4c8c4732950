"""Weights explode for some steps before they are NaN. A forward pass overflows on them all the same."""

import math

Sizes = dict[str, float]  # the largest magnitude in each parameter

_FACTOR = 10
_STEPS = 100
_LASTING_FACTOR = 1e6  # Weights that stay so large have not recovered, however long they stay.


class Growth:
    """Training takes far more steps to multiply a parameter's size than a divergence does."""

    def __init__(self, exploded: Sizes | None = None) -> None:
        self._history: list[tuple[int, Sizes]] = []
        self.exploded = exploded or {}  # what these parameters' sizes were before

    def note(self, step: int, sizes: Sizes) -> bool:
        """Return whether the weights have exploded since the newest note that is old enough, or the first."""
        history = [each for each in self._history if each[0] <= step]
        while len(history) > 1 and history[1][0] <= step - _STEPS:
            del history[0]
        self._history = [*history, (step, sizes)]
        _, earlier = self._history[0]
        # A parameter that starts at zero has no size to compare with.
        self.exploded = {
            key: self.exploded.get(key, earlier[key])
            for key in sorted(sizes.keys() & earlier.keys())
            if sizes[key] > _FACTOR * max(earlier[key], 1)
            or sizes[key] > _LASTING_FACTOR * max(self.exploded.get(key, math.inf), 1)
        }
        return bool(self.exploded)

    def resume(self, step: int, sizes: Sizes) -> None:
        self._history = [(step, sizes | self.exploded)]
