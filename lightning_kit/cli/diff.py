"""`lightning-kit diff`."""

from typing import Any

import click

from lightning_kit.cli.terminal import (
    json_option,
    masked_differences,
    print_json,
    print_lines,
    print_table,
    short,
    trusted_option,
    weights_option,
)
from lightning_kit.core.messages import first_names

_LISTS = {
    "added": "Added",
    "removed": "Removed",
    "different_base": "Different frozen weights",
    "unmeasured": "Changed, but not measured",
}


@click.command()
@click.argument("a")
@click.argument("b")
@weights_option
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="How many layers to show.")
@json_option
@trusted_option
def diff(a: str, b: str, weights: str | None, top: int, as_json: bool, trusted: bool) -> None:
    """Show what changed from checkpoint A to B: settings, tensors, and the layers that moved most."""
    from lightning_kit.runs.compare import compare_weights
    from lightning_kit.runs.file_weights import FileWeights
    from lightning_kit.runs.settings import Settings

    files = [FileWeights(path, weights, trusted=trusted) for path in (a, b)]
    old, new = masked_differences([Settings.of(each.reader.checkpoint, each.path) for each in files])
    config = {key: {n: side[key] for n, side in (("a", old), ("b", new)) if key in side} for key in old | new}
    report = {"a": a, "b": b, "config": config, **compare_weights(*files)}
    if as_json:
        print_json(report)
    else:
        _print_report(report, top)


def _print_report(report: dict[str, Any], top: int) -> None:
    lines = ["Config:"] if report["config"] else []
    for key, sides in report["config"].items():
        lines.append(f"  {key}: {' -> '.join(short(sides.get(side, '(absent)'), 200) for side in 'ab')}")
    lines += [f"{title}: {first_names(report[key], top)}" for key, title in _LISTS.items() if report[key]]
    if reshaped := [f"{key} {old} -> {new}" for key, (old, new) in report["reshaped"].items()]:
        lines.append(f"Another shape: {first_names(reshaped, top)}")
    lines.append(f"Unchanged: {report['unchanged']} tensors")
    print_lines(*lines)
    if moved := report["moved"]:
        click.echo(f"Layers that moved most ({len(moved[:top])} of {len(moved)}):")
        header = ["layer", "relative", "distance", "norm"]
        rows = [[f"  {row['layer']}", *(f"{row[key]:.3g}" for key in header[1:])] for row in moved[:top]]
        print_table([["  layer", *header[1:]], *rows])
