"""One picture of a watched run: the loss, and below it layers by steps for each kind of value."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_kit.errors import ConfigError
from lightning_kit.io.storage import PathLike, atomic_write
from lightning_kit.watch.plots.history import TOTAL, Divergence, History, Steps, layers, read_history
from lightning_kit.watch.plots.report import broken_steps

_TITLES = {
    "grad_norm": "Gradient norm",
    "update_ratio": "Update ratio",
    "activation_rms": "Activation RMS",
    "activation_zeros": "Share of zeros",
}
_ALARM, _ZERO, _SKIPPED = "#e8112d", "#b0b0b0", "#ff8c00"
_DIVERGENCE, _ROLLBACK = "#d957b8", "#00a5b5"
_LOSS_COLORS = ("black", "tab:blue", "tab:green", "tab:purple")
_LOSS_STYLES = ("solid", "dashed", "dotted", "dashdot")
_MOST_LABELS = 60
_LONGEST_LABEL = 48


def plot_run(run_dir: PathLike, out: PathLike | None = None, history: History | None = None) -> Path:
    """Draw the CSV log beneath `run_dir`, and return the picture's path: `out`, or watch.png in `run_dir`."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ConfigError("Plotting needs the kit's `plots` extra: pip install matplotlib") from error
    source = Path(run_dir).expanduser()
    if history is None:
        history = read_history(source)
    target = Path(out).expanduser() if out else (source if source.is_dir() else source.parent) / "watch.png"
    file_type = target.suffix.removeprefix(".").lower()
    if file_type not in FigureCanvasBase.get_supported_filetypes():
        raise ConfigError(f"Cannot tell a picture format from {target}. End it in .png, .svg or .pdf.")
    title = source.resolve().name
    if history:
        figure = draw(
            history,
            title,
            history.order,
            history.losses,
            history.skipped,
            history.compared,
            history.divergences,
        )
    else:
        figure = _draw_losses_alone(history, title)
    try:
        with atomic_write(target) as file:
            figure.savefig(file, format=file_type, dpi=120)
    except OSError as error:
        raise ConfigError(f"The picture was not saved. {error}") from error
    return target


def draw(
    history: Steps,
    title: str,
    order: Sequence[str] = (),
    losses: Mapping[str, Mapping[int, float]] | None = None,
    skipped: Sequence[int] = (),
    compared: Mapping[str, Sequence[str]] | None = None,
    divergences: Sequence[Divergence] = (),
) -> Any:
    """Return a matplotlib figure with a column for each kind of value that the run logged."""
    from matplotlib.figure import Figure

    steps = sorted(history)
    alarms = broken_steps(history)
    parameters, modules = layers(history, order)
    logged = {kind for kind, _ in set().union(*history.values())}
    kinds = [kind for kind in _TITLES if kind in logged] or ["grad_norm"]
    columns = [modules if kind.startswith("activation_") else parameters or ["total"] for kind in kinds]

    height = min(max(0.17 * max(map(len, columns)), 2.0), 10.0)
    heights = [1.1, 1.1, height] if losses else [1.1, height]
    figure = Figure(figsize=(3 + 5 * len(kinds), sum(heights) + 1.7), layout="constrained")
    axes = figure.subplots(len(heights), len(kinds), sharex=True, squeeze=False, height_ratios=heights)
    for index, (kind, names, (*lines, cells)) in enumerate(zip(kinds, columns, axes.T, strict=True)):
        grid = _grid(history, kind, names)
        lines[0].set_title(_TITLES[kind])
        if losses:
            _draw_losses(lines[0], losses, compared or {})
        _draw_trend(lines[-1], kind, history, grid)
        broken = (_grid(history, "nonfinite", names).filled(0) > 0) | ~np.isfinite(grid.filled(0))
        _draw_cells(cells, steps, grid, broken, is_share=kind == "activation_zeros")
        _label_rows(cells, [] if index and names == columns[index - 1] else names)
        for each in lines:
            each.tick_params(axis="y", which="both", labelsize=8)
            _vertical_lines(each, alarms, _ALARM, "solid")
            _mark_divergences(each, divergences)
        for each in (*lines, cells):
            _vertical_lines(each, skipped, _SKIPPED, "dashed")

    counts = len(parameters), len(modules), len(steps), len(skipped)
    nouns = ("tensors", "modules", "watched steps", "skipped")
    facts = [f"{count} {noun}" for count, noun in zip(counts, nouns, strict=True) if count]
    facts.append(f"first NaN or inf at step {alarms[0]}" if alarms else "no NaN or inf")
    figure.suptitle(f"{title}: {', '.join(facts)}", parse_math=False)
    legend = {"NaN or inf": _ALARM, "zero": _ZERO, "not logged": "white"}
    legend |= {"skipped step": _SKIPPED} if skipped else {}
    _add_legend(figure, legend | _divergence_legend(divergences))
    return figure


def _add_legend(figure: Any, colors: Mapping[str, str]) -> None:
    from matplotlib.patches import Patch

    patches = [Patch(facecolor=color, edgecolor="gray", label=label) for label, color in colors.items()]
    if patches:
        figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)


def _mark_divergences(axes: Any, divergences: Sequence[Divergence]) -> None:
    """A band from the start of each rise to the step at which it was noticed."""
    for each in divergences:
        axes.axvspan(each.began, each.noticed, color=_DIVERGENCE, alpha=0.3)
    _vertical_lines(axes, [each.noticed for each in divergences if each.rolled_back], _ROLLBACK, "solid")


