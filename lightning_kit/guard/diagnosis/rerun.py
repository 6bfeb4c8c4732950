"""Where a bad step's first NaN or inf arose. The step is run again under hooks, and that run is undone.

Every rank runs the same calls to their end, since a `training_step` may hold collectives.
"""

import copy
import enum
import inspect
import math
import os
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from lightning_kit.core.internals import all_modules, registries
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import named_parameters
from lightning_kit.core.rng import isolated_rng, set_rng_state
from lightning_kit.errors import CheckpointError
from lightning_kit.guard.diagnosis.batches import Call, KeptCalls, nonfinite_fields, nonfinite_kind, plain
from lightning_kit.guard.diagnosis.trace import LOSS, STATISTICS, Sighting, Trace
from lightning_kit.io.storage import folder_of, make_folder
from lightning_kit.io.torch_file import write_file
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.changes import recording
from lightning_kit.trainer.ranks import from_each_rank, over_ranks
from lightning_kit.trainer.wrapping import Original, overridden, wrapping

# Attributes that change from within, where a recording does not look.
_LENT_AS_COPIES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random, deque)


class _Cause(enum.IntEnum):
    """Among ranks the lowest wins: a NaN in one's input reaches the others' layers."""

    INPUT = enum.auto()
    BROKEN_WEIGHTS = enum.auto()
    DIVERGED_WEIGHTS = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()


class Finding(NamedTuple):
    cause: _Cause
    text: str


