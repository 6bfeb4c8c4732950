"""`lightning-kit posthoc`."""

from typing import Any

import click

from lightning_kit.cli.export import format_option, nonfinite_option, overwrite_option, submodule_option
from lightning_kit.cli.terminal import print_lines, trusted_option


@click.command()
@click.argument("dirpath")
@click.argument("out")
@click.option("--sigma-rel", type=float, help="The average's width, relative to the run.")
@click.option("--decay", type=float, help="In place of --sigma-rel: the decay of a classic average.")
@click.option("--step", type=int, help="The step at which the average ends.  [default: the last]")
@submodule_option
@format_option
@overwrite_option
@click.option(
    "--checkpoint",
    help="One of the run, for all that is not averaged.  [default: none for safetensors; for other formats, "
    "looked for in and beneath the folder that holds DIRPATH]",
)
@nonfinite_option
@trusted_option
def posthoc(dirpath: str, out: str, **options: Any) -> None:
    """Make an average of any width from snapshots, and write it as `export` does."""
    from lightning_kit.convert.posthoc import export_posthoc

    export_posthoc(dirpath, out, **options)
    print_lines(f"Wrote {out}")
