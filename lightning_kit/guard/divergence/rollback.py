"""Two generations of a run's state: when one is taken, and which a rollback goes to."""

import pytorch_lightning as pl

from lightning_kit.core.extremes import nonfinite_values
from lightning_kit.errors import ConfigError
from lightning_kit.guard.divergence.generation import Generation, trained_parameters
from lightning_kit.pipeline.roles import Averager
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.lightning import among, callbacks_of, private
from lightning_kit.trainer.ranks import over_ranks


class Rollback:
    """A generation is taken once in a window, and never during a rise of the loss.

    The newer one may yet turn out to be from the eve of a rise, so a rollback goes to the older.
    """

    def __init__(self, trainer: pl.Trainer, window: int, *, starts_normal: bool) -> None:
        self._trainer = trainer
        self._backend = trainer_backend(trainer)
        self._window = window
        self._generations: list[Generation] = []  # the older first
        self._steps_to_wait = 0
        # Weights of which nothing is known count once a step has shown that their loss is normal.
        self._was_normal = starts_normal or trainer.global_step == 0

    @property
    def is_possible(self) -> bool:
        return self._was_normal and bool(self._generations)

    def take_if_due(self) -> None:
        """Call between two steps, while the loss is normal."""
        if self._steps_to_wait > 0:
            return
        self._steps_to_wait = self._window
        kept = self._generations
        generation = kept.pop(0) if len(kept) == 2 else Generation(self._trainer, self._backend)
        generation.take(kept[-1] if kept else None)
        kept.append(generation)

    def before_update(self, loss: float | None, *, is_normal: bool) -> None:
        self._steps_to_wait -= 1
        if self._generations and is_normal:
            self._was_normal = True
            losses = self._generations[-1].losses
            if loss is not None and len(losses) < self._window // 4:
                losses.append(loss)
        trained = trained_parameters(self._trainer.optimizers[0], self._backend)
        for generation in self._generations:
            generation.add_parameters(trained)

    def has_nonfinite_weights(self) -> bool:
        """All ranks must ask."""
        trained = trained_parameters(self._trainer.optimizers[0], self._backend)
        found = nonfinite_values(dict(enumerate(map(self._backend.local, trained))))
        return bool(over_ranks(self._trainer, int(any("nan" in each for each in found.values())), "max"))

    def go_back(self) -> tuple[Generation, list[str]]:
        """Return the generation, and the names of the tensors that it could not put back."""
        del self._generations[1:]
        (generation,) = self._generations
        left = generation.restore()
        self._steps_to_wait = self._window
        for averager in callbacks_of(self._trainer, Averager):
            averager.after_rollback(self._trainer)
        return generation, left


def refuse_rollback(trainer: pl.Trainer) -> None:
    """Refuse a run that a rollback would put back only in part."""
    optimizers = trainer.optimizers
    if trainer_backend(trainer).hides_weights:
        raise cannot_roll_back(
            f"{type(trainer.strategy).__name__} keeps the weights and the optimizer's state in its own way",
            "Use DDP, or ModelParallelStrategy with fully_shard",
        )
    if len(optimizers) != 1:
        raise cannot_roll_back(
            f"it has {len(optimizers)} optimizers, and an adversarial loss is no measure of progress",
            "Use one optimizer with several groups",
        )
    if hasattr(optimizers[0], "consolidate_state_dict"):
        raise cannot_roll_back(
            f"{type(optimizers[0]).__name__} gives no rank its own state", "Use a plain optimizer"
        )
    if others := among(private(trainer, "callbacks"), "StochasticWeightAveraging", "WeightAveraging"):
        raise cannot_roll_back(
            f"the average of {type(others[0]).__name__} would keep the diverged weights", "Use EMACallback"
        )


def cannot_roll_back(cause: str, remedy: str) -> ConfigError:
    return ConfigError(
        f"DivergenceGuard cannot roll this run back: {cause}. {remedy}, or pass on_divergence='warn'."
    )
