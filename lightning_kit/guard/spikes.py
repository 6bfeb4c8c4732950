"""Whether a step's loss or gradient norm stands far above those of the recent steps."""

import math

import numpy as np

# A recent step: its loss, its gradient norm, and whether it was skipped. Checkpoints hold these lists.
Row = list[float]

_QUANTITIES = ("loss", "gradient norm")
_ENOUGH_STEPS = 16
_MOST_SPIKES = 5
# The deviation counts as at least this share of the mean, or rounding would be a spike in a flat curve.
_LEAST_DEVIATION = 1e-3


class SpikeTest:
    """Spikes stay out of the statistics, so that one does not hide the next.

    When half of the latest steps were spikes, the level has changed, and the window restarts from them.
    """

    def __init__(self, sigmas: float, window: int, max_skips: int) -> None:
        self._sigmas = sigmas
        self._window = window
        self._enough = min(_ENOUGH_STEPS, max(window // 2, 2))
        self._most_spikes = min(_MOST_SPIKES, max(min(max_skips, window) // 2, 1))

    def judge(self, rows: list[Row], loss: float, norm: float) -> str | None:
        """Add a step to the rows. If it is a spike, say why."""
        reason = self._reason(rows, (loss, norm))
        latest = rows[-2 * self._most_spikes :]
        if reason and sum(row[2] for row in latest) >= self._most_spikes:
            rows[:] = [[*row[:2], False] for row in latest]
            reason = None
        if math.isfinite(norm):
            rows.append([loss, norm, reason is not None])
            del rows[: -self._window]
        return reason

    def _reason(self, rows: list[Row], values: tuple[float, float]) -> str | None:
        table = np.array(rows).reshape(-1, 3)
        taken = table[table[:, 2] == 0, :2]
        if len(taken) < self._enough:
            return None
        means = taken.mean(0)
        deviations = np.maximum(taken.std(0, ddof=1), _LEAST_DEVIATION * abs(means))
        for quantity, value, mean, deviation in zip(_QUANTITIES, values, means, deviations, strict=True):
            if value > mean + self._sigmas * deviation:
                return (
                    f"its {quantity} is {value:.4g}, after {mean:.4g} ± {deviation:.2g} in {len(taken)} steps"
                )
        return None
