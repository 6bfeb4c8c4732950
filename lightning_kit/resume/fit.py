"""Lightning's fit loop, made to enter a run at any position and to draw what that position decides.

Methods of one Trainer's loops are wrapped for one fit. Lightning's own restart logic is switched off: the
counters are set as if the run had never stopped, and whatever the saved step still owed is done first.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import pytorch_lightning as pl

from lightning_kit.core.nested import copy_tensors
from lightning_kit.resume import epoch_metrics
from lightning_kit.resume.data.loaders import FitData
from lightning_kit.resume.first_seeding import FirstSeeding
from lightning_kit.resume.flags import Flags
from lightning_kit.resume.position import Next, Position
from lightning_kit.resume.seeding import Seeding
from lightning_kit.resume.signals import StopRequest, save_last
from lightning_kit.trainer.backends import Backend, trainer_backend
from lightning_kit.trainer.lightning import among, has_own_hook, private
from lightning_kit.trainer.log import KitLogger
from lightning_kit.trainer.ranks import over_ranks
from lightning_kit.trainer.steps import StepCounter
from lightning_kit.trainer.wrapping import Original, Wrapper, around, wrapping

log = KitLogger(__name__)

_EPOCH = "fit_loop.epoch_loop"
_VALIDATION = "fit_loop.epoch_loop.val_loop"
# Used without being wrapped. They are looked up ahead, so that their loss does not show first at a resume.
NEEDED = (
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    "_signal_connector.received_sigterm",
    "fit_loop._combined_loader",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._load_combined_loader_states",
    "fit_loop._restart_stage",
    "fit_loop.is_resuming",
    "fit_loop.on_iteration_done",
    "fit_loop.restarted_mid_epoch",
    f"{_EPOCH}._num_ready_batches_reached",
    f"{_EPOCH}._on_before_fetch",
    f"{_EPOCH}._results",
    f"{_EPOCH}._should_accumulate",
    f"{_EPOCH}._skip_next_val",
    f"{_EPOCH}.update_lr_schedulers",
    f"{_VALIDATION}._combined_loader",
    f"{_VALIDATION}._data_fetcher",
    f"{_VALIDATION}._results",
)
# What these set up as an epoch starts is in no checkpoint, and they can do it twice.
_STARTED_AGAIN = ("GradientAccumulationScheduler", "ProgressBar", "StochasticWeightAveraging")
_THREADS: WeakKeyDictionary["ResumableFit", threading.Thread] = WeakKeyDictionary()  # of the running fits
_THREADS_LOCK = threading.Lock()


class ResumableFit:
    """Wraps the loops until `close`."""

    def __init__(self, trainer: pl.Trainer, seed: int) -> None:
        self.trainer = trainer
        self.fit_loop: Any = trainer.fit_loop
        self.epoch_loop: Any = trainer.fit_loop.epoch_loop
        self.data = FitData(trainer, Seeding(trainer, seed))
        self.stop = StopRequest(trainer)
        self.counter = StepCounter()
        self.flags = Flags(trainer.lightning_module)
        self.position = Position.guess(trainer)
        self.accumulating = False
        self._resumed: dict[str, Any] | None = None  # This rank's saved state, until the epoch takes it up.
        self._check: Callable[[], object] = tuple
        # The metrics from before a validation or an epoch's end hooks, which a resume runs from their start.
        self._metrics_before: dict[str, Any] | None = None
        self._shared_validation_batches = 0
        self._is_training = False  # From the first epoch's start to the hooks that end the run.
        self._has_shared_generators = False

        wrappers: dict[str, Callable[[Any], Any]] = {
            "_signal_connector._sigterm_notifier_fn": self._hold_signal,
            "_signal_connector._slurm_sigusr_handler_fn": self._hold_signal,
            "fit_loop.run": self._run,
            "fit_loop.setup_data": self.data.build_training_loaders,
            "fit_loop.on_run_start": self._start_run,
            "fit_loop.on_advance_start": self._start_epoch,
            "fit_loop.on_advance_end": self._end_epoch,
            "fit_loop.on_run_end": self._end_run,
            f"{_EPOCH}.reset": self._reset_counters,
            f"{_EPOCH}.on_run_start": self._open_epoch,
            f"{_EPOCH}._on_after_fetch": self._after_fetch,
            f"{_EPOCH}.advance": self._train_batch,
            f"{_EPOCH}.on_advance_end": self._end_batch,
            f"{_VALIDATION}.run": self._validate,
            f"{_VALIDATION}.setup_data": self.data.build_validation_loaders,
            f"{_VALIDATION}.reset": self._open_validation,
            f"{_VALIDATION}._on_after_fetch": self._after_fetch,
            f"{_VALIDATION}._evaluation_step": self._validate_batch,
            f"{_VALIDATION}._on_evaluation_end": self._end_validation,
        }
        for path in (*wrappers, *NEEDED):
            private(trainer, path)  # Refuses before anything is wrapped.
        self._undo = ExitStack()
        for path, wrapper in wrappers.items():
            owner, _, name = path.rpartition(".")
            self._undo.callback(Wrapper(private(trainer, owner), name, around(wrapper)).remove)

    @property
    def seeding(self) -> Seeding:
        return self.data.seeding

    def close(self) -> None:
        self._undo.close()
        self.counter.close()

    def resume_from(
        self, position: Position, seeding: Seeding, rank_state: dict[str, Any], check: Callable[[], object]
    ) -> None:
        """`check` is called once the resumed epoch is open."""
        self.position = position
        self._resumed = rank_state
        self._check = check
        self.data.seeding = seeding

    def current_position(self) -> Position:
        """The position now. Hooks that follow a batch's training run before `position` can be moved on."""
        if self.position.next == "batch" and self._batches.processed > self.position.batch:
            return self._after_batch("validation")
        return self.position

    def rank_state(self) -> dict[str, Any]:
        """What differs between ranks."""
        if self._resumed is not None:
            return self._resumed
        self._note_flags()
        has_batches_left = self.position.within_epoch and not self.current_position().is_last_batch
        return {
            **(self._metrics_before or epoch_metrics.capture_metrics(self.trainer, self.position)),
            "callback_metrics": copy_tensors(self._callback_metrics, "cpu"),
            **self.data.states(has_batches_left),
            "generators": self.data.generator_states(),
            "seeds": self.seeding.state(),
            "flags": self.flags.changes(),
        }

    def why_inexact(self) -> str | None:
        """Why a file that is saved now cannot be resumed exactly."""
        if self._has_shared_generators:
            return "a fit in another thread drew from the same random generators"
        if self._is_in_step():
            return "it was saved in the middle of a training step"
        in_batch_end = self.current_position() != self.position
        is_accumulating = self._is_accumulating() if in_batch_end else self.accumulating
        if is_accumulating:
            return "it was saved in the middle of gradient accumulation, and the gradients so far are lost"
        if in_batch_end and has_own_hook(self.trainer.lightning_module, "on_train_batch_end"):
            return "it was saved before the module's on_train_batch_end had finished"
        return None

    @cached_property
    def _backend(self) -> Backend:
        return trainer_backend(self.trainer)  # Not before the strategy has wrapped the module.

    @property
    def _batches(self) -> Any:
        return self.epoch_loop.batch_progress.current

    @property
    def _callback_metrics(self) -> Any:
        # The public property computes pending metrics, which can be a collective.
        return private(self.trainer, "_logger_connector._callback_metrics")

    def _after_batch(self, next_: Next) -> Position:
        is_last = bool(self.epoch_loop._num_ready_batches_reached())
        return Position(self.position.epoch, self._batches.processed, next_, is_last)

    def _is_in_step(self) -> bool:
        return self.position.next == "batch" and bool(self._batches.started > self._batches.processed)

    def _note_flags(self) -> None:
        """Not those of a moment: a step may toggle optimizers, and a hook may put the model in eval mode."""
        if not self._is_training or self._is_in_step():
            return
        if self.trainer.validating:
            self.flags.note(with_modes=False)
        elif self.trainer.lightning_module.training:
            self.flags.note()

    def _is_accumulating(self) -> bool:
        module = self.trainer.lightning_module
        pending = self._backend.pending_batches()
        if module.automatic_optimization:
            return bool(self.epoch_loop._should_accumulate() if pending is None else pending)
        # Real or not, a step was made of the gradients.
        if self.counter.overflowed(self.trainer) is not None or self.counter.stepped(self.trainer):
            return False
        # An engine that counts the batches also keeps their gradients to itself.
        has_gradients = pending is not None or any(p.grad is not None for p in module.parameters())
        return self._backend.on_any_rank(has_gradients)

    def _reseed(self, occasion: str) -> None:
        self.seeding.reseed_group(self.position.epoch, self.position.batch, occasion)

    def _reseed_step(self, *occasion: int | str) -> None:
        self.seeding.reseed_rank(self.position.epoch, self.position.batch, *occasion)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with _THREADS_LOCK:
            _THREADS[self] = threading.current_thread()
            if len(set(_THREADS.values())) > 1:
                for fit in _THREADS:
                    fit._has_shared_generators = True
        try:
            yield
        finally:
            self._note_flags()  # For a save on an exception, or after it.
            self._is_training = False
            with _THREADS_LOCK:
                _THREADS.pop(self, None)

    def _hold_signal(self, replaced: "partial[None]") -> None:
        self.stop.record(*replaced.args)

    def _run(self, original: Original) -> None:
        fit_loop = self.fit_loop
        with self.stop.catching_ctrl_c(), self._running(), self.seeding.whole_run():
            self._take_position()
            is_step_unfinished = self.position.next in ("validation", "after_validation")
            if is_step_unfinished and self.epoch_loop.done and fit_loop.done:
                # The run's final step: Lightning would return at once, and leave out what follows the step.
                fit_loop.setup_data()
                fit_loop.on_run_start()
                fit_loop.on_advance_start()
                fit_loop.advance()
                fit_loop.on_advance_end()
                fit_loop.on_iteration_done()
                fit_loop.on_run_end()
            else:
                original()
            self.stop.stop_if_requested()

    def _take_position(self) -> None:
        trainer = self.trainer
        if self._resumed is None:
            self.position = Position.guess(trainer)
        else:
            metrics = copy_tensors(self._resumed["callback_metrics"], trainer.strategy.root_device)
            self._callback_metrics.update(metrics)
            if any(each.stopping_reason.name != "NOT_STOPPED" for each in trainer.early_stopping_callbacks):
                log.info("EarlyStopping has ended this run. Remove that callback to train on.")
                trainer.should_stop = True
        self.position.set_progress(trainer)
        if self.position.next == "after_epoch":
            if self.position.is_last_batch:  # Not so if a stream ended before its stated length.
                self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self.position = Position(self.position.epoch + 1)
            self.position.set_progress(trainer)

    def _start_run(self, original: Original) -> None:
        with wrapping(private(self.trainer, "callbacks"), "on_train_start", around(self._start_callback)):
            original()
        self.seeding.note_start_of_training()
        self.flags.start()

    def _start_callback(self, original: Original) -> None:
        with self.seeding.starting_callback():
            original()

    def _start_epoch(self, original: Original) -> None:
        self._metrics_before = None
        self._is_training = True
        if self._resumed is not None:
            self.flags.restore(self._resumed.get("flags", {}))
            epoch_metrics.restore_torchmetrics(self.trainer, self._resumed)
            self.data.load_states(self._resumed)  # Before the start hooks, which may set a stream's epoch.
        if self.position.within_epoch and self.position.epoch == self.trainer.current_epoch:
            self.fit_loop._restart_stage = "restarted_mid_epoch"  # Leaves out the epoch's start hooks.
            original()
            for callback in among(private(self.trainer, "callbacks"), *_STARTED_AGAIN):
                callback.on_train_epoch_start(self.trainer, self.trainer.lightning_module)
        else:
            self.position = Position(self.trainer.current_epoch)
            self.data.prepare_new_epoch()
            self._reseed("epoch start")
            original()

    def _reset_counters(self, original: Original) -> None:
        if self.position.batch == 0:
            original()

    def _open_epoch(self, replaced: "partial[None]") -> None:
        fetcher = replaced.args[0]
        is_new = self.position.next == "epoch_start"
        if is_new:
            self.position.next = "batch"
            self.seeding.note_start_of_epoch()
        self.flags.note()
        resumed = self._resumed
        self._resumed = None
        if not self.position.is_last_batch:
            self.data.open_epoch(
                fetcher, ("training", self.position.epoch), self.position.batch, is_new=is_new
            )
        fetcher._start_profiler = self.epoch_loop._on_before_fetch
        fetcher._stop_profiler = self.epoch_loop._on_after_fetch
        if resumed is not None:
            self._check()
            if self.position.batch:
                epoch_metrics.restore_epoch_metrics(self.trainer, resumed["epoch_metrics"])
        if self.position.next != "batch":
            self.epoch_loop._skip_next_val = self.position.next == "after_validation"
            self.epoch_loop.on_advance_end(fetcher)

    def _after_fetch(self, original: Original) -> None:
        original()
        if not self.trainer.evaluating:
            self._reseed_step("step", -1)
        elif isinstance(self.seeding, FirstSeeding):
            self._reseed_step("step", self.epoch_loop.val_loop.batch_progress.current.ready)

    def _train_batch(self, original: Original) -> None:
        # Checkpoint callbacks wait until the module's own hook has run and the step is logged. They also
        # sit out accumulation, where a timed save would replace an exact file with one that is not.
        saves: list[Original] = []
        if not self.trainer.lightning_module.automatic_optimization:
            self.counter.start_batch(self.trainer)
        with wrapping(self.trainer.checkpoint_callbacks, "on_train_batch_end", around(saves.append)):
            original()
        self.position = self.current_position()
        self.accumulating = self._is_accumulating()
        if not self.accumulating:
            for save in saves:
                save()
            self.stop.stop_if_requested()

    def _end_batch(self, original: Original) -> None:
        self._reseed_step("after step")
        original()
        self.position.next = "batch"

    def _validate(self, original: Original) -> Any:
        # Lightning leaves the sanity check out of most resumes, but not of those from an epoch's end.
        return [] if self.trainer.sanity_checking and self._resumed is not None else original()

    def _open_validation(self, original: Original) -> None:
        self._metrics_before = epoch_metrics.capture_metrics(self.trainer, self.position)
        self.flags.note()
        self._reseed("validation")
        self.data.open_validation(original, ("validation", self.position.epoch, self.position.batch))
        if isinstance(self.seeding, FirstSeeding):  # Its loaders have reseeded the generators.
            self._reseed("validation")
        # Ranks can agree to stop only in the batches that all of them are known to have.
        known = sys.maxsize if self.trainer.world_size == 1 else self.data.certain_validation_batches()
        self._shared_validation_batches = over_ranks(self.trainer, known, "min")

    def _validate_batch(self, original: Original) -> None:
        """A signal is served after all of a batch's hooks: the last may give the module its weights back."""
        original()
        self._shared_validation_batches -= 1
        can_save = self.position.next == "validation" and not self.accumulating
        if can_save and self._shared_validation_batches >= 0:
            self.stop.stop_if_requested()

    def _end_validation(self, original: Original) -> None:
        self._metrics_before = None
        self.data.close_validation()
        if self.position.next == "validation":
            self.position.next = "after_validation"
        original()

    def _end_epoch(self, original: Original) -> None:
        self.position = self._after_batch("batch")
        self._metrics_before = epoch_metrics.capture_metrics(self.trainer, self.position)
        self.data.note_workers()
        self._reseed("epoch end")
        # Lightning also ends an epoch that `max_steps` or `should_stop` cuts short. A resume goes on with it.
        cut_short = self.epoch_loop.done and not self.position.is_last_batch
        savers = [] if cut_short else self.trainer.checkpoint_callbacks
        with wrapping(savers, "on_train_epoch_end", around(self._save_after_epoch)):
            original()
        if not cut_short:
            self.position = Position(self.position.epoch + 1)
            self._metrics_before = None
        epoch_metrics.drop_restored_metrics(self.trainer)

    def _save_after_epoch(self, original: Original) -> None:
        # Checkpoint callbacks come last, after the module's hook.
        self.position.next = "after_epoch"
        self._metrics_before = None
        original()

    def _end_run(self, original: Original) -> None:
        # So that running a finished job again trains nothing. By an engine's count it may end within a step.
        if not self.accumulating or self._backend.pending_batches():
            save_last(self.trainer, monitored_too=False)
        self._note_flags()
        self._is_training = False
        self._reseed("end")
        # Lightning writes `last.ckpt` here even in a `fast_dev_run`, and the real run would continue that.
        savers = self.trainer.checkpoint_callbacks if private(self.trainer, "fast_dev_run") else []
        with wrapping(savers, "on_train_end", around(lambda _: None)):
            original()
