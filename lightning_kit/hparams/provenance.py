"""Where a run came from: its Hydra job, its command line and its git commit."""

import shlex
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lightning_kit.hparams.secrets import Secrets

_GIT_TIMEOUT_SECONDS = 10


def hydra_job_config() -> Any:
    """The very config that the running `@hydra.main` function was given, or None.

    Hydra publishes only a copy, which lacks the job's own changes and what its resolvers have cached.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "hydra.core.utils" and "task_cfg" in frame.f_locals:
            return frame.f_locals["task_cfg"]
    return None


def describe_provenance(secrets: Secrets) -> dict[str, Any]:
    provenance: dict[str, Any] = {"command": shlex.join(secrets.mask_arguments(sys.argv))}
    started_in = "."
    if HydraConfig.initialized():
        hydra = HydraConfig.get()
        started_in = hydra.runtime.cwd
        choices = {group: name for group, name in hydra.runtime.choices.items() if group[:6] != "hydra/"}
        # Iterating over the config would resolve the interpolations that the user typed.
        overrides = OmegaConf.to_container(hydra.overrides.task)
        provenance["hydra"] = {
            "overrides": secrets.mask_arguments(cast(list[str], overrides)),
            "choices": choices,
        }
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or sys.prefix).resolve()
    # An installed launcher says nothing of the user's code, and may lie in a package manager's repository.
    is_installed = script.is_relative_to(Path(sys.prefix).resolve())
    if git := (not is_installed and _git_state(script.parent)) or _git_state(Path(started_in)):
        provenance["git"] = git
    return provenance


def _git_state(folder: Path) -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, cwd=folder, capture_output=True, check=True, timeout=_GIT_TIMEOUT_SECONDS
        )
        lines = done.stdout.splitlines()
        commit = next(line for line in lines if line.startswith(b"# branch.oid")).split()[-1].decode()
        return {"commit": commit, "dirty": any(not line.startswith(b"#") for line in lines)}
    return None
