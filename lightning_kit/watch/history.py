"""What WatchCallback wrote to a CSVLogger, read back over all the versions of a run."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from lightning_kit.core.messages import first_names, warn
from lightning_kit.errors import ConfigError

# Step -> (kind, parameter name) -> value.
History: TypeAlias = dict[int, dict[tuple[str, str], float]]

# A logger's prefix ends in a dash.
_KEY = re.compile(r"(?:.*?-)??(grad_norm|update_ratio|nonfinite)/(.+)")


def read_history(source: Path) -> History:
    """Read a metrics.csv, or those beneath a folder. Where the steps start over, the later attempt counts."""
    if not source.exists():
        raise ConfigError(f"{source} does not exist.")
    files = [source] if source.is_file() else sorted(source.rglob("metrics.csv"), key=natural_order)
    if not files:
        raise ConfigError(f"There is no metrics.csv beneath {source}. Train with a CSVLogger to get one.")
    logs = {file: rows for file in files if (rows := _read(file))}
    if not logs:
        raise ConfigError(
            f"{files[-1]} has no grad_norm/ or update_ratio/ values. "
            "Train with WatchCallback for at least log_freq steps."
        )
    runs = dict.fromkeys(re.sub(r"[/\\]version_\d+$", "", str(file.absolute().parent)) for file in logs)
    if len(runs) > 1:
        raise ConfigError(f"{source} holds several runs: {first_names(runs)}. Name one of them.")

    history: History = {}
    for rows in logs.values():
        previous = None
        for step, values in rows:
            if previous is None or step < previous:
                history = {earlier: kept for earlier, kept in history.items() if earlier < step}
            history.setdefault(step, {}).update(values)
            previous = step
    return history


def natural_order(name: object) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def _read(file: Path) -> list[tuple[int, dict[tuple[str, str], float]]]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            return list(_rows(file, csv.reader(text, skipinitialspace=True)))
    except (OSError, ValueError, OverflowError, csv.Error) as error:
        raise ConfigError(f"Cannot read {file}: {error}. Use the file as CSVLogger wrote it.") from error


def _rows(file: Path, lines: Iterator[list[str]]) -> Iterator[tuple[int, dict[tuple[str, str], float]]]:
    filled = ((number, cells) for number, cells in enumerate(lines, 1) if any(cells))
    header = [name.strip() for name in next(filled, (0, ["step"]))[1]]
    if "step" not in header:
        raise ValueError("its first line is not a comma-separated header with a step column")
    step = header.index("step")
    keys = {column: (key[1], key[2]) for column, name in enumerate(header) if (key := _KEY.fullmatch(name))}
    for number, cells in filled:
        if len(cells) < len(header) and next(filled, None) is None:
            warn(f"The last line of {file} is cut short, as a killed run leaves it, and is left out.")
        elif len(cells) != len(header):
            raise ValueError(f"line {number} has {len(cells)} cells, and the header {len(header)}")
        else:
            try:
                if values := {key: float(cells[column]) for column, key in keys.items() if cells[column]}:
                    yield int(float(cells[step])), values
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from error
