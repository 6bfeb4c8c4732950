"""`lightning-kit ls`."""

import gc
from dataclasses import asdict
from typing import Any

import click

from lightning_kit.cli.terminal import (
    json_option,
    masked_differences,
    print_json,
    print_lines,
    print_table,
    short,
)
from lightning_kit.core.messages import first_names, format_size, printable

_MOST_SETTINGS = 6


@click.command()
@click.argument("folder")
@click.option("--monitor", help="The metric to sort by.  [default: the one that scores the most files]")
@json_option
def ls(folder: str, monitor: str | None, as_json: bool) -> None:
    """List the checkpoints beneath a folder, best first."""
    from lightning_kit.runs.listing import Listing

    gc.freeze()  # To look through torch's own objects again and again would take a third of the time.
    try:
        listing = Listing(folder)
    finally:
        gc.unfreeze()
    entries = listing.best_first(monitor)
    monitors = listing.monitors(monitor)
    settings = masked_differences([entry.settings for entry in entries])
    rows = [
        {
            "path": entry.path,
            "step": entry.step,
            "scores": [asdict(s) for s in sorted(entry.scores, key=lambda s: monitors.index(s.monitor))],
            "size": entry.size,
            "averages": entry.averages,
            "base": entry.base,
            "base_file": entry.base_file,
            "config": config,
            "nonfinite": entry.nonfinite,
            "diverged_at": entry.diverged_at,
            "suspect_from": entry.suspect_from,
            "is_average": entry.is_average,
            "is_selected": entry.is_selected,
            "problem": entry.problem,
        }
        for entry, config in zip(entries, settings, strict=True)
    ]
    unused = listing.unused_bases()
    if as_json:
        print_json({"checkpoints": rows, "unused_bases": [{"path": p, "size": s} for p, s in unused.items()]})
        return
    prefix = f"{folder.rstrip('/')}/"
    if rows:
        _print_rows(rows, monitors, prefix)
    else:
        print_lines(f"{folder} holds no checkpoint.")
    if unused:
        click.echo("\nBase files that none of these checkpoints uses:")
        print_table([[f"  {path.removeprefix(prefix)}", format_size(size)] for path, size in unused.items()])
    elif any(row["problem"] for row in rows) and listing.has_bases:
        click.echo("\nNo base file is listed as unused, as a file that could not be read may need it.")


def _print_rows(rows: list[dict[str, Any]], monitors: list[str], prefix: str) -> None:
    keys = list(dict.fromkeys(key for row in rows for key in row["config"]))
    shown, hidden = keys[:_MOST_SETTINGS], keys[_MOST_SETTINGS:]
    table = [["checkpoint", "step", *monitors, "size", "averages", "base", *shown, ""]]
    for row in rows:
        scores = {each["monitor"]: f"{each['value']:.6g}" for each in row["scores"]}
        table.append(
            [
                row["path"].removeprefix(prefix),
                "-" if row["step"] is None else str(row["step"]),
                *(scores.get(monitor, "-") for monitor in monitors),
                format_size(row["size"]),
                ",".join(row["averages"]) or "-",
                row["base"] or "-",
                *(short(row["config"].get(key, "-"), 32) for key in shown),
                _remark(row),
            ]
        )
    print_table(table)
    if hidden:
        print_lines(f"Also different: {first_names(hidden, 10)}. --json has their values.")


def _remark(row: dict[str, Any]) -> str:
    if row["problem"]:
        return str(row["problem"]).removeprefix(printable(f"{row['path']} ")).removeprefix("is ")
    if row["nonfinite"]:
        return "weights not finite"
    if row["diverged_at"] is not None:
        return f"diverged at step {row['diverged_at']}"
    if row["suspect_from"] is not None:
        return f"loss rising from step {row['suspect_from']}"
    if row["is_selected"]:
        return "chosen by select_weights"
    return "a mean of checkpoints" if row["is_average"] else ""
