"""A copy on the host of all that training changes. Each rank copies its own parts."""

import copy
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kit.core.attached import attached
from lightning_kit.core.content import checksums_by_name, is_dense
from lightning_kit.core.internals import all_modules
from lightning_kit.core.names import named_tensors
from lightning_kit.core.nested import copy_tensors, map_leaves
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.averages import Averages
from lightning_kit.ema.standalone import EMA
from lightning_kit.guard.buffers import SMALL_BYTES, buffer_slots, put_back, write_back
from lightning_kit.guard.divergence.optimizer_copy import OptimizerCopy
from lightning_kit.pipeline.run import request_of
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.interrupts import uninterrupted
from lightning_kit.trainer.lightning import logger_step, private


class Generation:
    """What trains and small buffers are copied. Any other tensor may be part of a frozen base.

    So it gets a checksum, and a copy only once an earlier generation has seen it change, as a teacher does.
    """

    def __init__(self, trainer: pl.Trainer, backend: Backend) -> None:
        self._trainer = trainer
        self._backend = backend
        self._memory: dict[Any, Tensor] = {}
        self._checksums: dict[str, int] = {}
        self.copied: set[str] = set()  # the names of the module's tensors

    @torch.no_grad()
    def take(self, previous: "Generation | None") -> None:
        """Copy the present state over the one that it has. Fresh memory would take several times as long."""
        trainer = self._trainer
        module = trainer.lightning_module
        (optimizer,) = trainer.optimizers
        self._backend.reshard(module)
        self.step = logger_step(trainer)
        self.global_step = trainer.global_step
        self.losses: list[float] = []  # those of the first steps that follow
        self._spare = self._memory
        self._memory = {}

        tensors = self._dense_tensors()
        self.copied = self._names_to_copy(tensors)
        if previous:
            self.copied |= previous.copied & tensors.keys()
        self._checksums = self._checksums_of({n: t for n, t in tensors.items() if n not in self.copied})
        if previous:
            self.copied.update(previous._changed(self._checksums))
        wanted = {id(tensors[name]): tensors[name] for name in self.copied}

        self._parameters: dict[int, tuple[Tensor, Tensor]] = {}
        self.add_parameters([each for each in wanted.values() if isinstance(each, nn.Parameter)])
        self.add_parameters(trained_parameters(optimizer, self._backend))
        self._buffers = [
            (slot, slot.get(), self._on_host((id(slot.registry), slot.name), self._backend.local(slot.get())))
            for slot in buffer_slots(all_modules(module))
            if id(slot.get()) in wanted
        ]
        self._optimizer = OptimizerCopy(optimizer, self._on_host)
        self._scaler = copy.deepcopy(trainer.precision_plugin.state_dict())
        self._averages = []
        for average in _averages_of(trainer):
            average.prepare()  # It lets go of the statistics that a validation has recomputed.
            shadow = self._tree_on_host(id(average), average.shadow if average.has_content else {})
            self._averages.append((average, shadow, replace(average.progress)))
        self._spare = {}

    def add_parameters(self, parameters: list[Tensor]) -> None:
        """One that begins to train has had its present value all along."""
        for parameter in parameters:
            if id(parameter) not in self._parameters:
                part = self._on_host(id(parameter), self._backend.local(parameter))
                self._parameters[id(parameter)] = parameter, part

    @torch.no_grad()
    def restore(self) -> list[str]:
        """Return the names of the tensors that have changed and have no copy. All ranks must call it."""
        trainer = self._trainer
        self._backend.reshard(trainer.lightning_module)
        with uninterrupted():
            for parameter, part in self._parameters.values():
                write_back(self._backend.local(parameter), part)
            for slot, tensor, part in self._buffers:
                put_back(slot, tensor, part, self._backend.local)
            self._optimizer.restore()
            trainer.precision_plugin.load_state_dict(self._scaler)
            for average, shadow, progress in self._averages:
                average.reset(copy_tensors(shadow, "cpu"), replace(progress))
                average.prepare()
        without_copy = {
            name: tensor
            for name, tensor in self._dense_tensors().items()
            if name not in self.copied and id(tensor) not in self._parameters
        }
        return self._changed(self._checksums_of(without_copy))

    def _dense_tensors(self) -> dict[str, Tensor]:
        tensors = named_tensors(self._trainer.lightning_module)
        return {name: each for name, each in tensors.items() if is_dense(self._backend.local(each))}

    def _names_to_copy(self, tensors: dict[str, Tensor]) -> set[str]:
        trained = set(map(id, trained_parameters(self._trainer.optimizers[0], self._backend)))
        return {
            name
            for name, each in tensors.items()
            if id(each) in trained or (not isinstance(each, nn.Parameter) and each.nbytes <= SMALL_BYTES)
        }

    def _checksums_of(self, tensors: dict[str, Tensor]) -> dict[str, int]:
        parts = {name: self._backend.local(each) for name, each in tensors.items()}
        return checksums_by_name({name: part for name, part in parts.items() if part.numel()})

    def _changed(self, now: dict[str, int]) -> list[str]:
        return [name for name, checksum in now.items() if self._checksums.get(name, checksum) != checksum]

    def _tree_on_host(self, owner: object, tree: Any) -> Any:
        def on_host(name: str, leaf: object) -> Any:
            return self._on_host((owner, name), leaf) if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

        return map_leaves(tree, object, on_host)

    def _on_host(self, key: object, tensor: Tensor) -> Tensor:
        part = self._backend.local(tensor)
        spare = self._spare.pop(key, None)
        fits = spare is not None and (spare.shape, spare.dtype) == (tensor.shape, tensor.dtype)
        if spare is not None and fits and is_dense(part):
            self._backend.local(spare).copy_(part)
        else:
            spare = tensor.detach().to("cpu", copy=True)
        self._memory[key] = spare
        return spare


def trained_parameters(optimizer: Optimizer, backend: Backend) -> list[Tensor]:
    parameters = backend.parameters_of(optimizer)
    return [each for each in parameters if each.requires_grad and not nn.parameter.is_lazy(each)]


def _averages_of(trainer: pl.Trainer) -> list[Average]:
    """Those of our callbacks, and of each `EMA` that the module or a callback holds."""
    module = trainer.lightning_module
    by_name = attached(module, Averages).by_name
    held = [value for owner in (module, *private(trainer, "callbacks")) for value in vars(owner).values()]
    own = [private(each, "_average") for each in held if isinstance(each, EMA)]
    return list(dict.fromkeys([*(by_name[name] for name in request_of(trainer).averages), *own]))
