"""The record of what a checkpoint or an executable was made with. docs/formats.md defines it."""

import platform
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import BaseModel

from lightning_kit import __version__
from lightning_kit.core.messages import warn
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import validated

FORMAT = 1
MISMATCH_POLICIES = ("warn", "error", "ignore")


class Value(BaseModel):
    """A tensor, a container or a constant among the inputs or the outputs."""

    type: str
    dtype: str | None = None
    shape: list[int | str] | None = None
    items: dict[str, "Value"] | None = None
    value: bool | int | float | str | None = None
    unread: bool = False


class Input(Value):
    """An argument of `forward`: its place in the signature, and whether the example gave it by keyword."""

    position: int | None = None
    keyword: bool = False


class Bounds(BaseModel):
    min: int
    max: int | None = None


class OptimizerSettings(BaseModel):
    type: str
    groups: list[dict[str, Any]]


class Record(BaseModel):
    format: int
    purpose: Literal["training", "inference"]
    versions: dict[str, str]
    model: str
    submodule: str | None = None
    weights: str | None = None
    inputs: dict[str, Input] | None = None
    outputs: Value | None = None
    sizes: dict[str, Bounds] = {}
    step: int | None = None
    epoch: int | None = None
    diverged_at: int | None = None
    options: dict[str, Any] = {}
    machine: dict[str, Any] = {}
    optimizers: list[OptimizerSettings] = []
    seed: int
    rng: list[dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        """Primitives only. Every field of the record is there; an input has those that apply to it."""
        values = self.model_dump(include={"inputs", "outputs"}, exclude_defaults=True)
        return self.model_dump() | values


def parse_record(saved: Any, path: object) -> Record:
    return validated(Record, saved, FORMAT, path)


def current_versions() -> dict[str, str]:
    return {
        "lightning_kit": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def compare(
    record: Record, path: object, on_mismatch: str, versions: Mapping[str, str], options: Mapping[str, Any]
) -> None:
    """Report, in one table, the given versions and options that differ from the record's."""
    rows = [
        (name, record.versions[name], version)
        for name, version in versions.items()
        if record.versions.get(name, version).split(".")[:2] != version.split(".")[:2]
    ]
    rows += [
        (name, str(record.options[name]), str(value))
        for name, value in options.items()
        if record.options.get(name, value) != value
    ]
    if not rows or on_mismatch == "ignore":
        return
    rows.insert(0, ("", "saved", "current"))
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    table = "\n".join(f"  {name:{widths[0]}}  {saved:{widths[1]}}  {now}" for name, saved, now in rows)
    message = f"{path} was made with another set-up, so results may differ:\n{table}\n"
    if on_mismatch == "error":
        raise CheckpointError(f"{message}Match the saved values, or pass on_mismatch='warn' to go on.")
    warn(f"{message}Match the saved values, or pass on_mismatch='ignore' to silence this.")
