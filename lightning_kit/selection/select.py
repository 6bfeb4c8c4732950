"""The call itself: its checks, what it leaves in the module, and its table."""

from collections.abc import Iterable
from typing import Any

import pytorch_lightning as pl

from lightning_kit.core.arguments import choice, invalid, whole_number
from lightning_kit.core.attached import attached, set_aside
from lightning_kit.core.messages import printable, warn
from lightning_kit.core.names import unwrap_model
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.io.outputs import check_file, check_writable
from lightning_kit.io.storage import PathLike
from lightning_kit.selection.files import Files
from lightning_kit.selection.loading import Loader
from lightning_kit.selection.result import check_save_hook, write_result
from lightning_kit.selection.scoring import Scorer
from lightning_kit.selection.search import Search, Trial
from lightning_kit.trainer.interrupts import uninterrupted


def select_weights(
    trainer: pl.Trainer,
    module: pl.LightningModule,
    folder: PathLike,
    *,
    monitor: str,
    mode: str | None = None,
    dataloaders: Any = None,
    datamodule: pl.LightningDataModule | None = None,
    batchnorm: Iterable[Any] | None = None,
    max_trials: int = 24,
    out: PathLike | None = None,
) -> list[Trial]:
    """Score the weights that a folder can give, print the table, and leave the best in the module.

    Args:
        trainer: Runs the validations, each with the same random numbers. Its loggers get nothing.
        module: Holds the winner afterwards, in place of its training weights and its averages. After an error
            it is as it was, except that a precision such as "bf16-true" has cast it, as in any `validate`.
        folder: A run's or a sweep's, searched at every depth. Nothing in it is changed. Files that are
            damaged or are of another model or base are passed over, with a warning. Earlier means are no
            candidates.
        monitor: A metric that a validation logs.
        mode: "min" or "max". By default the one that the checkpoints store for `monitor`, or else "min". One
            that contradicts them all is refused.
        dataloaders: As for `trainer.validate`.
        datamodule: As for `trainer.validate`.
        batchnorm: A loader of training data that `validation_step` can take. Each candidate's statistics are
            recomputed on it first, except in layers whose parameters are frozen.
        max_trials: The most candidates to score.
        out: Where to write the winner, as a weights-only checkpoint that says how it was made, with its base
            beside it. It has the hyperparameters of the winner's newest file, and replaces only an earlier
            export or mean.

    Returns:
        A row with a `name` and a `score` for each candidate, best first.

    The candidates come in this order, each kind until the given share of the trials is used:

    1. The last training weights, so the winner is never worse, and the sets of a module that was just fitted.
    2. Each checkpoint's evaluated weights, first by their stored scores (45%).
    3. Post-hoc averages of the best run with snapshots, for `sigma_rel` from 0.01 to 0.28 (70%).
    4. The means of the best 2, 3 and 5, and of as many last checkpoints of the best run (85%).
    5. A greedy soup (Wortsman et al., arXiv 2203.05482), and then every other set in every checkpoint.

    Every candidate is scored in `module`. A run with other hyperparameters takes part only if a module built
    with them gives the same score and layer outputs, which takes two more validations. If none can be built
    without running code from the file, its stored score must come out instead. A run whose hyperparameters do
    not show how its module was built is passed over if its stored score is missed by over 1% while another
    run's comes out. On other data or with `batchnorm` none does, so keep such models in separate folders.

    Memory holds about two copies of what trains, and a second module during such a comparison. The rest waits
    under `TMPDIR`. Under DDP, call it on every rank; `batchnorm` needs `strategy="ddp"`. After a sharded run,
    select in one process.
    """
    if not isinstance(monitor, str):
        raise invalid("monitor", monitor, "the name of a logged metric")
    if mode is not None:
        choice("mode", mode, ("min", "max"))
    max_trials = whole_number("max_trials", max_trials, 1)
    if out is not None:
        check_file(out, "lightning", overwrite=None)
        check_writable(out)
    model: Any = unwrap_model(module)
    scorer = Scorer(trainer, module, monitor, dataloaders, datamodule, batchnorm)
    averages = attached(model, Averages)
    averages.drop_stale()
    own_step = model.global_step  # by the Trainer that it was last with
    with averages.suspended():
        with set_aside(model, Averages), scorer.set_up(), Loader(model, averages, own_step) as loader:
            if out is not None:
                check_save_hook(model)
            files = Files(str(folder), loader, scorer, mode)
            search = Search(files, loader, scorer, max_trials)
            search.run()
            if files.passed_over:
                warn(f"select_weights passed over: {printable(files.report())}")
            if trainer.is_global_zero:
                _print_table(monitor, search.trials)
            search.load_winner()
            if out is not None:
                write_result(model, search, out)
        with uninterrupted():
            averages.clear()  # They are those of other weights.
            averages.default = TRAINING
            averages.is_default_chosen = False
    return search.trials


def _print_table(monitor: str, trials: list[Trial]) -> None:
    rows = [(monitor, "Weights"), *((f"{trial.score:.6g}", trial.name) for trial in trials)]
    width = max(len(score) for score, _ in rows)
    for score, name in rows:
        print(printable(f"{score:<{width}}  {name}"))
