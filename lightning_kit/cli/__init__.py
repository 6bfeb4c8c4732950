"""The `lightning-kit` command. Each subcommand imports torch itself, so that `--help` answers at once."""

import json
import warnings
from typing import Any

import click

from lightning_kit import __version__
from lightning_kit.core.log import first_names, format_size
from lightning_kit.errors import BaseMismatchError, ConfigError, LightningKitError

_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_trusted = click.option("--trusted", is_flag=True, help="Allow pickled objects, which can run code.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one.
        except (LightningKitError, OSError, ImportError) as error:
            click.echo(f"Error: {_printable(str(error))}", err=True)
            ctx.exit(
                2 if isinstance(error, ConfigError) else 3 if isinstance(error, BaseMismatchError) else 1
            )


@click.group(cls=_Commands)
@click.version_option(__version__)
def main() -> None:
    """Look inside checkpoints, check them, and get the weights out.

    Exit codes: 0 done, 1 a file is missing or damaged, 2 wrong arguments, 3 the base cannot be had.
    """


@main.command()
@click.argument("path")
@_as_json
@_trusted
def inspect(path: str, as_json: bool, trusted: bool) -> None:
    """Describe a checkpoint or an executable."""
    from lightning_kit.core.plain import to_plain
    from lightning_kit.export.metadata import read_metadata

    facts = read_metadata(path, trusted=trusted)
    facts.pop("rng", None)
    if as_json:
        click.echo(json.dumps(facts, indent=2, default=to_plain))
        return
    if "sizes" in facts:
        omitted = facts["omitted"]
        total = f"{len(omitted)} tensors, {format_size(facts.pop('base_size'))}"
        facts["omitted"] = f"{total} ({first_names(omitted)})" if omitted else "nothing"
        facts["sizes"] = {name: format_size(size) for name, size in facts["sizes"].items()}
        facts["averages"] = {name: f"{count} updates" for name, count in facts["averages"].items()}
        first = ("step", "epoch", "sizes", "omitted", "base_file", "evaluated", "averages")
        facts = {**dict.fromkeys(first), **facts, "config": facts.pop("config")}
    _print_tree({key: value for key, value in facts.items() if value not in (None, {}, [])})


@main.command()
@click.argument("path")
@_as_json
@_trusted
def verify(path: str, as_json: bool, trusted: bool) -> None:
    """Check every byte of a file, and of its base file."""
    from lightning_kit.export import metadata

    base = metadata.verify(path, trusted=trusted)
    report = json.dumps({"path": path, "whole": True, "base": base})
    click.echo(report if as_json else f"{path} is whole. Base: {base}.")


@main.command()
@click.argument("path")
@click.argument("out")
@click.option("--weights", help="'training' or an average's name.  [default: what was evaluated]")
@click.option("--submodule", help="Only this part, with its prefix stripped.")
@click.option(
    "--format",
    type=click.Choice(["safetensors", "peft", "lightning"]),
    default="safetensors",
    show_default=True,
)
@_trusted
def export(path: str, out: str, **options: Any) -> None:
    """Write a checkpoint's weights in a format that needs no kit."""
    from lightning_kit.checkpoint.convert import export_weights

    export_weights(path, out, **options)
    click.echo(f"Wrote {out}")


@main.command()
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


@main.command()
@click.argument("run_dir")
@click.option("--out", help="The picture to write.  [default: a PNG in RUN_DIR]")
def plot(run_dir: str, out: str | None) -> None:
    """Draw WatchCallback's norms and update ratios from a CSV log."""
    from lightning_kit.watch.plot import plot_run

    click.echo(f"Wrote {plot_run(run_dir, out)}")


def _print_tree(tree: dict[Any, Any], indent: str = "") -> None:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            click.echo(_printable(f"{indent}{key}:"))
            _print_tree(value, f"{indent}  ")
        else:
            click.echo(_printable(f"{indent}{key}: {value}"))


def _printable(text: str) -> str:
    """Escape control characters: text from a file must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
