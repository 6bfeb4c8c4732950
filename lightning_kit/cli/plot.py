"""`lightning-kit plot`."""

import click


@click.command()
@click.argument("run_dir")
@click.option("--out", help="The picture to write.  [default: a PNG in RUN_DIR]")
def plot(run_dir: str, out: str | None) -> None:
    """Draw WatchCallback's norms and update ratios from a CSV log."""
    from lightning_kit.watch.plot import plot_run

    click.echo(f"Wrote {plot_run(run_dir, out)}")