def _divergence_legend(divergences: Sequence[Divergence]) -> dict[str, str]:
    legend = {"divergence": _DIVERGENCE} if divergences else {}
    return legend | ({"rollback": _ROLLBACK} if any(each.rolled_back for each in divergences) else {})


def _grid(history: Steps, kind: str, names: list[str]) -> Any:
    """Names by steps. What was not logged is masked, which keeps it apart from a logged NaN."""
    rows = [history[step] for step in sorted(history)]
    cells = [[row.get((kind, name), 0.0) for row in rows] for name in names]
    return np.ma.array(cells, mask=[[(kind, name) not in row for row in rows] for name in names])


def _draw_losses_alone(history: History, title: str) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    if history.losses:
        _draw_losses(axes, history.losses, history.compared)
    _vertical_lines(axes, history.skipped, _SKIPPED, "dashed")
    _mark_divergences(axes, history.divergences)
    _add_legend(figure, _divergence_legend(history.divergences))
    axes.set(xlabel="step")
    figure.suptitle(title, parse_math=False)
    return figure


def _draw_losses(
    axes: Any, losses: Mapping[str, Mapping[int, float]], compared: Mapping[str, Sequence[str]]
) -> None:
    """The same loss on other weights has the same color, and a broken line."""
    beside = {other for others in compared.values() for other in others}
    longest = sorted(losses.keys() - beside, key=lambda name: (-len(losses[name]), len(name), name))
    chosen = sorted(longest, key=lambda name: name not in compared)[: len(_LOSS_COLORS)]
    lines = {}
    for usual, color in zip(sorted(chosen, key=longest.index), _LOSS_COLORS, strict=False):
        others = [name for name in compared.get(usual, ()) if name in losses]
        for name, style in zip([usual, *others], _LOSS_STYLES, strict=False):
            steps, values = np.array(sorted(losses[name].items())).T
            (lines[name],) = axes.plot(steps, values, color=color, ls=style, lw=1, marker=".", markersize=3)
            if compared and not others:  # A noisy training loss would hide the two curves.
                lines[name].set_alpha(0.3)
            _vertical_lines(axes, steps[~np.isfinite(values)], _ALARM, "solid")
    is_positive = not any(value <= 0 for name in lines for value in losses[name].values())
    is_drawn = any(math.isfinite(value) for name in lines for value in losses[name].values())
    axes.set(ylabel="loss", yscale="log" if is_positive and is_drawn else "linear")
    for text in axes.legend([*lines.values()], [*lines], fontsize=7, loc="upper right", ncols=2).get_texts():
        text.set_parse_math(False)


def _draw_trend(axes: Any, kind: str, history: Steps, grid: Any) -> None:
    steps = np.array(sorted(history))
    if kind == "grad_norm":
        label, values = "total", _grid(history, TOTAL[0], [TOTAL[1]])[0]
    elif kind == "activation_zeros":  # Most layers have none.
        label, values = "largest", grid.max(axis=0)
    else:
        label, values = "median", np.ma.median(np.ma.masked_invalid(grid), axis=0)  # type: ignore[no-untyped-call]
    is_log = kind != "activation_zeros"
    shown = np.isfinite(values.filled(np.nan)) & ((values.filled(0) > 0) | (not is_log))
    axes.plot(steps[shown], values[shown], color="black", linewidth=1, marker=".", markersize=3)
    axes.set(ylabel=label, yscale="log" if is_log and shown.any() else "linear")


def _vertical_lines(axes: Any, steps: Any, color: str, style: str) -> None:
    """Lines keep their width where a long run leaves a step less than a pixel."""
    if len(steps):
        axes.vlines(steps, 0, 1, transform=axes.get_xaxis_transform(), colors=color, linestyles=style, lw=1)


def _label_rows(axes: Any, names: list[str]) -> None:
    every = math.ceil(len(names) / _MOST_LABELS) | 1  # Odd, so that not only weights or only biases show.
    labels = [name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}" for name in names]
    axes.set_yticks(range(0, len(names), every), labels[::every], fontsize=8, parse_math=False)


def _draw_cells(axes: Any, steps: list[int], grid: Any, broken: Any, *, is_share: bool) -> None:
    from matplotlib.colors import ListedColormap, LogNorm, Normalize

    centres = np.array(steps, dtype=float)
    gaps = np.diff(centres) if len(steps) > 1 else np.ones(1)
    edges = [centres[0] - gaps[0] / 2, *(centres[1:] - gaps / 2), centres[-1] + gaps[-1] / 2]
    bounds = edges, np.arange(len(grid) + 1) - 0.5
    positive = np.ma.masked_less_equal(np.ma.masked_invalid(grid), 0)
    if positive.count():
        # An explosion, or the rounding noise in a bias before BatchNorm, must not use up the colors.
        low, middle, high = np.quantile(positive.compressed(), [0, 0.5, 1])
        scale = LogNorm(max(low, middle / 1e3) / 1.01, min(high, middle * 1e3) * 1.01)
        cells = axes.pcolormesh(
            *bounds, positive, norm=Normalize(0, 1) if is_share else scale, cmap="viridis", rasterized=True
        )
        axes.figure.colorbar(cells, ax=axes, extend="neither" if is_share else "both", aspect=30, pad=0.02)
    for marked, color in ((grid.filled(1) == 0, _ZERO), (broken, _ALARM)):
        overlay = np.ma.array(np.ones(marked.shape), mask=~marked)
        axes.pcolormesh(*bounds, overlay, cmap=ListedColormap([color]), rasterized=True)
    axes.set(xlabel="step", ylim=(len(grid) - 0.5, -0.5))
    axes.xaxis.get_major_locator().set_params(integer=True)
