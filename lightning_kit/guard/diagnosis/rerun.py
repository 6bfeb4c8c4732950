"""Where a bad step's first NaN or inf arose. The step is run again under hooks, and that run is undone.

Every rank runs the same calls to their end, since a `training_step` may hold collectives.
"""

import copy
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
from lightning_kit.guard.diagnosis.batches import Call, nonfinite_fields, nonfinite_kind, plain
from lightning_kit.guard.diagnosis.trace import Trace
from lightning_kit.io.archive import write_file
from lightning_kit.io.storage import folder_of, make_folder
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.changes import recording
from lightning_kit.trainer.ranks import from_each_rank
from lightning_kit.trainer.wrapping import Original, overridden, wrapping

# Attributes that change from within, where a recording does not look.
_LENT_AS_COPIES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random, deque)
_DIVERGED = 2  # A finding's precedence.


class Finding(NamedTuple):
    precedence: int  # Among ranks the lowest wins: a NaN in one's input reaches the others' layers.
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

    def explain(self, calls: list[Call], healthy: Call | None) -> str:
        """Name the cause, and save the batch. A mask is none: it is non-finite in a healthy step too."""
        usual = self._places(healthy) if healthy else {}
        # If any loss is bad, a batch with a finite one is not to blame, whatever it holds.
        is_bad = from_each_rank(self._trainer, [call.badness() == math.inf for call in calls])
        is_suspect = np.array(is_bad) | (not np.any(is_bad))
        for call, suspects in zip(calls, is_suspect.T, strict=True):
            if not suspects.any():
                continue
            finding = self._cause(call, healthy, usual)
            findings = from_each_rank(self._trainer, finding if suspects[self._trainer.global_rank] else None)
            if known := [(each, rank) for rank, each in enumerate(findings) if each]:
                (precedence, text), rank = min(known, key=lambda pair: pair[0].precedence)
                self.has_diverged = precedence == _DIVERGED
                return f"{self._on(rank)}{text}. {self.save(call, rank)}"
        why = f"failed with {self._failure!r}" if self._failure else "had no NaN or inf"
        return f"Its origin is unknown: a second run of the step {why}. {self.save_worst(calls)}"

    def save_worst(self, calls: list[Call]) -> str:
        """Save the batch with the highest loss."""
        call = max(calls, key=Call.badness)
        losses = from_each_rank(self._trainer, call.badness())
        return self.save(call, losses.index(max(losses)))

    def save(self, call: Call, rank: int) -> str:
        trainer, report = self._trainer, ""
        name = f"epoch={trainer.current_epoch}-batch={call.batch_idx}-rank={rank}.pt"
        path = os.path.join(trainer.log_dir or trainer.default_root_dir, "guard", name)
        if rank == trainer.global_rank:
            try:
                make_folder(folder_of(path))
                write_file({"batch": plain(call.arguments[0]), "batch_idx": call.batch_idx}, path)
                report = f"The batch is saved as {path}."
            except (CheckpointError, OSError, RuntimeError) as error:
                report = f"The batch could not be saved: {error}"
        return from_each_rank(trainer, report)[rank]

    def _on(self, rank: int) -> str:
        return f"Rank {rank}: " if self._trainer.world_size > 1 else ""

    def _cause(self, call: Call, healthy: Call | None, usual: dict[tuple[str, str], None]) -> Finding | None:
        places = self._places(call)
        fields = nonfinite_fields(plain(call.arguments[0]))
        masks = nonfinite_fields(plain(healthy.arguments[0])) if healthy else {}
        fields = {key: text for key, text in fields.items() if key not in masks}
        new, aside = [each for each in places if each not in usual], ""
        if not healthy and any(kind != "-inf" for _, kind in (*fields, *new)):  # No mask is known yet.
            earlier = [*fields.values(), *(f"-inf in {place}" for place, kind in new[:1] if kind == "-inf")]
            aside = f". Before that, and perhaps as a mask: {earlier[0]}" if earlier else ""
            fields = {key: text for key, text in fields.items() if key[1] != "-inf"}
            new = [each for each in new if each[1] != "-inf"]
        if fields:
            return Finding(0, f"The cause is in the input: {first_names(fields.values())}")
        if not places:
            return None
        parameters = named_parameters(self._module)
        if broken := [name for name, each in parameters if nonfinite_kind(self._backend.held(each)) == "NaN"]:
            return Finding(1, f"The weights already had NaN: {first_names(broken)}")
        if any(place == "the loss" for place, _ in usual):
            place, kind = next(iter(places))
            return Finding(
                _DIVERGED,
                f"The weights have diverged, as the last healthy batch now fails as well: {kind} in {place}",
            )
        for place, kind in new:
            return Finding(3 + place.startswith("the backward"), f"The first {kind} arose in {place}{aside}")
        return None

    def _places(self, call: Call) -> dict[tuple[str, str], None]:
        trainer, strategy = self._trainer, self._trainer.strategy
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
        return trace.found

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """The block leaves the module as it was, and no callback, logger or scheduler hears of it."""
        trainer, modules = self._trainer, all_modules(self._module)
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
                    own.update(
                        {k: copy.deepcopy(v) for k, v in own.items() if isinstance(v, _LENT_AS_COPIES)}
                    )
                yield
            changes.undo()


def _nothing(*_: Any, **__: Any) -> None:
    pass
