"""What one watched step yields, under the keys that the loggers get."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_kit.core.shards import like, local
from lightning_kit.watch.statistics import Summary, summarize


class Reading:
    """Filled by each optimizer of a batch in turn. Of two that share a parameter, the first counts."""

    def __init__(self) -> None:
        self._spares: dict[str, Tensor] = {}
        self.clear()

    def clear(self) -> None:
        self.gradients: dict[str, Summary] = {}
        self.parameters: dict[str, Summary] = {}
        self.nonfinite: dict[str, int] = {}
        self._before: dict[str, tuple[Tensor, Tensor]] = {}

    def add(self, gradients: Mapping[str, Summary], parameters: Mapping[str, Summary]) -> None:
        self.gradients = {**gradients, **self.gradients}
        self.parameters = {**parameters, **self.parameters}
        self.nonfinite = nonfinite_counts(self.parameters) | self.nonfinite | nonfinite_counts(self.gradients)

    def remember(self, parameters: Mapping[str, Tensor]) -> None:
        """Copy parameters that are about to be updated."""
        new = {name: parameter for name, parameter in parameters.items() if name not in self._before}
        if new:
            parts = [local(parameter) for parameter in new.values()]
            copies = [self._room_for(name, part) for name, part in zip(new, parts, strict=True)]
            with torch.no_grad():
                torch._foreach_copy_(copies, parts)
            self._before |= zip(new, zip(new.values(), copies, strict=True), strict=True)

    def scalars(self, *, total: bool) -> dict[str, float]:
        """Call this once, after the update: it uses up the copies."""
        scalars = {f"grad_norm/{name}": summary.norm for name, summary in self.gradients.items()}
        if scalars and total:
            scalars["grad_norm/total"] = math.sqrt(sum(norm * norm for norm in scalars.values()))
        scalars |= {f"param_norm/{name}": summary.norm for name, summary in self.parameters.items()}
        for name, update in self._updates().items():
            if size := self.parameters[name].norm:  # Weights that start at zero have no ratio yet.
                scalars[f"update_ratio/{name}"] = update.norm / size
        return scalars | {f"nonfinite/{name}": count for name, count in self.nonfinite.items()}

    def histograms(self) -> dict[str, Summary]:
        kinds = (("gradients", self.gradients), ("parameters", self.parameters))
        return {f"{kind}/{name}": one for kind, many in kinds for name, one in many.items() if one.counts}

    def _room_for(self, name: str, part: Tensor) -> Tensor:
        """Fresh host memory costs more than the copy, so it is kept. A GPU's allocator recycles its own."""
        room = self._spares.get(name)
        if room is None or (room.shape, room.dtype, room.device) != (part.shape, part.dtype, part.device):
            room = torch.empty_like(part)
        if room.is_cpu:
            self._spares[name] = room
        return room

    def _updates(self) -> dict[str, Summary]:
        before, self._before = self._before, {}
        if not before:
            return {}
        parameters, copies = zip(*before.values(), strict=True)
        with torch.no_grad():
            torch._foreach_sub_(copies, [local(parameter) for parameter in parameters])
        updates = [like(copy, parameter) for parameter, copy in before.values()]
        return dict(zip(before, summarize(updates, histograms=False), strict=True))


def nonfinite_counts(summaries: Mapping[str, Summary]) -> dict[str, int]:
    return {name: summary.nonfinite for name, summary in summaries.items() if summary.nonfinite}
