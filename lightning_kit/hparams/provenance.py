"""Where a run came from: its Hydra job, its command line and its git commit."""

import gc
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn
from omegaconf import OmegaConf

from lightning_kit.core.messages import warn
from lightning_kit.hparams.secrets import Secrets

_GIT_TIMEOUT_SECONDS = 10


def hydra_job_config() -> Any:
    """The very config that the running `@hydra.main` function was given, or None.

    Hydra publishes only a copy, which lacks the job's own changes and what its resolvers have cached. The
    original is in the job's `JobReturn`, which Hydra hands out only at the end, and `gc.freeze` hides.
    """
    if not HydraConfig.initialized() or OmegaConf.is_missing(HydraConfig.get().runtime, "output_dir"):
        return None
    published: Any = HydraConfig.get()
    for job in gc.get_referrers(JobReturn):
        # Each job makes this text anew and its copies share it, so `is` tells apart two jobs in one folder.
        settings = job.hydra_cfg if type(job) is JobReturn else None
        if settings is not None and settings.hydra.runtime.output_dir is published.runtime.output_dir:
            return job.cfg
    warn(
        "HparamLogger logs Hydra's config without the job's own changes, "
        "which gc.freeze() can hide. Pass it: HparamLogger(config)."
    )
    composed = published._get_parent()
    return OmegaConf.masked_copy(composed, [key for key in composed if key != "hydra"])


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
