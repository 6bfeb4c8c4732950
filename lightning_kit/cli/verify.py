"""`lightning-kit verify`."""

import json
from typing import Any

import click

from lightning_kit.cli.terminal import for_json, json_option, print_lines, trusted_option


@click.command()
@click.argument("path")
@json_option
@trusted_option
def verify(path: str, as_json: bool, trusted: bool) -> None:
    """Check every byte of a file, and of its base file. Weights that went to NaN or inf give exit code 4."""
    from lightning_kit.checkpoint.sections import describe_mark
    from lightning_kit.executable import metadata

    base, mark, has_checksums = metadata.verify(path, trusted=trusted)
    report: dict[str, Any] = {"path": path, "whole": True, "base": base}
    text = f"{path} is {'undamaged' if mark else 'whole'}"
    if not has_checksums:
        report["checksums"] = False
        text = f"{path} can be read (it has no checksums, so a changed value would not show)"
    if mark:
        report["nonfinite"] = mark.summary()
        text += f", but has {describe_mark(mark)}"
        if mark.last_finite:
            text += f". The last finite checkpoint was {mark.last_finite}"
    if as_json:
        click.echo(json.dumps(for_json(report)))
    else:
        print_lines(f"{text}. Base: {base}.")
    if mark:
        raise click.exceptions.Exit(4)
