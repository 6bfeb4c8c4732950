"""Checking a saved program against the module that it was traced from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_kit.core.messages import warn
from lightning_kit.core.names import class_name
from lightning_kit.core.nested import leaves
from lightning_kit.errors import CheckpointError, ConfigError, LightningKitError
from lightning_kit.executable.call import Call
from lightning_kit.executable.tracing.dynamic import DynamicSizes

_SMALL_SIZE = 3


@contextmanager
def explained(kind: type[LightningKitError], what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except LightningKitError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n\n")[0][:600]
        raise kind(f"{what}. {remedy}\n{type(error).__name__}: {reason}") from error


def check_program(saved: nn.Module, eager: nn.Module, call: Call, sizes: DynamicSizes) -> None:
    """Compare on a small call where possible, as a whole batch may take long on the CPU; then at size one."""

    def difference_at(chosen: dict[str, int]) -> str | None:
        return _difference(saved, eager, sizes.resized(call, chosen))

    example = sizes.sizes_in(call)
    base = {label: min(size, max(_SMALL_SIZE, sizes.bounds[label].min)) for label, size in example.items()}
    try:
        difference = difference_at(base)
    except Exception:  # Cutting an example can spoil it, as it does a graph's edge list.
        base = example
        with explained(ConfigError, f"{class_name(eager)} does not run on the CPU with the example inputs"):
            difference = difference_at(base)
    if difference:
        raise CheckpointError(
            f"The exported program differs from {class_name(eager)}, so it was not kept. Look for Python "
            "state or Python random numbers in its forward, which an export takes for constants.\n"
            + difference
        )
    # torch traces as if no free size were one, and lets such a call through all the same.
    for label, bounds in sizes.bounds.items():
        if bounds.min == 1:
            try:
                difference = difference_at(base | {label: 1})
            except Exception as error:
                difference = f"{type(error).__name__}: {error}"
            if difference:
                bounds.min = 2
                warn(
                    f"The executable will refuse calls in which {label} is 1, as it could not be shown to "
                    f"match {class_name(eager)} there. Look for a branch on that size.\n{difference}"
                )


def _difference(saved: nn.Module, eager: nn.Module, call: Call) -> str | None:
    def run(module: nn.Module) -> dict[str, Any]:
        args, kwargs = call.map(lambda _, tensor: tensor.clone()).split()  # A model may write to its inputs.
        with torch.random.fork_rng(devices=[]):  # A model that samples gets the same numbers both times.
            return dict(leaves(module(*args, **kwargs), "output"))

    expected, actual = run(eager), run(saved)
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
