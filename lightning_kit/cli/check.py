"""`lightning-kit check`."""

import os
import subprocess
import sys
import tempfile

import click

# Where the libraries keep their files, which they would otherwise do in the user's home.
_FOLDERS = (
    *("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME"),
    *("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "MPLCONFIGDIR"),
)


def _environment(folder: str) -> dict[str, str]:
    """Without the user's W&B account, and without a SLURM job's ranks, which Lightning would look for."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "SLURM_"))},
        **dict.fromkeys(_FOLDERS, folder),
        "NETRC": os.path.join(folder, "netrc"),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS repeats its results only with this set from the start.
        "OMP_NUM_THREADS": "1",  # On a busy machine, threads that wait for each other are many times slower.
    }


@click.command()
@click.option("--device", default="auto", help="cpu, cuda or cuda:1.  [default: the first GPU, else the CPU]")
@click.option("--only", multiple=True, help="Run the cases whose names contain this. May be repeated.")
@click.option("--verbose", is_flag=True, help="Show tracebacks and the libraries' messages, on stderr.")
def check(device: str, only: tuple[str, ...], verbose: bool) -> None:
    """Try every callback on this machine's GPU or CPU, and print a table for a report.

    It takes a few minutes, needs no network, and leaves no files. A failed case gives exit code 5.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as log:
        # A process of its own has its own environment and working folder, and may crash.
        with subprocess.Popen(
            [sys.executable, "-m", "lightning_kit.selfcheck", device, *only],
            cwd=folder,
            env=_environment(folder),
            stdout=subprocess.PIPE,
            stderr=None if verbose else log,
            encoding="utf-8",
        ) as process:
            for line in process.stdout or ():
                click.echo(line, nl=False)
        if process.returncode not in (0, 5):
            log.seek(0)
            click.echo(b"".join(log.readlines()[-20:]), err=True, nl=False)
    if process.returncode not in (0, 2, 5):
        raise click.ClickException(
            f"The check's process ended early, with code {process.returncode}. --only runs the other cases."
        )
    raise click.exceptions.Exit(process.returncode)
