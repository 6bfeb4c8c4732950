"""`lightning-kit import`."""

import click

from lightning_kit.cli.export import overwrite_option
from lightning_kit.cli.terminal import trusted_option


@click.command("import")
@click.argument("path")
@click.argument("out")
@overwrite_option
@trusted_option
def import_(path: str, out: str, overwrite: bool, trusted: bool) -> None:
    """Take over another library's average, to resume with EMACallback."""
    from lightning_kit.importing.rewrite import import_checkpoint

    import_checkpoint(path, out, overwrite=overwrite, trusted=trusted)
