"""Putting a Trainer's saves and loads through our phases, by wrapping its methods and its strategy's.

Callback hooks cannot do this job. Weights load before a callback's load hook, weights-only saves skip the
save hooks, and those follow list order. `save.py` and `load.py` have the phases.
"""

from contextlib import ExitStack
from functools import partial

import pytorch_lightning as pl

from lightning_kit.core.attached import attached
from lightning_kit.ema.averages import Averages
from lightning_kit.errors import ConfigError
from lightning_kit.frozen.base import Base
from lightning_kit.pipeline import find_last, load, save, spawn
from lightning_kit.pipeline.run import request_of, run_of
from lightning_kit.trainer import failures
from lightning_kit.trainer.backends import Backend, refuse_unsupported, trainer_backend
from lightning_kit.trainer.wrapping import Original, around


def start_run(trainer: pl.Trainer, set_up_parent: spawn.SetUp) -> None:
    failures.start_run()
    strategy = trainer.strategy
    backend = trainer_backend(trainer)
    run = run_of(trainer)
    run.start()
    run.wrappers.add(trainer, "save_checkpoint", partial(save.save, run))
    run.wrappers.add(strategy, "save_checkpoint", partial(save.write, run))
    run.wrappers.add(strategy, "load_checkpoint", partial(load.read, run))
    if not backend.why_unsupported:
        run.wrappers.add(strategy, "load_model_state_dict", partial(load.load, run))
        run.wrappers.add(strategy, "setup", around(partial(_set_up, trainer)))
    if spawn.is_spawned(trainer):
        run.wrappers.add(strategy.launcher, "get_extra_results", partial(spawn.extra_results, set_up_parent))
    find_last.guard_fresh_start(trainer, run.wrappers)
    _refuse_another_engines_averages(trainer, backend)


def _refuse_another_engines_averages(trainer: pl.Trainer, backend: Backend) -> None:
    """Only all the ranks of the earlier run could put them together, and this may be one alone."""
    for name, average in attached(trainer.lightning_module, Averages).updated().items():
        if average.backend.hides_weights and not isinstance(backend, type(average.backend)):
            raise ConfigError(
                f"The average {name!r} is split over the ranks of an earlier run, and cannot follow the "
                f"module to {type(trainer.strategy).__name__}. Load that run's checkpoint into a new module."
            )


def _set_up(trainer: pl.Trainer, original: Original) -> None:
    """The strategy moves, casts and materialises the module. It is the same module afterwards."""
    module = trainer.lightning_module
    request = request_of(trainer)
    base = attached(module, Base)
    save.drop_stale_averages(trainer)
    with ExitStack() as stack:
        stack.enter_context(attached(module, Averages).preserved())
        if trainer.precision in ("bf16-true", "16-true", "64-true"):
            stack.enter_context(base.preserved())
        original()
        if request.keeps_weights:  # Only now can it be seen how the module has wrapped its layers.
            refuse_unsupported(trainer, "lightning_kit")
    if request.frozen_filter:
        request.frozen_filter.check(module)
        base.record()
