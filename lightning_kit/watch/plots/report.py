"""The layers of a watched run that need a look."""

import math
from collections import defaultdict
from statistics import median
from typing import Any

from lightning_kit.watch.plots.history import TOTAL, History, Key, Steps, layers

_VANISHED = 1e-5  # of the largest early gradient, taken as between 0.001 and 1
_GROWTH = 100
_OVER_ALL = 10
_HUGE = 1e6
_DEAD = 0.99


def report(history: History) -> dict[str, Any]:
    """Compare the last quarter of each layer's finite values with the first quarter."""
    parameters, modules = layers(history, history.order)
    finite: dict[Key, list[float]] = defaultdict(list)
    broken = set()
    for step in sorted(history):
        for key, value in history[step].items():
            if _is_broken(key, value):
                broken.add(key[1])
            elif step not in history.skipped:
                finite[key].append(value)

    norms = {name: finite["grad_norm", name] for name in parameters if any(finite["grad_norm", name])}
    early = {name: median(_quarter(values)) for name, values in norms.items()}
    late = {name: _quarter(values[::-1]) for name, values in norms.items()}
    largest = max(early.values(), default=0.0)
    floor = _VANISHED * min(max(largest, 1e-3), 1)
    # Growth alone is no sign: a layer behind one that starts at zero, as in LoRA, begins near zero too.
    ceilings = {name: min(max(_GROWTH * early[name], _OVER_ALL * largest), _HUGE) for name in norms}
    zeros = {name: _quarter(finite["activation_zeros", name][::-1]) for name in modules}
    has_gradients = bool(norms or finite[TOTAL])
    return {
        "watched_steps": len(history),
        "skipped_steps": history.skipped,
        "divergences": [each._asdict() for each in history.divergences],
        "first_nonfinite_step": min(broken_steps(history), default=None),
        "nonfinite": [name for name in (*parameters, *modules) if name in broken],
        "vanishing_gradients": [name for name in norms if median(late[name]) < floor],
        "exploding_gradients": [name for name in norms if max(late[name]) > ceilings[name]],
        "no_gradients": [n for n in parameters if has_gradients and n not in norms and n not in broken],
        "dead_activations": [name for name in modules if zeros[name] and median(zeros[name]) >= _DEAD],
    }


def broken_steps(steps: Steps) -> list[int]:
    return [step for step in sorted(steps) if any(_is_broken(*item) for item in steps[step].items())]


def _is_broken(key: Key, value: float) -> bool:
    return value > 0 if key[0] == "nonfinite" else not math.isfinite(value)


def _quarter(values: list[float]) -> list[float]:
    return values[: math.ceil(len(values) / 4)]
