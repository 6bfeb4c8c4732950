"""`lightning-kit verify`."""

import json
from typing import Any

import click

from lightning_kit.cli.terminal import json_option, printable, trusted_option


@click.command()
@click.argument("path")
@json_option
@trusted_option
def verify(path: str, as_json: bool, trusted: bool) -> None:
    """Check every byte of a file, and of its base file. Weights that went to NaN or inf give exit code 4."""
    from lightning_kit.checkpoint.nonfinite import describe_mark
    from lightning_kit.export import metadata

    base, mark = metadata.verify(path, trusted=trusted)
    report: dict[str, Any] = {"path": path, "whole": True, "base": base}
    if mark is None:
        click.echo(json.dumps(report) if as_json else f"{path} is whole. Base: {base}.")
        return
    advice = f" The last finite checkpoint was {mark.last_finite}." if mark.last_finite else ""
    text = printable(f"{path} is undamaged, but has {describe_mark(mark)}.{advice} Base: {base}.")
    click.echo(json.dumps({**report, "nonfinite": mark.summary()}) if as_json else text)
    raise click.exceptions.Exit(4)
