"""What the commands share: options, and text that is safe to print."""

import json
from typing import TYPE_CHECKING, Any

import click

from lightning_kit.core.messages import printable
from lightning_kit.errors import without_passwords

if TYPE_CHECKING:
    from lightning_kit.runs.settings import Settings

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
trusted_option = click.option("--trusted", is_flag=True, help="Allow pickled objects, which can run code.")
weights_option = click.option(
    "--weights", help="'training' or an average's name.  [default: what was evaluated]"
)


def print_lines(*lines: str) -> None:
    click.echo("\n".join(map(printable, lines)))


def short(value: object, width: int) -> str:
    """Cut the middle, as paths and class names differ at their ends."""
    text = str(value)
    return text if len(text) <= width else f"{text[: width // 4]}...{text[width // 4 + 3 - width :]}"


def masked_differences(everyone: "list[Settings]") -> list[dict[str, Any]]:
    """The settings in which each checkpoint differs. Lightning stores hyperparameters with their secrets."""
    from lightning_kit.hparams.secrets import Secrets
    from lightning_kit.runs.settings import differing_settings

    secrets = Secrets()
    # A secret that all share may stand within a setting that differs.
    for hyperparameters in {repr(each.hyperparameters): each.hyperparameters for each in everyone}.values():
        secrets.learn(hyperparameters)
    settings = differing_settings(everyone)
    distinct = {repr(each): each for each in settings}
    safe = {text: secrets.mask({"": each})[""] for text, each in distinct.items()}
    return [safe[repr(each)] for each in settings]


def for_json(value: Any) -> Any:
    """JSON has no NaN and no infinities, so they become the texts "NaN", "Infinity" and "-Infinity"."""
    return _without_passwords(json.loads(json.dumps(value), parse_constant=str))


def _without_passwords(value: Any) -> Any:
    if isinstance(value, dict):
        return {without_passwords(key): _without_passwords(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_without_passwords, value))
    return without_passwords(value) if isinstance(value, str) else value


def print_json(value: Any) -> None:
    click.echo(json.dumps(for_json(value), indent=2))


def print_table(rows: list[list[str]]) -> None:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
