"""`lightning-kit average`."""

from typing import Any

import click

from lightning_kit.cli.export import overwrite_option
from lightning_kit.cli.terminal import json_option, print_json, print_lines, trusted_option, weights_option
from lightning_kit.core.messages import first_names


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--out", required=True, help="The checkpoint to write.")
@click.option("--best", type=click.IntRange(1), metavar="K", help="Take the K with the best scores.")
@click.option("--last", type=click.IntRange(1), metavar="K", help="Take the K with the highest steps.")
@click.option("--monitor", help="The metric for --best, if there are several.")
@weights_option
@overwrite_option
@json_option
@trusted_option
def average(
    paths: tuple[str, ...],
    out: str,
    best: int | None,
    last: int | None,
    monitor: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Write the mean of checkpoints, or of the best or the last in a folder."""
    if best and last:
        raise click.UsageError("Give --best or --last, and not both.")
    if monitor and not best:
        raise click.UsageError("--monitor goes with --best.")
    from lightning_kit.runs.average import average_files, average_folders

    if count := best or last:
        mean = average_folders(paths, out, count, by_score=bool(best), monitor=monitor, **options)
    else:
        mean = average_files(paths, out, **options)
    newest = mean.newest.path
    kept = list(mean.from_newest)
    if as_json:
        print_json({"out": out, "averaged": mean.paths, "newest": newest, "from_newest": kept})
        return
    lines = [f"Wrote {out}, the mean of:", *(f"  {path}" for path in mean.paths)]
    if kept:
        lines.append(f"Not averaged, but taken from {newest}: {first_names(kept)}")
    print_lines(*lines)
