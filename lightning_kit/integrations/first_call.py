"""Seeing the arguments with which a module is really called."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.files.signature import Call


class FirstCall:
    """Stands in for a module's `forward` until `close`. A hook would miss `self.forward(x)`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._own_forward = vars(module).get("forward")
        self._seen: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self.__wrapped__ = module.forward
        vars(module)["forward"] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Only what torch.compile can trace without a graph break. The model may pop from a dict it is given.
        if not self._seen:
            self._seen.append((tuple(dict(arg) if type(arg) is dict else arg for arg in args), kwargs))
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle or a copy of the module gets its ordinary forward.
        return partial, (self.__wrapped__,)

    def close(self) -> None:
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._own_forward is not None:
                vars(self._module)["forward"] = self._own_forward

    def call(self) -> Call | None:
        """The first call, if any, without the casts of mixed precision: it suits the weights as stored."""
        if not self._seen:
            return None
        stored = {parameter.dtype for parameter in self._module.parameters()}

        def widen(_: str, tensor: Tensor) -> Tensor:
            was_cast = tensor.dtype in (torch.float16, torch.bfloat16) and tensor.dtype not in stored
            return tensor.detach().float() if was_cast else tensor

        return Call.of(self._module, *self._seen[0]).map(widen)
