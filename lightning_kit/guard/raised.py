"""A NaN that raises inside `training_step`: telling it from other exceptions, and going on after it."""

import itertools
import linecache
import math
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_kit.core.content import is_dense
from lightning_kit.core.internals import all_modules, registries
from lightning_kit.errors import LightningKitError
from lightning_kit.guard.diagnosis.batches import nonfinite_kind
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
# Shapes, types, and what a message quotes.
_READS_NO_VALUES = re.compile(
    r"\b(len|isinstance)\([\w.]+|[\w.]+\.(shape|size|n?dim|numel|dtype|device)\b|\{[^}]*\}"
)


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
        self._lockstep.reset_ddp()
        return raised

    def _leave(self, error: Exception) -> Raised:
        if not is_about_nan(error):
            self._lockstep.fail(f"it raised {type(error).__name__}")
            raise error
        reason = f"it raised {_summary(error)}"
        why_not: str | None
        if self.is_updating:
            self._lockstep.fail(reason)
            why_not = "it came in the middle of an update"
        else:
            why_not = self._lockstep.leave(reason)
        if why_not:
            error.add_note(
                f"DivergenceGuard cannot skip this step, as {why_not}. Let the NaN reach the loss instead, "
                "as torch.distributions does with validate_args=False."
            )
            raise error
        return Raised(reason, is_here=True)


def is_about_nan(error: Exception) -> bool:
    """A healthy step may hold NaN and inf too, in missing labels or a mask. So look at what was checked."""
    is_wanted = isinstance(error, LightningKitError) or torch.is_anomaly_enabled()
    if is_wanted or not isinstance(error, _VALUE_ERRORS):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    code = _code(traceback.extract_tb(error.__traceback__)[-1])
    checked = list(_tensors(_named(code, frames[-1])))
    is_assertion = isinstance(error, AssertionError)
    # A tensor that an assertion prints says nothing of what it checked.
    text = f"{str(error).partition('([')[0]} {code}" if is_assertion else str(error)
    if not (_NAMES_NAN.search(text) or _NAMES_A_RANGE.search(text)):
        # A matcher asserts that its boxes have a size, with no message.
        return is_assertion and "NaN" in map(nonfinite_kind, checked)
    if code.startswith("raise") or not checked:  # The check was on an earlier line.
        held = (list(_tensors(list(frame.f_locals.values()))) for frame in reversed(frames))
        checked = next(filter(None, held), [])
    return any(map(nonfinite_kind, checked))


def _code(frame: traceback.FrameSummary) -> str:
    """The call or the statement that raised. Its columns count bytes."""
    first = frame.lineno or 1
    lines = [
        linecache.getline(frame.filename, n).encode() for n in range(first, (frame.end_lineno or first) + 1)
    ]
    lines[-1] = lines[-1][: frame.end_colno]
    return b"".join(lines)[frame.colno :].decode(errors="ignore").strip()


def _named(code: str, frame: FrameType) -> list[Any]:
    """The variables whose values the code reads, and their attributes that it names."""
    names = set(re.findall(r"\w+", _READS_NO_VALUES.sub("", code)))
    variables = [value for name, value in frame.f_locals.items() if name in names]
    attributes = [getattr(each, "__dict__", {}) for each in variables]
    return variables + [own[name] for own in attributes for name in names if name in own]


def _tensors(variables: Iterable[Any]) -> Iterator[Tensor]:
    """One level into them. They may be a whole data set, or refer to themselves."""
    for variable in variables:
        if isinstance(variable, dict):
            variable = dict.values(variable)  # A subclass may be half built, and run code of its own.
        elif type(variable) not in (list, tuple):
            variable = [variable]
        for value in itertools.islice(variable, _MOST_MEMBERS):
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                yield torch.from_numpy(value.astype(float))
            elif isinstance(value, float | np.floating) and not math.isfinite(value):
                yield torch.tensor(float(value))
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
