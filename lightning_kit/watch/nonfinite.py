"""NaN and inf: counted in what the collectors summarize, and looked for where nothing is summarized."""

from torch.optim import Optimizer

from lightning_kit.core.messages import first_names, warn
from lightning_kit.trainer.lightning import logger_step
from lightning_kit.trainer.ranks import from_each_rank, over_ranks
from lightning_kit.watch.collectors import gradients_of, nonfinite_counts
from lightning_kit.watch.statistics import may_be_nonfinite
from lightning_kit.watch.watched import Collector, WatchedFit


class NonfiniteCounts(Collector):
    def __init__(self, fit: WatchedFit) -> None:
        super().__init__(fit)
        self.screened: dict[str, int] = {}
        self.has_warned = False

    def screen(self, optimizer: Optimizer) -> bool:
        """Look for NaN and inf at the cost of one norm. Return whether a scaler's overflow explains them."""
        fit = self.fit
        trainer = self.fit.trainer
        backend = self.fit.backend
        together = fit.settings.raises or fit.settings.sharded
        every_gradient = backend.gradients_in(optimizer)
        suspect = int(may_be_nonfinite(every_gradient, backend))
        if not (over_ranks(trainer, suspect, "max") if together else suspect):
            return False
        gradients = gradients_of(fit.parameters_in(optimizer), backend)
        broken: dict[str, int] = {}
        for sharded in (True, False):  # Beside shards, a plain tensor would be read from rank zero alone.
            group = {name: each for name, each in gradients.items() if bool(backend.layout(each)) == sharded}
            broken |= nonfinite_counts(*fit.summarize(group))
        is_overflow = fit.scaling.explains_overflow()
        if together:  # A network outside the module has other gradients on each rank, and so has the loss.
            findings = from_each_rank(trainer, (broken, is_overflow))
            broken = {name: count for counts, _ in findings for name, count in counts.items()}
            is_overflow = all(excuse for _, excuse in findings)
        if not is_overflow:
            self.screened |= broken
        return is_overflow

    def counts(self) -> dict[str, int]:
        """By parameter. The count in its gradient comes before the count in its values."""
        found = {each.kind: nonfinite_counts(each.summaries) for each in self.fit.collectors.values()}
        return found.get("parameters", {}) | self.screened | found.get("gradients", {})

    def scalars(self) -> dict[str, float]:
        return {f"nonfinite/{name}": count for name, count in self.counts().items()}

    def clear(self) -> None:
        self.screened = {}

    def describe(self, kind: str, counts: dict[str, int]) -> str:
        return f"NaN or inf at step {logger_step(self.fit.trainer)}, in the {kind} of {first_names(counts)}."

    def warn_of(self, kind: str, counts: dict[str, int]) -> None:
        if counts and not self.has_warned:
            self.has_warned = True
            advice = (
                "The nonfinite/ keys count them. on_nonfinite='raise' stops at the first bad gradient. "
                "Trainer(detect_anomaly=True) finds the operation that makes a NaN."
            )
            warn(f"{self.describe(kind, counts)} {advice}")
