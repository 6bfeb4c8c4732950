"""`lightning-kit posthoc`."""

import click


@click.command()
@click.argument("dirpath")
@click.argument("out")
@click.option("--sigma-rel", type=float, required=True, help="The average's width, relative to the run.")
@click.option("--step", type=int, help="The step at which the average ends.  [default: the last]")
def posthoc(dirpath: str, out: str, sigma_rel: float, step: int | None) -> None:
    """Make an average of any width from snapshots, as safetensors."""
    from lightning_kit.checkpoint.convert import write_safetensors
    from lightning_kit.ema.snapshots import reconstruct_ema

    write_safetensors(reconstruct_ema(dirpath, sigma_rel, step=step), out)
    click.echo(f"Wrote {out}")
