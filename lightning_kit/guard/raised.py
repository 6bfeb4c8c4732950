"""A NaN that raises inside `training_step`: telling it from other exceptions, and going on after it."""

import itertools
import re
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_kit.core.content import is_dense
from lightning_kit.core.internals import all_modules, registries
from lightning_kit.errors import LightningKitError
from lightning_kit.guard.batches import nonfinite_kind
from lightning_kit.guard.lockstep import FailedElsewhere, Lockstep, RaisedElsewhere
from lightning_kit.trainer.backends import Backend

if TYPE_CHECKING:
    import pytorch_lightning as pl

_MOST_MEMBERS = 1024
_VALUE_ERRORS = (ValueError, RuntimeError, AssertionError, ArithmeticError)
# The last is scipy's word for NaN in an assignment problem.
_NAMES_NAN = re.compile(
    r"(?<![\w/])((is_?)?nans?|(is_?|non-?)?finite|invalid numeric entries)(?![\w/])", re.I
)
# Checks that finite values can fail too: torch.distributions, binary cross entropy, Cholesky, scipy.
_NAMES_A_RANGE = re.compile(r"invalid values|between 0 and 1|positive.definite|infeasible|\binf(s|inity)?\b")


class Raised(NamedTuple):
    reason: str
    is_here: bool  # on this rank


class NanCatcher:
    """Runs `training_step`. Where a NaN raises on any rank, all ranks leave it, and get a `Raised`."""

    def __init__(self, trainer: "pl.Trainer", backend: Backend) -> None:
        self._module = trainer.lightning_module
        self._lockstep = Lockstep(trainer, backend)
        self.is_updating = False  # The weights may be half way through an update.

    def run(self, training_step: Callable[[], Any]) -> Any:
        put_back_switches = _switches(self._module)
        try:
            with self._lockstep.step():
                return training_step()
        except RaisedElsewhere as elsewhere:
            raised = Raised(str(elsewhere), is_here=False)
        except FailedElsewhere:  # This rank has voted already.
            raise
        except Exception as error:
            raised = self._leave(error)
        put_back_switches()
        self._lockstep.forget_used_parameters()
        return raised

    def _leave(self, error: Exception) -> Raised:
        if not is_about_nan(error):
            self._lockstep.fail(f"it raised {type(error).__name__}")
            raise error
        reason = f"it raised {_summary(error)}"
        if self.is_updating:
            self._lockstep.fail(reason)
        obstacle = "it came in the middle of an update" if self.is_updating else self._lockstep.leave(reason)
        if obstacle:
            error.add_note(
                f"DivergenceGuard cannot skip this step, as {obstacle}. Let the NaN reach the loss instead, "
                "as torch.distributions does with validate_args=False."
            )
            raise error
        return Raised(reason, is_here=True)


def is_about_nan(error: Exception) -> bool:
    """Its words must fit, since a healthy step may hold NaN and inf too: in missing labels, or in a mask."""
    is_wanted = isinstance(error, LightningKitError) or torch.is_anomaly_enabled()
    if is_wanted or not isinstance(error, _VALUE_ERRORS):
        return False
    text, frames = str(error), [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, AssertionError):  # A matcher asserts that its boxes have a size, with no message.
        text += f" {traceback.extract_tb(error.__traceback__)[-1].line}"
        if any(each.grad_fn and nonfinite_kind(each) == "NaN" for f in frames for each in _tensors(f)):
            return True
    if _NAMES_NAN.search(text):
        return True
    if not _NAMES_A_RANGE.search(text):
        return False
    checked = next(filter(None, (list(_tensors(frame)) for frame in reversed(frames))), [])
    return any(map(nonfinite_kind, checked))


def _tensors(frame: FrameType) -> Iterator[Tensor]:
    """Its variables, and one level into them. They may be a whole data set, or refer to themselves."""
    for variable in list(frame.f_locals.values()):
        if isinstance(variable, dict):
            variable = dict.values(variable)  # A subclass may be half built, and run code of its own.
        elif type(variable) not in (list, tuple):
            variable = [variable]
        for value in itertools.islice(variable, _MOST_MEMBERS):
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                yield torch.from_numpy(value.astype(float))
            elif is_dense(value):
                yield value


def _summary(error: Exception) -> str:
    line = str(error).partition("\n")[0][:200].rstrip(":. ")
    return f"{type(error).__name__} ({line})" if line else type(error).__name__


def _switches(module: nn.Module) -> Callable[[], None]:
    """A step that ends early may leave layers in eval mode or frozen, as `toggle_optimizer` does."""
    modules = all_modules(module)
    modes = [each.training for each in modules]
    parameters = [p for each in modules for p in registries(each)[1].values() if p is not None]
    flags = [each.requires_grad for each in parameters]

    def put_back() -> None:
        for each, mode in zip(modules, modes, strict=True):
            if each.training != mode:
                each.training = mode
        for parameter, flag in zip(parameters, flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad = flag

    return put_back
