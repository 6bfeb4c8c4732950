"""Checking a saved program against the module that it was traced from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from lightning_kit.core.messages import warn
from lightning_kit.core.nested import leaves, tensors_in
from lightning_kit.errors import CheckpointError, ConfigError, LightningKitError
from lightning_kit.executable.call import Call
from lightning_kit.executable.tracing.dynamic import DynamicSizes

_SMALL_SIZE = 3
_LARGEST_SEARCHED = 1024
_UNGUARDED_ADVICE = (
    "Look in its forward for a branch on a size, for Python state, and for random numbers, which ONNX "
    "Runtime draws in its own way: pass those as an input."
)

Program = Callable[..., Any]


@contextmanager
def explained(kind: type[LightningKitError], what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except LightningKitError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n\n")[0][:600]
        raise kind(f"{what}. {remedy}\n{type(error).__name__}: {reason}") from error


@dataclass(frozen=True)
class Comparison:
    """The model with which a program must agree, and its example. A check may narrow `sizes.bounds`."""

    model: Program
    name: str
    call: Call
    sizes: DynamicSizes

    def check(self, saved: Program) -> None:
        """For a program that itself refuses the sizes at which its trace does not hold."""
        advice = (
            "Look for Python state or Python random numbers in its forward, which an export takes for "
            "constants."
        )
        self._check_size_one(saved, self._check_example(saved, advice))

    def check_unguarded(self, saved: Program, traced: ExportedProgram) -> list[str]:
        """For one that takes any size. Returns the conditions on sizes that are left to its caller."""
        base = self._check_example(saved, _UNGUARDED_ADVICE)
        others = list(dict.fromkeys([*self._sizes_near(base), *self._sizes_not_traced(traced)]))
        conditions = [self._compare(saved, *probe) for probe in self._probes(self.call, base, others)]
        self._check_size_one(saved, base)
        if nonzero := self._without_zeros(base):
            ones = [(label, 1) for label, bounds in self.sizes.bounds.items() if bounds.min == 1]
            self._compare(saved, self.sizes.resized(nonzero, base), "With ones for integers that are zero")
            for probe in self._probes(nonzero, base, others + ones):
                self._compare(saved, *probe)
        return list(filter(None, dict.fromkeys([*conditions, *self._limits()])))

    def _probes(
        self, call: Call, base: dict[str, int], others: list[tuple[str, int]]
    ) -> Iterator[tuple[Call, str]]:
        """The call with one size changed at a time, and the words for that."""
        for label, size in others:
            yield self.sizes.resized(call, base | {label: size}), f"Where {label} is {size}"

    def _without_zeros(self, base: dict[str, int]) -> Call | None:
        """Zero is usually padding, which hides the model. Such inputs become ones, where it takes those."""
        call = self.call
        for name, tensor in tensors_in(call.arguments).items():
            if not (tensor.is_floating_point() or tensor.dtype == torch.bool or tensor.any()):
                changed = _with_ones(call, name)
                with suppress(Exception):
                    _outputs(self.model, self.sizes.resized(changed, base))
                    call = changed
        return None if call is self.call else call

    def _compare(self, saved: Program, call: Call, where: str) -> str | None:
        """Refuse a difference. If the model is an executable, returns the condition that the call breaks."""
        try:
            expected = _outputs(self.model, call)
        except AssertionError as error:
            return str(error).removeprefix("Guard failed: ")
        except Exception:  # The model itself does not take this call.
            return None
        try:
            difference = _difference(_outputs(saved, call), expected)
        except ConfigError as error:
            difference = str(error)
        if difference:
            raise self._refusal(_UNGUARDED_ADVICE, f"{where}: {difference}")
        return None

    def _limits(self) -> Iterator[str]:
        for label, bounds in self.sizes.bounds.items():
            if bounds.min > 1:
                yield f"{label} >= {bounds.min}"
            if bounds.max is not None:
                yield f"{label} <= {bounds.max}"

    def _check_example(self, saved: Program, advice: str) -> dict[str, int]:
        """Compare on a small call if possible, as a whole batch may take long. Returns the sizes used."""
        example = self.sizes.sizes_in(self.call)
        bounds = self.sizes.bounds
        base = {label: min(size, max(_SMALL_SIZE, bounds[label].min)) for label, size in example.items()}
        try:
            difference = self._difference_at(saved, base)
        except Exception:  # Cutting an example can spoil it, as it does a graph's edge list.
            base = example
            with explained(
                ConfigError,
                f"{self.name} does not run on the CPU with the example inputs",
                "Change its forward or the example, or export a part of the model.",
            ):
                difference = self._difference_at(saved, base)
        if difference:
            raise self._refusal(advice, difference)
        return base

    def _check_size_one(self, saved: Program, base: dict[str, int]) -> None:
        """torch traces as if no free size were one, and lets such a call through all the same."""
        for label, bounds in self.sizes.bounds.items():
            if bounds.min == 1:
                try:
                    difference = self._difference_at(saved, base | {label: 1})
                except Exception as error:
                    difference = f"{type(error).__name__}: {error}"
                if difference:
                    bounds.min = 2
                    warn(
                        f"The executable will refuse calls in which {label} is 1, as it could not be shown "
                        f"to match {self.name} there. Look for a branch on that size.\n{difference}"
                    )

    def _sizes_near(self, base: dict[str, int]) -> Iterator[tuple[str, int]]:
        """The next size has another remainder, and the double suits a model that needs a multiple."""
        for label, bounds in self.sizes.bounds.items():
            for size in (base[label] - 1, base[label] + 1, 2 * base[label]):
                if max(bounds.min, 2) <= size <= (bounds.max or size):
                    yield label, size

    def _sizes_not_traced(self, traced: ExportedProgram) -> Iterator[tuple[str, int]]:
        """For each condition on which the trace relied, such as `length % 8 != 0`, a size that breaks it."""
        conditions = getattr(traced.module(), "_guards_fn", lambda *_: None)
        example = self.sizes.sizes_in(self.call)
        for label, bounds in self.sizes.bounds.items():
            broken: dict[str, int] = {}
            largest = min(bounds.max or _LARGEST_SEARCHED, _LARGEST_SEARCHED)
            for size in range(max(bounds.min, 2), largest + 1):
                blank = self.sizes.blank(self.call, example | {label: size})
                try:
                    conditions(*(value for _, value in leaves(blank.arguments)))
                except AssertionError as error:
                    broken.setdefault(str(error), size)
            yield from ((label, size) for size in broken.values())

    def _difference_at(self, saved: Program, chosen: dict[str, int]) -> str | None:
        call = self.sizes.resized(self.call, chosen)
        expected = _outputs(self.model, call)
        return _difference(_outputs(saved, call), expected)

    def _refusal(self, advice: str, difference: str) -> CheckpointError:
        return CheckpointError(
            f"The exported program differs from {self.name}, so it was not kept. {advice}\n{difference}"
        )


def _with_ones(call: Call, name: str) -> Call:
    return call.map(lambda each, tensor: torch.ones_like(tensor) if each == name else tensor)


def _outputs(program: Program, call: Call) -> dict[str, Any]:
    args, kwargs = call.map(lambda _, tensor: tensor.clone()).split()  # A model may write to its inputs.
    with torch.random.fork_rng(devices=[]):  # A model that samples gets the same numbers both times.
        return dict(leaves(program(*args, **kwargs), "output"))


def _difference(actual: dict[str, Any], expected: dict[str, Any]) -> str | None:
    if list(actual) != list(expected):
        return f"It returns {list(actual)} instead of {list(expected)}."
    for name, wanted in expected.items():
        if isinstance(wanted, torch.Tensor):
            try:
                torch.testing.assert_close(actual[name], wanted, equal_nan=True, **_tolerances(wanted))
            except AssertionError as error:
                return f"{name}: {' '.join(str(error).split())}"
        elif actual[name] != wanted:
            return f"{name} is {actual[name]!r} instead of {wanted!r}."
    return None


def _tolerances(wanted: torch.Tensor) -> dict[str, Any]:
    """Half of the dtype's digits, at the typical size of the values: a mask's -1e9 must not set the scale."""
    if not wanted.is_floating_point():
        return {}
    relative = torch.finfo(wanted.dtype).eps ** 0.5
    magnitudes = wanted[wanted.isfinite() & (wanted != 0)].abs()
    return {"rtol": relative, "atol": relative * float(magnitudes.median()) if len(magnitudes) else 0.0}
