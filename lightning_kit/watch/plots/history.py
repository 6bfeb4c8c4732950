"""What a watched run wrote to a CSVLogger, read back over all its versions."""

import csv
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from lightning_kit.core.arguments import suggest
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.metric_names import with_suffix
from lightning_kit.errors import ConfigError

Key: TypeAlias = tuple[str, str]  # A kind of value, and the name of a tensor, a module or a loss.
Steps: TypeAlias = dict[int, dict[Key, float]]
_Rows: TypeAlias = list[tuple[int, dict[Key, float]]]

TOTAL = ("grad_norm", "total")
_SKIPPED = ("guard", "skipped")
_DIVERGED = ("guard", "diverged_at")
_ROLLBACKS = ("guard", "rollbacks")
# A logger's prefix ends in a dash.
_KEY = re.compile(
    r"(?:.*?-)??(grad_norm|param_norm|update_ratio|nonfinite|activation_(?:rms|max|zeros)|model_order"
    r"|guard(?=/(?:skipped|diverged_at|rollbacks)$))/(.+)"
)
# Evaluation counts its batches on an axis of its own, and a test is no part of training.
_NOT_ON_THE_AXIS = re.compile(r"(?<![a-z])(test|e?val.*_step([/_]|$))", re.IGNORECASE)


class Divergence(NamedTuple):
    began: int
    noticed: int
    rolled_back: bool


class History(Steps):
    """The watched steps, and what else the log holds."""

    def __init__(self) -> None:
        self.order: list[str] = []  # Trainable parameters and modules. An older release recorded none.
        self.losses: dict[str, dict[int, float]] = {}
        self.compared: dict[str, list[str]] = {}  # A loss, and the same on other weights.
        self.skipped: list[int] = []
        self.divergences: list[Divergence] = []


def order_key(index: int, name: str) -> str:
    """CSVLogger sorts its columns. So a name's place in the model is the heading of one that stays empty."""
    return f"model_order/{index}/{name}"


def read_history(source: Path, losses: Collection[str] = ()) -> History:
    """Read a metrics.csv, or those beneath a folder. `losses` are columns: by default, those so called."""
    if not source.exists():
        raise ConfigError(f"{source} does not exist.")
    files = [source] if source.is_file() else sorted(source.rglob("metrics.csv"), key=natural_order)
    if not files:
        raise ConfigError(f"There is no metrics.csv beneath {source}. Train with a CSVLogger to get one.")
    tables = {file: _read(file, losses) for file in files}
    logged = {file: set().union(*(values for _, values in rows)) for file, (_, rows) in tables.items()}
    keys = set().union(*logged.values())
    watched = {key for key in keys if key[0] not in ("loss", "guard")}
    compared = _compared({name for header, _ in tables.values() for name in header})
    compared = {name: others for name, others in compared.items() if ("loss", name) in keys}
    # The two curves of a comparison, or a divergence, are worth a picture even if nothing was watched.
    of_fits = watched or {("loss", name) for name in compared} or keys & {_DIVERGED}
    if not of_fits:
        raise ConfigError(
            f"{files[-1]} has no grad_norm/, update_ratio/ or activation_rms/ values. "
            "Train with WatchCallback for at least log_freq steps."
        )
    runs = dict.fromkeys(_run_of(file) for file in files if logged[file] & of_fits)
    if len(runs) > 1:
        raise ConfigError(f"{source} holds several runs: {first_names(runs)}. Name one of them.")
    # A version that only evaluated starts at step 0, and replaces nothing.
    fits = [tables[file] for file in files if _run_of(file) in runs and logged[file] & {*of_fits, _SKIPPED}]
    columns = [name for header, _ in fits for name in header]
    for name in set(losses).difference(columns):
        others = [column for column in columns if not _KEY.fullmatch(column)]
        raise ConfigError(f"{source} has no column {name!r}. {suggest(name, others)}")

    history = History()
    history.update(_joined((rows for _, rows in fits), watched))
    recorded = filter(None, (re.search(r"model_order/(\d+)/(.+)", name) for name in columns))
    indices = {match[2]: int(match[1]) for match in recorded}
    history.order = sorted(indices, key=indices.__getitem__)
    for key in sorted(key for key in keys if key[0] == "loss"):
        if joined := _joined((rows for _, rows in fits), {key}):
            history.losses[key[1]] = {step: values[key] for step, values in joined.items()}
    history.compared = compared
    rises = _joined((list(_rises(rows)) for _, rows in fits), {_SKIPPED})
    history.skipped = [step for step, values in rises.items() if values[_SKIPPED] > 0]
    # Each fit logs its count of skipped steps as it starts, which drops the events that a resume has left.
    events = _joined((rows for _, rows in fits), {_SKIPPED, _DIVERGED, _ROLLBACKS})
    history.divergences = [
        Divergence(int(values[_DIVERGED]), step, _ROLLBACKS in values)
        for step, values in events.items()
        if _DIVERGED in values
    ]
    return history


