"""`lightning-kit verify`."""

import json

import click

from lightning_kit.cli.terminal import json_option, trusted_option


@click.command()
@click.argument("path")
@json_option
@trusted_option
def verify(path: str, as_json: bool, trusted: bool) -> None:
    """Check every byte of a file, and of its base file."""
    from lightning_kit.export import metadata

    base = metadata.verify(path, trusted=trusted)
    report = json.dumps({"path": path, "whole": True, "base": base})
    click.echo(report if as_json else f"{path} is whole. Base: {base}.")
