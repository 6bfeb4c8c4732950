"""Checkpoints through torch.distributed.checkpoint, gathered into one file or sharded into a folder.

The strategy's own read overwrites the weights as it goes, before anything can be checked. So the read is
done here, and the backend loads afterwards, as with any other strategy.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import Tensor

from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.checkpoint.sharded_folder import Folder, sharded_key
from lightning_kit.core.names import clean_key, named_tensors
from lightning_kit.core.state import renamed
from lightning_kit.errors import CheckpointError
from lightning_kit.io.archive import load_file
from lightning_kit.io.formats import KEY
from lightning_kit.io.storage import PathLike, local_copy
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.ranks import failing_together


def write(
    trainer: pl.Trainer, checkpoint: Checkpoint, path: PathLike, original: Callable[[PathLike], None]
) -> None:
    # The strategy's state dict has lost the modules' versions, without which they would migrate it on load.
    versions = vars(renamed(trainer.lightning_module.state_dict(), clean_key)).get("_metadata", {})
    state = checkpoint["state_dict"] = renamed(checkpoint["state_dict"], clean_key)
    if not trainer_backend(trainer).saves_shards:
        vars(state)["_metadata"] = versions
        original(path)
        return
    checkpoint[KEY]["module_versions"] = versions
    for which, tensors in checkpoint[KEY].get("averages", {}).get("weights", {}).items():
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor):
                state[sharded_key(which, name)], tensors[name] = tensor, sharded_key(which, name)

    # Written in place, a killed save would leave a mixture of old and new shards.
    target = Path(trainer.strategy.broadcast(os.fspath(path)))
    new, old = (target.with_name(f".{target.name}.{suffix}") for suffix in ("new", "old"))
    if trainer.is_global_zero:
        shutil.rmtree(new, ignore_errors=True)
    original(new)  # It begins with a broadcast from rank zero, and ends once every rank has written.
    if trainer.is_global_zero:
        if target.is_dir() and not target.is_symlink():
            if any(target.iterdir()) and not (target / "meta.pt").exists():
                raise CheckpointError(
                    f"{target} is a folder with other files in it. The checkpoint is in {new}."
                )
            shutil.rmtree(old, ignore_errors=True)
            target.rename(old)
        target.unlink(missing_ok=True)
        new.rename(target)
        shutil.rmtree(old, ignore_errors=True)


def read(trainer: pl.Trainer, path: str, *, trusted: bool) -> Checkpoint:
    """Read a checkpoint without touching the module. From a folder, each rank reads its own shards."""
    import torch.distributed.checkpoint as dcp

    backend = trainer_backend(trainer)
    backend.reshard(trainer.lightning_module)
    with failing_together(trainer), local_copy(path) as local_path:
        if not local_path.is_dir():
            checkpoint: Checkpoint = load_file(
                local_path, path, trusted=trusted, verify=trainer.is_global_zero
            )
            return checkpoint
        folder = Folder(local_path, trusted=trusted)
        folder.verify(trainer.global_rank, trainer.world_size)

    tensors = named_tensors(trainer.lightning_module)
    averages = folder.meta.get(KEY, {}).get("averages", {}).get("weights", {})
    names = {sharded_key(which, name): name for which in averages for name in averages[which]}
    values = folder.blanks("meta")
    for key, blank in values.items():
        # ("state_dict", name) or ("optimizer_0", "state", name, "exp_avg"): laid out as the module's tensor.
        where = folder.index.planner_data[key]
        name = where[1] if where[0] == "state_dict" else where[2]
        own = tensors.get(names.get(name, name))
        if blank is not None and own is not None and backend.layout(own) and own.shape == blank.shape:
            values[key] = torch.empty_like(own, dtype=blank.dtype)
        elif blank is not None:
            values[key] = torch.empty_like(blank, device="cpu")
    wanted = {key: value for key, value in values.items() if value is not None}
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)  # type: ignore[attr-defined]
    dcp.load(wanted, checkpoint_id=local_path, planner=planner, no_dist=True)  # type: ignore[attr-defined]
    return folder.assemble(values)