def natural_order(name: object) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", str(name)))]


def layers(steps: Steps, order: Iterable[str]) -> tuple[list[str], list[str]]:
    """The parameters and the modules of a run, in the model's order as far as it is known."""
    names = defaultdict(set)
    for kind, name in set().union(*steps.values()) - {TOTAL}:
        names[kind.startswith("activation_")].add(name)
    indices = {name: index for index, name in enumerate(order)}

    def in_order(found: set[str]) -> list[str]:
        return sorted(found, key=lambda name: (indices.get(name, len(indices)), natural_order(name)))

    return in_order(names[False] | (indices.keys() - names[True])), in_order(names[True])


def _compared(columns: Collection[str]) -> dict[str, list[str]]:
    """For each column that has them, those that `EMACallback(compare=True)` logged beside it."""
    averages = sorted(name.removesuffix("/decay") for name in columns if name.endswith("/decay"))
    beside = {name: [with_suffix(name, weights) for weights in ("training", *averages)] for name in columns}
    found = {name: [each for each in others if each in columns] for name, others in beside.items()}
    return {name: others for name, others in found.items() if others}


def _run_of(file: Path) -> str:
    return re.sub(r"[/\\]version_\d+$", "", str(file.absolute().parent))


def _joined(versions: Iterable[_Rows], keys: set[Key]) -> Steps:
    """Where the steps of these keys start over, the later attempt counts."""
    steps: Steps = {}
    for rows in versions:
        previous = None
        for step, row in rows:
            if values := {key: value for key, value in row.items() if key in keys}:
                if previous is None or step < previous:
                    steps = {earlier: kept for earlier, kept in steps.items() if earlier < step}
                steps.setdefault(step, {}).update(values)
                previous = step
    return steps


def _rises(rows: _Rows) -> Iterator[tuple[int, dict[Key, float]]]:
    """A fit logs its running count of skipped steps as it starts, and again at each one."""
    counts = [(step, row[_SKIPPED]) for step, row in rows if _SKIPPED in row]
    rises: dict[int, float] = {}
    for (last_step, last_count), (step, count) in zip(counts[:1] + counts, counts, strict=False):
        earlier = rises.get(step, 0) if step == last_step else 0
        rises[step] = earlier + (step >= last_step and count > last_count)
        yield step, {_SKIPPED: rises[step]}


def _read(file: Path, losses: Collection[str]) -> tuple[list[str], _Rows]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            lines = enumerate(text, 1)
            header, delimiter = _header(line for _, line in lines)
            return header, list(_rows(file, lines, header, delimiter, losses))
    except (OSError, ValueError, OverflowError, csv.Error) as error:
        raise ConfigError(f"Cannot read {file}: {error}. Use the file as CSVLogger wrote it.") from error


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _header(lines: Iterable[str]) -> tuple[list[str], str]:
    """The first line with a step column. A spreadsheet may have changed the delimiter, and added a title."""
    is_empty = True
    for line in filter(str.strip, lines):
        is_empty = False
        for delimiter in filter(line.__contains__, ",;\t"):
            cells = _cells(line, delimiter)
            if "step" in cells:
                return cells, delimiter
    if not is_empty:
        raise ValueError("it has no header with a step column, between commas, semicolons or tabs")
    return ["step"], ","


def _key(column: str, losses: Collection[str]) -> Key | None:
    if match := _KEY.fullmatch(column):
        return None if match[1] in ("param_norm", "model_order") else (match[1], match[2])
    is_loss = column in losses if losses else "loss" in column.lower() and not _NOT_ON_THE_AXIS.search(column)
    return ("loss", column) if is_loss else None


def _rows(
    file: Path, lines: Iterable[tuple[int, str]], header: list[str], delimiter: str, losses: Collection[str]
) -> Iterator[tuple[int, dict[Key, float]]]:
    def read(cell: str) -> float:  # Where commas do not part the cells, they may be decimal.
        return float(cell if delimiter == "," else cell.replace(",", "."))

    split = ((number, _cells(line, delimiter)) for number, line in lines)
    filled = ((number, cells) for number, cells in split if any(cells))
    step = header.index("step")
    compared = _compared(set(header))
    losses = [*losses, *(other for name in losses for other in compared.get(name, ()))]
    keys = {column: key for column, key in enumerate(_key(name, losses) for name in header) if key}
    for number, cells in filled:
        if len(cells) < len(header) and next(filled, None) is None:
            warn(f"The last line of {file} is cut short, as a killed run leaves it, and is left out.")
        elif len(cells) != len(header):
            raise ValueError(f"line {number} has {len(cells)} cells, and the header {len(header)}")
        else:
            try:
                if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cells[step]):
                    raise ValueError(f"step {cells[step]} may have a thousands separator")
                if values := {key: read(cells[column]) for column, key in keys.items() if cells[column]}:
                    yield int(read(cells[step])), values
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from error
