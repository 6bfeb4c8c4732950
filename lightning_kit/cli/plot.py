"""`lightning-kit plot`."""

from pathlib import Path

import click

from lightning_kit.cli.terminal import json_option, print_json, print_lines


@click.command()
@click.argument("run_dir")
@click.option("--out", help="The picture to write.  [default: a PNG in RUN_DIR]")
@click.option("--loss", multiple=True, help="A column to draw as the loss.  [default: those with 'loss']")
@json_option
def plot(run_dir: str, out: str | None, loss: tuple[str, ...], as_json: bool) -> None:
    """Draw WatchCallback's CSV log. With --json, also report the layers that need a look."""
    from lightning_kit.watch.plots.history import read_history
    from lightning_kit.watch.plots.picture import plot_run
    from lightning_kit.watch.plots.report import report

    history = read_history(Path(run_dir).expanduser(), loss)
    picture = plot_run(run_dir, out, history)
    if as_json:
        print_json({"picture": str(picture), **report(history)})
    else:
        print_lines(f"Wrote {picture}")
