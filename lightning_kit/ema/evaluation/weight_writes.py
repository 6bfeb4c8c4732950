"""Noticing that parameters were written, and knowing those that their own forward pass writes."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from lightning_kit.core.content import checksums_by_name, is_dense
from lightning_kit.core.internals import count_of_writes
from lightning_kit.core.names import named_parameters
from lightning_kit.trainer.backends import Backend, backend_of


class Sign(NamedTuple):
    identity: int | None  # None once the model no longer has the tensor
    checksum: int
    writes: int  # A write through `.data` does not count.


def signs_of(parameters: Mapping[str, Tensor], model: nn.Module, backend: Backend) -> dict[str, Sign]:
    sums = checksums_by_name({name: backend.local(each) for name, each in parameters.items()})
    present = set(map(id, model.parameters()))
    return {
        name: Sign(id(each) if id(each) in present else None, sums[name], count_of_writes(each))
        for name, each in parameters.items()
    }


class ForwardWrites:
    """The parameters that a fit's first forward pass writes, as `max_norm` and PixelCNN's masks do."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._before: dict[str, tuple[Sign, int]] | None = None
        self.names: set[str] | None = None  # None while that is not known

    def before_forward(self) -> None:
        if backend_of(self._module).holds_whole_tensors:  # An engine is in mid-step when the pass ends.
            self._before = self._read()

    def after_forward(self) -> None:
        before = self._before
        if before is not None:
            now = self._read()
            self._before = None
            self.names = {name for name in before if now.get(name) != before[name]}

    def forget_pass(self) -> None:
        self._before = None

    def _read(self) -> dict[str, tuple[Sign, int]]:
        trained = {name: p for name, p in named_parameters(self._module) if p.requires_grad and is_dense(p)}
        signs = signs_of(trained, self._module, Backend())
        return {name: (signs[name], each.data_ptr()) for name, each in trained.items()}
