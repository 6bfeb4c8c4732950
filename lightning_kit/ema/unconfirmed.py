"""Steps of which only the device knows whether they were real, as a fused optimizer's under a GradScaler."""

import torch
from torch import Tensor

from lightning_kit.ema.schedule import Progress

_MOST_STEPS = 256


class Unconfirmed:
    """The host works out each update ahead, and the device picks the one that its own count has reached."""

    def __init__(self, progress: Progress, last_decay: float | None, device: torch.device) -> None:
        self._outcomes = [(progress, last_decay)]  # by the number of real steps
        self._count = torch.zeros(1, dtype=torch.int64, device=device)
        self._shares = torch.zeros(_MOST_STEPS, dtype=torch.float32, device=device)

    @property
    def ahead(self) -> Progress:
        """The progress if every step was real."""
        return self._outcomes[-1][0]

    @property
    def is_full(self) -> bool:
        return len(self._outcomes) > _MOST_STEPS

    def add(self, progress: Progress, decay: float | None, skipped: Tensor) -> Tensor:
        """Note the step that follows `ahead`. Return the share by which the average is to move now."""
        self._shares[len(self._outcomes) - 1].fill_(0 if decay is None else 1 - decay)
        self._outcomes.append((progress, self._outcomes[-1][1] if decay is None else decay))
        share = self._shares.index_select(0, self._count).squeeze() * ~skipped
        self._count += ~skipped
        return share

    def confirm(self) -> tuple[Progress, float | None]:
        """Wait for the device, and return the true progress and the decay of the latest update."""
        return self._outcomes[int(self._count)]
