"""The `lightning-kit` command. Each subcommand imports torch itself, so that `--help` answers at once."""

import io
import platform
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

import click

from lightning_kit import __version__
from lightning_kit.cli.average import average
from lightning_kit.cli.check import check
from lightning_kit.cli.diff import diff
from lightning_kit.cli.export import export
from lightning_kit.cli.import_ import import_
from lightning_kit.cli.inspect import inspect
from lightning_kit.cli.ls import ls
from lightning_kit.cli.plot import plot
from lightning_kit.cli.posthoc import posthoc
from lightning_kit.cli.verify import verify
from lightning_kit.core.messages import printable
from lightning_kit.errors import BaseMismatchError, ConfigError, LightningKitError, without_passwords

_EXIT_CODES = {ConfigError: 2, BaseMismatchError: 3}
_LIBRARIES = (
    *("torch", "pytorch-lightning", "lightning", "hydra-core", "omegaconf", "wandb", "numpy", "fsspec"),
    *(
        "safetensors",
        "pydantic",
        "deepspeed",
        "transformers",
        "diffusers",
        "peft",
        "onnxscript",
        "onnxruntime",
    ),
)


def _show_versions(ctx: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if not is_asked:
        return
    click.echo(f"lightning-kit, version {__version__}")
    click.echo(f"Python {platform.python_version()} on {platform.platform()}")
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            click.echo(f"{name} {metadata.version(name)}")
    ctx.exit()


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


@contextmanager
def _printing_errors() -> Iterator[None]:
    """Every way in which a command fails is printed without the credentials of URLs."""
    try:
        yield
    except click.ClickException as error:  # It may quote an argument.
        error.message = without_passwords(error.message)  # type: ignore[misc]
        raise
    except (BrokenPipeError, click.exceptions.Exit):
        raise  # click ends quietly on these.
    except (LightningKitError, OSError, ImportError) as error:
        for line in (f"Error: {error}", *getattr(error, "__notes__", ())):
            click.echo(printable(line), err=True)
        code = next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), 1)
        raise click.exceptions.Exit(code) from error
    except Exception as error:  # Such as a storage library's own, which names the URL.
        report = traceback.format_exc()
        if without_passwords(report) == report:
            raise
        click.echo(without_passwords(report), err=True, nl=False)
        raise click.exceptions.Exit(1) from error


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected on Windows, it has 256 characters.
            sys.stdout.reconfigure(errors="backslashreplace")
        with _printing_errors(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return super().invoke(ctx)


@click.group(
    cls=_Commands, commands=[inspect, verify, ls, diff, average, export, import_, posthoc, plot, check]
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_versions,
    help="Show the versions that a bug report needs, and exit.",
)
def main() -> None:
    """Look inside checkpoints, check and compare them, and get the weights out.

    Exit codes: 0 done, 1 a file is missing or damaged, 2 wrong arguments, 3 the base cannot be had,
    4 `verify` found weights that are not finite, 5 a case of `check` failed.
    """
