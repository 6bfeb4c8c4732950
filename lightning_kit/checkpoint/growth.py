"""Weights explode for some steps before they are NaN. A forward pass overflows on them all the same."""

Sizes = dict[str, float]  # the largest magnitude in each parameter

_FACTOR = 10
_STEPS = 100


class Growth:
    """Training takes far more steps to multiply a parameter's size than a divergence does."""

    def __init__(self) -> None:
        self._history: list[tuple[int, Sizes]] = []

    def note(self, step: int, sizes: Sizes) -> bool:
        """Return whether the weights have exploded since the newest note that is old enough, or the first."""
        history = [each for each in self._history if each[0] <= step]
        while len(history) > 1 and history[1][0] <= step - _STEPS:
            del history[0]
        self._history = [*history, (step, sizes)]
        _, earlier = self._history[0]
        # A parameter that starts at zero has no size to compare with.
        return any(sizes[key] > _FACTOR * max(earlier[key], 1) for key in sizes.keys() & earlier.keys())
