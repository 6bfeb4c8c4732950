"""The learning rate before a rise of the loss and during it. A schedule is a common cause."""

from statistics import median

from pydantic import BaseModel
from torch.optim import Optimizer

_MARKED = 3  # A linear warm-up ends at twice its median.


class Rates(BaseModel):
    """Each step counts with its highest group's. Checkpoints hold these fields."""

    before: list[float] = []  # a whole window, since the loss may rise some steps after the rate
    peak: float = 0  # since the last step before the rise

    def add(self, optimizer: Optimizer, window: int, *, is_rising: bool) -> None:
        rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        if is_rising:
            self.peak = max(self.peak, rate)
        else:
            self.before.append(rate)
            del self.before[:-window]
            self.peak = rate

    def remark(self) -> str:
        """A sentence to append to a message, or nothing."""
        if not self.before or self.peak <= _MARKED * median(self.before):
            return ""
        return f" The learning rate rose from {median(self.before):.3g} to {self.peak:.3g}."
