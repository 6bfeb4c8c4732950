"""Hydra config groups, found through `pkg://lightning_kit.configs`, and the resolvers that they use.

Hydra imports this package when it searches it, so an app has nothing to register.
"""

import os
import re
import uuid
from pathlib import Path

import xxhash
from omegaconf import ListConfig, OmegaConf

from lightning_kit.core.versions import provide_override_dirname, register_resolver
from lightning_kit.errors import ConfigError
from lightning_kit.hparams.secrets import Secrets
from lightning_kit.io.storage import atomic_write

_STARTED = "LIGHTNING_KIT_RUN_STARTED"


def _run_name(name: object) -> str | None:
    if isinstance(name, float):  # 1.10 and 1.1 would continue each other.
        raise ConfigError(
            f"run_name was read as the number {name}, so 1.10 and 1.1 would continue each other. "
            "Quote it, as in 'run_name=\"1.10\"'."
        )
    return None if name in (None, "", "None") else str(name)


def _run_folder(name: object, now: str) -> str:
    """The run's name, or else the time at which the first process began: those that DDP starts inherit it."""
    if folder := _run_name(name):
        return folder
    if os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ[_STARTED] = now
    return os.environ.get(_STARTED, now)


def _run_id(folder: str | None) -> str | None:
    """An id that lasts as long as the folder. With the name as id, W&B would join unrelated runs."""
    from pytorch_lightning.utilities import rank_zero_only

    if folder is None:  # `--cfg job --resolve` runs no job.
        return None
    path = Path(folder, "run_id.txt")
    if rank_zero_only.rank == 0 and not path.exists():  # type: ignore[attr-defined]
        with atomic_write(path) as file:
            file.write(uuid.uuid4().hex[:12].encode())
    return path.read_text("utf-8-sig").strip() if path.exists() else None


def _run_resume(name: object) -> str | None:
    """Only a named run is continued, and an older wandb warns of the flag when it is offline."""
    return "allow" if _run_name(name) else None


def _package(trainer: object) -> str:
    """That of the Trainer's class, which would not take the other one's `ModelCheckpoint` for its own."""
    return "lightning.pytorch" if str(trainer).startswith("lightning.") else "pytorch_lightning"


def _digest(overrides: str) -> str:
    """Without their secrets: a log shows this digest and all the rest, which would let a guess be checked."""
    masked = Secrets().mask_arguments(overrides.split(","))
    return xxhash.xxh32_hexdigest(",".join(masked).encode())


def _job_name(overrides: ListConfig) -> str:
    """Overrides without their secrets, as a folder's name that needs no quotes in a shell or an override."""
    typed = map(str, OmegaConf.to_container(overrides) or ())  # Iterating would resolve interpolations.
    shown = Secrets().mask_arguments([each for each in typed if not each.startswith("run_name=")])
    words = (re.sub(r"[^A-Za-z0-9.-]+", "_", re.sub(r"=.*/(?=.)", "=", each)).strip("_") for each in shown)
    return "+".join(words)[:120]


provide_override_dirname()
for _resolver in (_run_name, _run_folder, _run_id, _run_resume, _package, _digest, _job_name):
    register_resolver(f"lightning_kit.{_resolver.__name__[1:]}", _resolver)
