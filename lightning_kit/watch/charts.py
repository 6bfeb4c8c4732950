"""Scalars, histograms and the module graph, in the form that each logger takes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from lightning_kit.core.messages import warn
from lightning_kit.trainer.lightning import among, is_a, private
from lightning_kit.watch.statistics import BINS, Summary

WITH_HISTOGRAMS = ("WandbLogger", "TensorBoardLogger")
WITH_GRAPH = "WandbLogger"
# W&B uploads no row, and no run summary, of over about 10 MB. The rest is left for the user's own metrics.
WANDB_ROW_BYTES = 9_000_000
_NUMBER_BYTES = 26  # A float as JSON, at most, with its comma.


def send(
    loggers: Iterable[Any],
    step: int,
    scalars: dict[str, float],
    histograms: Mapping[str, Summary],
    empty_columns: Iterable[str] = (),
) -> None:
    """Log one row at `step`. Each logger gets a dict of its own, since some add to it."""
    for logger in loggers:
        rows: list[dict[str, Any]] = [dict(scalars)]
        if is_a(logger, "WandbLogger"):
            rows = _wandb_rows(scalars, histograms, len(private(logger, "_prefix")))
        elif is_a(logger, "TensorBoardLogger"):
            prefix = private(logger, "_prefix")
            for key, summary in histograms.items():
                tag = f"{prefix}{logger.LOGGER_JOIN_CHAR}{key}" if prefix else key
                _add_histogram(logger.experiment, tag, summary, step)
        elif is_a(logger, "CSVLogger"):
            rows[0] |= dict.fromkeys(empty_columns)
        for row in rows:
            logger.log_metrics(row, step=step)
        logger.save()


def _wandb_rows(
    scalars: dict[str, float], histograms: Mapping[str, Summary], prefix_length: int
) -> list[dict[str, Any]]:
    """Join neighbouring bins until all fits. With more rows, the run's summary would still hold them all."""
    import wandb

    sizes = [prefix_length + len(json.dumps(key)) + 4 + _NUMBER_BYTES for key in scalars]
    # Each histogram has its key, the names of its fields, and one edge more than it has bins.
    room = WANDB_ROW_BYTES - sum(sizes) - sum(prefix_length + len(json.dumps(key)) + 80 for key in histograms)
    in_bins = sum(
        len(each.counts) * (_NUMBER_BYTES + len(str(sum(each.counts))) + 2) for each in histograms.values()
    )
    joined = next((count for count in (1, 2, 4, 8, BINS // 4) if in_bins <= room * count), None)
    if joined:
        row: dict[str, Any] = dict(scalars)
        for key, summary in histograms.items():
            edges = summary.edges()
            counts = summary.counts
            if joined > 1:
                edges = [*edges[:-1:joined], edges[-1]]
                counts = [sum(counts[start : start + joined]) for start in range(0, len(counts), joined)]
            bins: Any = counts, edges
            row[key] = wandb.Histogram(np_histogram=bins)
        return [row]
    if histograms:
        warn(
            "W&B takes at most 10 MB in a row, which this many histograms exceed, so it gets only the "
            "scalars. Watch fewer tensors with modules=, or pass histograms=False."
        )
    items = list(scalars.items())
    length = WANDB_ROW_BYTES // max(sizes, default=1)
    return [dict(items[start : start + length]) for start in range(0, len(items), length)]


def send_graph(loggers: Iterable[Any], nodes: Sequence[dict[str, Any]]) -> None:
    """Put the graph where `wandb.watch` puts it, which is where W&B's pages look for it."""
    import wandb

    for logger in among(loggers, WITH_GRAPH):
        graph = wandb.Graph("torch")  # type: ignore[no-untyped-call]
        for node in nodes:
            graph.add_node(id=node["name"], **node)  # type: ignore[no-untyped-call]
        logger.experiment.summary["graph_0"] = graph


def _add_histogram(writer: Any, tag: str, summary: Summary, step: int) -> None:
    edges = summary.edges()
    # The format asks for a sum, which TensorBoard never shows. Using the bins spares a pass over the tensor.
    centres = ((left + right) / 2 for left, right in pairwise(edges))
    writer.add_histogram_raw(
        tag,
        min=summary.low,
        max=summary.high,
        num=sum(summary.counts),
        sum=sum(count * centre for count, centre in zip(summary.counts, centres, strict=True)),
        sum_squares=summary.norm * summary.norm,
        bucket_limits=edges[1:],
        bucket_counts=summary.counts,
        global_step=step,
    )
