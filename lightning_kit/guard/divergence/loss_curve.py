"""Whether the training loss stands far above its own earlier level, and since when.

Only differences and quantiles are used, so a loss's sign, scale and offset do not matter. The level to
compare with is the lowest so far, and not the latest, which a slow rise would carry along.
"""

import math
from statistics import median
from typing import NamedTuple

from pydantic import BaseModel

SHORTEST_WINDOW = 32  # The quartiles of fewer losses say too little.
# "Far" is the largest of these: in interquartile ranges, in the progress so far, and in the level's size.
_SPREADS = 2
_SHARE_OF_PROGRESS = 0.3
_SHARE_OF_LEVEL = 1e-3  # Or rounding would be a rise in a flat curve.
_HIGH = 1 / 3  # A loss counts towards a rise from this share of "far" on.
_STAYS = 0.75  # the share of a window that must be far above
_SUSPECT = 4  # From this excess on, a rise is more than noise.
_LONGEST_RISE = 8  # in windows, unless it is a divergence
_LAST_STEPS = 16  # Healthy runs often end in a suspect rise, but hardly with so many steps far above.


class Rise(NamedTuple):
    """The step at which one began."""

    step: int  # on the loggers' axis
    global_step: int  # as checkpoints count


class Level(BaseModel):
    """A window's losses."""

    median: float
    spread: float
    highest: float


class LossCurve(BaseModel):
    """Checkpoints hold these fields, so a resumed run knows its normal level."""

    recent: list[float] = []
    first: float = 0  # the median of the run's first steps
    normal: Level | None = None  # the window with the lowest median
    floor: float = 0  # what a rise starts from: that median, unless the loss has since settled higher
    excess: int = 0  # High losses add to it and others take from it. A rise lasts until it is zero again.
    rise: Rise | None = None
    has_diverged: bool = False  # in this rise
    suspect_since: int | None = None  # the global step at which it became more than noise
    # After a rollback: the level of the weights that it went to, and the step by which they have caught up.
    setback: tuple[float, int] | None = None

    @property
    def suspect_rise(self) -> Rise | None:
        """The rise that is under way, if it is more than noise."""
        return self.rise if self.has_diverged or self.excess >= _SUSPECT else None

    @property
    def last_good_step(self) -> float:
        """Checkpoints beyond it may be on their way to a divergence. Infinite while nothing says so."""
        return self.suspect_rise.global_step if self.suspect_rise else math.inf

    def add(self, loss: float, now: Rise, window: int) -> bool:
        """Note a step's finite loss. Return whether the run stands diverged."""
        self.recent.append(loss)
        del self.recent[:-window]
        if self.normal:
            self._follow_rise(self.normal, now, window)
        if not self.suspect_rise:
            self.suspect_since = None
        elif self.suspect_since is None:
            self.suspect_since = now.global_step
        if not self.rise and len(self.recent) >= window // 2:
            self._update_normal()
        return self.has_diverged

    def final_level(self, step: int) -> float | None:
        """The loss of the last steps, if they stand far above in a rise that is not yet a divergence."""
        if not (self.normal and self.suspect_rise) or self.has_diverged:
            return None
        far = self._far(self.normal, step)
        last = self.recent[-_LAST_STEPS:]
        return median(last) if sum(each > far for each in last) >= _STAYS * _LAST_STEPS else None

    def latest_level(self) -> float:
        return median(self.recent[len(self.recent) // 2 :])

    def go_back(self, their_losses: list[float], caught_up: int) -> None:
        """The weights are earlier ones, which may well have had a higher loss than is normal by now."""
        self.recent = []
        self.setback = (median(their_losses), caught_up) if their_losses else None
        self._end_rise()

    def _margin(self, normal: Level) -> float:
        return max(
            _SPREADS * normal.spread,
            _SHARE_OF_PROGRESS * (self.first - normal.median),
            _SHARE_OF_LEVEL * abs(normal.median),
        )

    def _far(self, normal: Level, step: int) -> float:
        level = normal.median
        if self.setback and step < self.setback[1]:
            level = max(level, self.setback[0])
        return level + self._margin(normal)

    def _follow_rise(self, normal: Level, now: Rise, window: int) -> None:
        margin = self._margin(normal)
        loss = self.recent[-1]
        if loss > normal.highest + margin:  # One such step may ruin the weights that the next save gets.
            self.excess += _SUSPECT
        elif loss > min(self.floor + _HIGH * margin, normal.median + margin):
            self.excess += 1
        else:
            self.excess -= 1
        self.excess = min(self.excess, window)
        if self.excess <= 0:
            self._end_rise()
            return
        self.rise = self.rise or now
        far = self._far(normal, now.step)
        if sum(each > far for each in self.recent) >= _STAYS * window:
            self.has_diverged = True
        if not self.has_diverged and now.step - self.rise.step >= _LONGEST_RISE * window:
            # Or no later checkpoint and no later generation would ever count as good.
            self.floor = median(self.recent)
            self._end_rise()

    def _end_rise(self) -> None:
        self.excess = 0
        self.rise = None
        self.has_diverged = False
        self.suspect_since = None

    def _update_normal(self) -> None:
        level = median(self.recent)
        if self.normal is None:
            self.first = self.floor = level
        self.floor = min(self.floor, level)
        if self.normal is None or level < self.normal.median:
            # Over the whole window, the steep fall of a run's first steps would pass for noise.
            newer = sorted(self.recent[len(self.recent) // 2 :])
            quarter = len(newer) // 4
            self.normal = Level(median=level, spread=newer[-1 - quarter] - newer[quarter], highest=newer[-1])
