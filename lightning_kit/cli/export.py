"""`lightning-kit export`."""

from typing import Any

import click

from lightning_kit.cli.terminal import print_lines, trusted_option, weights_option

submodule_option = click.option("--submodule", help="Only this part, with its prefix stripped.")
format_option = click.option(
    "--format",
    type=click.Choice(["safetensors", "peft", "pretrained", "lightning"]),
    help="[default: by OUT's suffix, .safetensors or .ckpt]",
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace whatever is at OUT, and not only an earlier export or mean."
)
nonfinite_option = click.option(
    "--allow-nonfinite", is_flag=True, help="Export weights that went to NaN or inf, too."
)


@click.command()
@click.argument("path")
@click.argument("out")
@weights_option
@submodule_option
@format_option
@overwrite_option
@nonfinite_option
@trusted_option
def export(path: str, out: str, **options: Any) -> None:
    """Write a checkpoint's weights in a format that needs no kit."""
    from lightning_kit.convert.export import export_weights

    export_weights(path, out, **options)
    print_lines(f"Wrote {out}")
