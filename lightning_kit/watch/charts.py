"""Scalars, histograms and the module graph, in the form that each logger takes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from lightning_kit.trainer.lightning import among, is_a, private
from lightning_kit.watch.statistics import Summary

WITH_HISTOGRAMS = ("WandbLogger", "TensorBoardLogger")
WITH_GRAPH = "WandbLogger"


def send(
    loggers: Iterable[Any], step: int, scalars: dict[str, float], histograms: Mapping[str, Summary]
) -> None:
    """Log one row at `step`. Each logger gets a dict of its own, since some add to it."""
    for logger in loggers:
        row: dict[str, Any] = dict(scalars)
        if is_a(logger, "WandbLogger"):
            import wandb

            for key, summary in histograms.items():
                bins: Any = summary.counts, summary.edges()
                row[key] = wandb.Histogram(np_histogram=bins)
        elif is_a(logger, "TensorBoardLogger"):
            prefix = private(logger, "_prefix")
            for key, summary in histograms.items():
                tag = f"{prefix}{logger.LOGGER_JOIN_CHAR}{key}" if prefix else key
                _add_histogram(logger.experiment, tag, summary, step)
        logger.log_metrics(row, step=step)
        logger.save()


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