class Diagnosis:
    """`reset` puts back what a forward and a backward pass leave: buffers and gradients."""

    def __init__(self, trainer: pl.Trainer, backend: Backend, reset: Callable[[], None]) -> None:
        self._trainer = trainer
        self._backend = backend
        self._reset = reset
        self._module = trainer.lightning_module
        self._failure: Exception | None = None
        self.has_diverged = False

    def report(self, kept: KeptCalls, *, is_spike: bool) -> str:
        """Name the cause of a NaN or inf, and save the batch."""
        if "dataloader_iter" in inspect.signature(self._module.training_step).parameters:
            return "Its batches came from `dataloader_iter`, and cannot be examined."
        kept_by_all = over_ranks(self._trainer, len(kept.of_step), "min")
        calls = kept.of_step[-kept_by_all:]
        return self._save_worst(calls) if is_spike else self._explain(calls, kept.healthy)

    def _explain(self, calls: list[Call], healthy: Call | None) -> str:
        usual = self._run_again(healthy) if healthy else []  # A mask is non-finite in a healthy step too.
        # If any loss is bad, a batch with a finite one is not to blame, whatever it holds.
        is_bad = from_each_rank(self._trainer, [call.badness() == math.inf for call in calls])
        is_suspect = np.array(is_bad) | (not np.any(is_bad))
        for call, suspects in zip(calls, is_suspect.T, strict=True):
            if not suspects.any():
                continue
            finding = self._cause(call, healthy, usual)
            findings = from_each_rank(self._trainer, finding if suspects[self._trainer.global_rank] else None)
            if known := [(each, rank) for rank, each in enumerate(findings) if each]:
                first, rank = min(known, key=lambda pair: pair[0].cause)
                self.has_diverged = first.cause is _Cause.DIVERGED_WEIGHTS
                prefix = f"Rank {rank}: " if self._trainer.world_size > 1 else ""
                return f"{prefix}{first.text}. {self._save(call, rank)}"
        why = f"failed with {self._failure!r}" if self._failure else "had no NaN or inf"
        return f"Its origin is unknown: a second run of the step {why}. {self._save_worst(calls)}"

    def _save_worst(self, calls: list[Call]) -> str:
        """Save the batch with the highest loss."""
        call = max(calls, key=Call.badness)
        losses = from_each_rank(self._trainer, call.badness())
        return self._save(call, losses.index(max(losses)))

    def _save(self, call: Call, rank: int) -> str:
        trainer = self._trainer
        name = f"epoch={trainer.current_epoch}-batch={call.batch_idx}-rank={rank}.pt"
        path = os.path.join(trainer.log_dir or trainer.default_root_dir, "guard", name)
        report = ""
        if rank == trainer.global_rank:
            try:
                make_folder(folder_of(path))
                write_file({"batch": plain(call.arguments[0]), "batch_idx": call.batch_idx}, path)
                report = f"The batch is saved as {path}."
            except (CheckpointError, OSError, RuntimeError) as error:
                report = f"The batch could not be saved: {error}"
        return from_each_rank(trainer, report)[rank]

    def _cause(self, call: Call, healthy: Call | None, usual: list[Sighting]) -> Finding | None:
        seen = self._run_again(call)
        new = [each for each in seen if each not in usual]
        masks = nonfinite_fields(plain(healthy.arguments[0])) if healthy else {}
        fields = nonfinite_fields(plain(call.arguments[0]))
        fields = {key: text for key, text in fields.items() if key not in masks}
        aside = ""
        # Before any healthy step no mask is known. So -inf is blamed only if there is nothing worse.
        if not healthy and any(kind != "-inf" for _, kind in (*fields, *new)):
            aside = _possible_mask(list(fields.values()), new)
            fields = {(name, kind): text for (name, kind), text in fields.items() if kind != "-inf"}
            new = [each for each in new if each.kind != "-inf"]

        if fields:
            return Finding(_Cause.INPUT, f"The cause is in the input: {first_names(fields.values())}")
        if not seen:
            return None
        parameters = named_parameters(self._module)
        if broken := [name for name, each in parameters if nonfinite_kind(self._backend.held(each)) == "NaN"]:
            return Finding(_Cause.BROKEN_WEIGHTS, f"The weights already had NaN: {first_names(broken)}")
        if any(each.where == LOSS for each in usual):
            where, kind = seen[0]
            return Finding(
                _Cause.DIVERGED_WEIGHTS,
                f"The weights have diverged, as the last healthy batch now fails as well: {kind} in {where}",
            )
        # A normalisation layer keeps the loss finite, however large the weights before it are.
        if overflowed := [each.where for each in seen if each in usual and each.where.startswith(STATISTICS)]:
            return Finding(
                _Cause.DIVERGED_WEIGHTS,
                "The weights have diverged, as the last healthy batch now fails as well: the activations "
                f"overflow {overflowed[0]}",
            )
        if not new:
            return None
        where, kind = new[0]
        cause = _Cause.BACKWARD if where.startswith("the backward") else _Cause.FORWARD
        return Finding(cause, f"The first {kind} arose in {where}{aside}")

    def _run_again(self, call: Call) -> list[Sighting]:
        trainer = self._trainer
        strategy = trainer.strategy
        with self._undone(), Trace(self._module, self._backend.local) as trace:

            def backward(original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
                trace.note_loss(loss)
                return original(loss, *args, **kwargs)

            set_rng_state(call.rng, strategy.root_device)
            try:
                with wrapping([strategy], "backward", backward), torch.enable_grad():
                    output = strategy.training_step(*call.fresh_arguments())
                    if self._module.automatic_optimization and output is not None:
                        loss = output if isinstance(output, Tensor) else output["loss"]
                        strategy.backward(loss / trainer.accumulate_grad_batches, trainer.optimizers[0])
            except Exception as error:  # The run is safe, and must not end for want of an explanation.
                self._failure = error
                self._backend.reshard(self._module)  # Only now can it be told that a forward pass has ended.
            self._backend.reshard(self._module)
        return list(trace.found)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """The block leaves the module as it was, and no callback, logger or scheduler hears of it."""
        trainer = self._trainer
        modules = all_modules(self._module)
        attributes = list(map(vars, modules))
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        tensors = [*attributes, *groups, *(each for module in modules for each in registries(module)[1:])]
        schedulers = {config.scheduler for config in trainer.lr_scheduler_configs}
        schedulers |= {each for own in attributes for each in own.values() if isinstance(each, LRScheduler)}
        with ExitStack() as stack:
            stack.callback(self._reset)
            stack.callback(self._backend.drop_gradients, ends_step=False)
            stack.enter_context(isolated_rng(trainer.strategy.root_device))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(overridden(trainer, callbacks=[], should_stop=trainer.should_stop))
            stack.enter_context(overridden(self._module, log=_nothing))
            for logger in trainer.loggers:
                stack.enter_context(overridden(logger, log_metrics=_nothing))
            for scheduler in schedulers:
                stack.enter_context(overridden(scheduler, step=_nothing))
            with recording([*attributes, *groups], tensors, self._backend.held) as changes:
                for own in attributes:
                    for name, value in own.items():
                        if isinstance(value, _LENT_AS_COPIES):
                            own[name] = copy.deepcopy(value)
                yield
            changes.undo()


def _possible_mask(fields: list[str], new: list[Sighting]) -> str:
    earlier = fields + [f"-inf in {where}" for where, kind in new[:1] if kind == "-inf"]
    return f". Before that, and perhaps as a mask: {earlier[0]}" if earlier else ""


def _nothing(*_: Any, **__: Any) -> None:
    pass
