"""Running each validation once more, on another set of weights.

The second pass comes after the module's `on_validation_epoch_end`, and before the metrics are logged and
monitored. It has a loop of its own, finds the module as the first pass did, and leaves no trace in it.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_kit.core.attached import attached
from lightning_kit.core.content import checksums_by_name, is_dense
from lightning_kit.core.internals import count_of_writes
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.metric_names import with_suffix
from lightning_kit.core.names import named_tensors
from lightning_kit.core.nested import leaves
from lightning_kit.core.rng import isolated_rng
from lightning_kit.ema.averages import Averages
from lightning_kit.ema.evaluation.other_totals import OtherTotals
from lightning_kit.ema.evaluation.weight_writes import ForwardWrites
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends import backend_of
from lightning_kit.trainer.lightning import METRICS, has_own_hook, private
from lightning_kit.trainer.module_state import ModuleState
from lightning_kit.trainer.quiet_logger import AXES, QuietLogger, do_nothing
from lightning_kit.trainer.replay import HOOKS, OTHER_BATCHES, Replay
from lightning_kit.trainer.wrapping import Original, Wrapper, around, innermost, overridden, wrapping

if TYPE_CHECKING:
    import pytorch_lightning as pl

# The first pass has done these, or will do them for both.
_DONE_ONCE = ("setup_data", "_on_evaluation_model_eval", "_on_evaluation_end", "_on_evaluation_model_train")
_REFUSAL = f"compare=True validates twice, and the loader {OTHER_BATCHES}, or leave compare out."


class Comparison:
    """Gives the validations of one run a second pass on `weights`, until `close`."""

    def __init__(self, trainer: "pl.Trainer", callback: "pl.Callback", weights: str) -> None:
        self.trainer = trainer
        self.weights = weights
        self._callback = callback
        self._has_agreed = False
        is_fit = trainer.state.fn == "fit"
        self.place = (trainer.fit_loop.epoch_loop, "val_loop") if is_fit else (trainer, "validate_loop")
        self.loop = private(*self.place)
        for name in (*_DONE_ONCE, "_on_evaluation_epoch_end", "_seen_batches_per_dataloader"):
            private(self.loop, name)
        self._wrapper = Wrapper(*innermost(self.loop, "run"), around(self._validate))

    def close(self) -> None:
        self._wrapper.remove()

    def refuse_iterators(self) -> None:
        """Those that are known to be spent after one pass. Any other shows it in the first validation."""
        for _, loader in leaves(self.trainer.val_dataloaders):
            package = type(loader).__module__.partition(".")[0]
            if isinstance(loader, Iterator) and package in ("builtins", "itertools", "torch"):
                raise ConfigError(
                    f"compare=True validates twice, and a {type(loader).__name__} can be read only once. "
                    "Pass the DataLoader or the list itself, or leave compare out."
                )

    def check_batches(self, replay: Replay) -> None:
        if replay.saw_the_same_batches():
            self._has_agreed = True
        elif self._has_agreed:  # One hitch in a stream must not end a long run.
            warn(f"The validation at step {self.trainer.global_step} gave the two passes other batches.")
        else:
            raise ConfigError(_REFUSAL)

    def _validate(self, original: Original) -> Any:
        callbacks = private(self.trainer, "callbacks")
        if self._callback not in callbacks:  # The Tuner sets them aside.
            return original()
        with ExitStack() as stack:
            passes = _TwoPasses(self, stack)
            stack.enter_context(passes.replay.following(self.loop))
            for (owner, name), function in (
                (innermost(self.loop, "reset"), passes.open_loaders),
                ((callbacks[-1], "on_validation_start"), passes.note_start),
                ((self.loop, "_on_evaluation_epoch_end"), passes.end_first),
            ):
                stack.enter_context(wrapping([owner], name, around(function)))
            return original()


class _TwoPasses:
    """One validation."""

    def __init__(self, comparison: Comparison, until_end: ExitStack) -> None:
        self._comparison = comparison
        self._until_end = until_end
        self._trainer = comparison.trainer
        self._module = comparison.trainer.lightning_module
        self._weights = comparison.weights
        self.replay = Replay(comparison.trainer)
        # The second may undo what the first has set up, so the passes must not lie within each other.
        hooks = ("on_validation_start", "on_validation_end")
        self._ends_each_pass = all(has_own_hook(self._module, name) for name in hooks)

    def open_loaders(self, original: Original) -> None:
        self._comparison.refuse_iterators()
        self._loop = _second_loop(self._comparison.loop)
        # ExactResume has its views in place only now.
        self._loaders = [_as_opened_now(each) for each in self._loop._combined_loader.flattened]
        original()

    def note_start(self, original: Original) -> None:
        original()
        self._at_start = self._state()
        self._signs = self._read_signs()
        self._syncs_buffers = getattr(self._trainer.strategy.model, "require_forward_param_sync", None)

    def end_first(self, original: Original) -> None:
        original()
        if self._ends_each_pass:
            self._module.on_validation_end()
        first = private(self._trainer, "_logger_connector")
        second = type(first)(self._trainer)
        for name in METRICS:  # A hook may read training's metrics.
            setattr(second, name, dict(private(first, name)))
        second.log_eval_end_metrics = do_nothing  # Both passes share one row.
        with self._on_other_weights(), self._unseen(second), self.replay.following(self._loop):
            outputs = self._run_second()
        if self._ends_each_pass:
            self._until_end.enter_context(wrapping([self._module], "on_validation_end", do_nothing))
        self._add_metrics(outputs, first, second)

    def _add_metrics(self, outputs: list[dict[str, Any]], first: Any, second: Any) -> None:
        for usual, other in zip(private(self._comparison.loop, "_logged_outputs"), outputs, strict=False):
            other = self._named(other)
            if taken := sorted(usual.keys() & other.keys()):
                raise ConfigError(
                    f"compare=True would log {first_names(taken)}, as the module does. Rename the module's."
                )
            usual.update(other)
        for name in METRICS:
            usual = private(first, name)
            present = getattr(second, name)
            logged = {key: value for key, value in present.items() if value is not usual.get(key)}
            usual.update(self._named(logged))

    def _named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {with_suffix(name, self._weights): metrics[name] for name in metrics if name not in AXES}

    def _run_second(self) -> Any:
        loop = self._loop

        def open_loaders(original: Original) -> None:
            with overridden(loop._combined_loader, _flattened=self._loaders):
                original()

        def end_epoch(original: Original) -> None:
            self._comparison.check_batches(self.replay)  # The module's hook may fail on no batches at all.
            original()

        with (
            wrapping([loop], "reset", around(open_loaders)),
            wrapping([loop], "_on_evaluation_epoch_end", around(end_epoch)),
        ):
            outputs = loop.run()
        if self._ends_each_pass:
            self._module.on_validation_end()
        loop._results.reset()
        return outputs

    @contextmanager
    def _on_other_weights(self) -> Iterator[None]:
        """In the block the module is as at the validation's start, but for its weights and their totals."""
        averages = attached(self._module, Averages)
        totals = attached(self._module, OtherTotals)
        usual = totals.digests()
        written = self._written()
        with ExitStack() as stack:
            stack.enter_context(isolated_rng(self._trainer.strategy.root_device))
            stack.enter_context(overridden(averages, is_comparing=True))
            stack.callback(self._state().restore)
            self._at_start.restore()
            stack.enter_context(averages.using(self._weights))
            stack.callback(self._state(*written).restore)
            totals.put_in(self._weights)
            yield
            totals.keep(self._weights, usual)

    @contextmanager
    def _unseen(self, connector: Any) -> Iterator[None]:
        """No callback or logger sees the block, and the module's hooks neither save nor stop the run."""
        trainer = self._trainer
        holder, name = self._comparison.place
        with ExitStack() as stack:
            for callback in private(trainer, "callbacks"):
                stack.enter_context(overridden(callback, **dict.fromkeys(HOOKS, do_nothing)))
            stack.enter_context(overridden(holder, **{name: self._loop}))
            stack.enter_context(
                overridden(
                    trainer,
                    _logger_connector=connector,
                    _loggers=[QuietLogger(each, self._weights) for each in trainer.loggers],
                    save_checkpoint=do_nothing,
                    should_stop=trainer.should_stop,
                )
            )
            model = trainer.strategy.model
            if isinstance(model, DistributedDataParallel):  # Each pass gets rank zero's buffers.
                stack.enter_context(overridden(model, require_forward_param_sync=self._syncs_buffers))
            yield

    def _state(self, *tensors: Tensor) -> ModuleState:
        """With what the module's hooks may also change: a rate that they schedule, or a curriculum."""
        trainer = self._trainer
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        owners = [private(trainer, "datamodule"), *(each.scheduler for each in trainer.lr_scheduler_configs)]
        return ModuleState(self._module, [*groups, *(vars(each) for each in owners if each)], tensors)

    def _tensors(self) -> dict[str, Tensor]:
        if not backend_of(self._module).holds_whole_tensors:  # A forward pass writes to a gathered copy.
            return {}
        return {name: tensor for name, tensor in named_tensors(self._module).items() if is_dense(tensor)}

    def _read_signs(self) -> dict[str, Any]:
        tensors = self._tensors()
        sums = checksums_by_name(tensors)  # A write through `.data` is not counted.
        return {name: (count_of_writes(each), sums[name]) for name, each in tensors.items()}

    def _written(self) -> list[Tensor]:
        """The tensors that the first pass wrote, as the second will. No other weight needs a copy."""
        names = {name for name, sign in self._read_signs().items() if sign != self._signs.get(name, sign)}
        names.update(attached(self._module, ForwardWrites).names or ())
        return [tensor for name, tensor in self._tensors().items() if name in names]


def _second_loop(loop: Any) -> Any:
    """A loop that stands where this one does, with results of its own, and that nobody has wrapped."""
    second = copy.copy(loop)
    own = vars(second)
    for name in [name for name, value in own.items() if isinstance(value, Wrapper)]:
        del own[name]
    own.update(dict.fromkeys(_DONE_ONCE, do_nothing))
    second.verbose = False
    second.batch_progress = copy.deepcopy(loop.batch_progress)
    second._seen_batches_per_dataloader = copy.copy(loop._seen_batches_per_dataloader)
    second._results = type(loop._results)(training=False)
    return second


def _as_opened_now(loader: Any) -> Any:
    if hasattr(type(loader), "for_a_second_pass"):
        return loader.for_a_second_pass()
    is_torchs = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
    starts_workers = is_torchs and loader.persistent_workers and private(loader, "_iterator") is None
    return _WithWorkersSeed(loader) if starts_workers else loader


class _WithWorkersSeed:
    """Only a loader's first pass draws a seed for its persistent workers, and that shifts its shuffle."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
        return iter(self._loader)
