"""One picture of a watched run: parameters by steps, for gradient norms and update ratios."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lightning_kit.errors import ConfigError
from lightning_kit.io.storage import PathLike, atomic_write
from lightning_kit.watch.history import History, natural_order, read_history

_TITLES = {"grad_norm": "Gradient norm", "update_ratio": "Update ratio"}
_TOTAL = ("grad_norm", "total")
_ALARM, _ZERO = "#e8112d", "#b0b0b0"
_MOST_LABELS, _LONGEST_LABEL = 60, 48


def plot_run(run_dir: PathLike, out: PathLike | None = None) -> Path:
    """Draw the CSV log beneath `run_dir`, and return the picture's path: `out`, or watch.png in `run_dir`."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ConfigError("Plotting needs matplotlib: pip install 'lightning-kit[plots]'.") from error
    source = Path(run_dir).expanduser()
    history = read_history(source)
    target = Path(out).expanduser() if out else (source if source.is_dir() else source.parent) / "watch.png"
    file_type = target.suffix.removeprefix(".").lower()
    if file_type not in FigureCanvasBase.get_supported_filetypes():
        raise ConfigError(f"Cannot tell a picture format from {target}. End it in .png, .svg or .pdf.")
    figure = draw(history, title=source.resolve().name)
    try:
        with atomic_write(target) as file:
            figure.savefig(file, format=file_type, dpi=120)
    except OSError as error:
        raise ConfigError(f"The picture was not saved. {error}") from error
    return target


def draw(history: History, title: str) -> Any:
    """Return a matplotlib figure with a column for each kind of value that the run logged."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    steps = sorted(history)
    keys = set().union(*history.values())
    names = sorted({name for _, name in keys - {_TOTAL}}, key=natural_order) or ["total"]
    kinds = [kind for kind in _TITLES if any(kind == logged for logged, _ in keys)] or ["grad_norm"]
    broken_steps = [step for step in steps if _is_broken(history[step])]

    height = min(max(0.17 * len(names), 2.0), 10.0)
    figure = Figure(figsize=(3 + 5 * len(kinds), height + 2.8), layout="constrained")
    axes = figure.subplots(2, len(kinds), sharex=True, squeeze=False, height_ratios=[1.1, height])
    broken = _grid(history, "nonfinite", names).filled(0) > 0
    for kind, (above, below) in zip(kinds, axes.T, strict=True):
        grid = _grid(history, kind, names)
        _draw_trend(above, kind, history, grid, broken_steps)
        _draw_cells(below, steps, grid, broken | ~np.isfinite(grid.filled(0)))
        below.set_yticks([])

    every = math.ceil(len(names) / _MOST_LABELS) | 1  # Odd, so that not only weights or only biases show.
    labels = [name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}" for name in names]
    axes[1, 0].set_yticks(range(0, len(names), every), labels[::every], fontsize=8, parse_math=False)
    finding = f"first NaN or inf at step {broken_steps[0]}" if broken_steps else "no NaN or inf"
    figure.suptitle(f"{title}: {len(names)} tensors, {len(steps)} watched steps, {finding}", parse_math=False)
    legend = {"NaN or inf": _ALARM, "zero": _ZERO, "not logged": "white"}
    patches = [Patch(facecolor=color, edgecolor="gray", label=label) for label, color in legend.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _is_broken(values: dict[tuple[str, str], float]) -> bool:
    return any(
        value > 0 if kind == "nonfinite" else not math.isfinite(value) for (kind, _), value in values.items()
    )


def _grid(history: History, kind: str, names: list[str]) -> Any:
    """Names by steps. What was not logged is masked, which keeps it apart from a logged NaN."""
    rows = [history[step] for step in sorted(history)]
    cells = [[row.get((kind, name), 0.0) for row in rows] for name in names]
    return np.ma.array(cells, mask=[[(kind, name) not in row for row in rows] for name in names])


def _draw_trend(axes: Any, kind: str, history: History, grid: Any, broken_steps: list[int]) -> None:
    steps = np.array(sorted(history))
    if kind == "grad_norm":
        label, values = "total", _grid(history, kind, ["total"])[0]
    else:
        label, values = "median", np.ma.median(np.ma.masked_invalid(grid), axis=0)  # type: ignore[no-untyped-call]
    shown = np.isfinite(values.filled(0)) & (values.filled(0) > 0)
    axes.plot(steps[shown], values[shown], color="black", linewidth=1, marker=".", markersize=3)
    axes.set(title=_TITLES[kind], ylabel=label, yscale="log" if shown.any() else "linear")
    axes.tick_params(axis="y", which="both", labelsize=8)
    # Lines keep their width where a long run leaves a step less than a pixel.
    axes.vlines(broken_steps, 0, 1, transform=axes.get_xaxis_transform(), color=_ALARM, linewidth=1)


def _draw_cells(axes: Any, steps: list[int], grid: Any, broken: Any) -> None:
    from matplotlib.colors import ListedColormap, LogNorm

    centres = np.array(steps, dtype=float)
    gaps = np.diff(centres) if len(steps) > 1 else np.ones(1)
    edges = [centres[0] - gaps[0] / 2, *(centres[1:] - gaps / 2), centres[-1] + gaps[-1] / 2]
    bounds = edges, np.arange(len(grid) + 1) - 0.5
    positive = np.ma.masked_less_equal(np.ma.masked_invalid(grid), 0)
    if positive.count():
        # An explosion, or the rounding noise in a bias before BatchNorm, must not use up the colors.
        low, middle, high = np.quantile(positive.compressed(), [0, 0.5, 1])
        scale = LogNorm(max(low, middle / 1e3) / 1.01, min(high, middle * 1e3) * 1.01)
        cells = axes.pcolormesh(*bounds, positive, norm=scale, cmap="viridis", rasterized=True)
        axes.figure.colorbar(cells, ax=axes, extend="both", aspect=30, pad=0.02)
    for marked, color in ((grid.filled(1) == 0, _ZERO), (broken, _ALARM)):
        overlay = np.ma.array(np.ones(marked.shape), mask=~marked)
        axes.pcolormesh(*bounds, overlay, cmap=ListedColormap([color]), rasterized=True)
    axes.set(xlabel="step", ylim=(len(grid) - 0.5, -0.5))
    axes.xaxis.get_major_locator().set_params(integer=True)
