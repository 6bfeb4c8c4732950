"""Checkpoints through torch.distributed.checkpoint, gathered into one file or sharded into a folder.

The strategy's own read overwrites the weights as it goes, before anything can be checked. So the read is
done here, and the backend loads afterwards, as with any other strategy.
"""

import os
import pickle
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import Tensor

from lightning_kit.checkpoint.formats import last_written, open_checkpoint, set_aside
from lightning_kit.checkpoint.formats.dcp_folder import (
    INDEX_FILE,
    INDEX_KEY,
    META_FILE,
    DcpFolder,
    read_index,
)
from lightning_kit.checkpoint.formats.rank_files import sharded_key
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.names import clean_key, named_tensors
from lightning_kit.core.state import renamed
from lightning_kit.errors import CheckpointError
from lightning_kit.io.formats import KEY
from lightning_kit.io.storage import (
    PathLike,
    copy_permissions,
    discard,
    is_local,
    kind_of,
    locate,
    make_folder,
    names_in,
    old_name,
    upload,
)
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.ranks import failing_together, on_rank_zero
from lightning_kit.trainer.wrapping import overridden

_SAVED = re.compile(r".*\.(distcp|metadata)|averages-\d+\.pt|meta\.pt|latest|checkpoint|zero_to_fp32\.py")


def write(
    trainer: pl.Trainer, checkpoint: Checkpoint, path: PathLike, original: Callable[[PathLike], None]
) -> None:
    # The strategy's state dict has lost the modules' versions, without which they would migrate it on load.
    backend = trainer_backend(trainer)
    versions = vars(renamed(backend.state_dict(trainer.lightning_module), clean_key)).get("_metadata", {})
    state = checkpoint["state_dict"] = renamed(checkpoint["state_dict"], clean_key)
    path = trainer.strategy.broadcast(os.fspath(path))
    if not backend.saves_shards:
        vars(state)["_metadata"] = versions
        _write_gathered(trainer, checkpoint, str(path), original)
        return
    checkpoint[KEY]["module_versions"] = versions
    for which, tensors in checkpoint[KEY].get("averages", {}).get("weights", {}).items():
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor):
                state[sharded_key(which, name)], tensors[name] = tensor, sharded_key(which, name)
    if is_local(path):
        write_folder(trainer, Path(path), original)
    else:
        _upload_folder(trainer, checkpoint, str(path), original)


def _write_gathered(
    trainer: pl.Trainer, checkpoint: Checkpoint, path: str, original: Callable[[PathLike], None]
) -> None:
    """The strategy would delete a folder of that name before it writes the file."""
    on_rank_zero(trainer, partial(_make_room, path, "file"))
    if is_local(path):
        original(path)
    elif trainer.is_global_zero:  # The strategy would take the URL for a relative path.
        trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path)
    if trainer.is_global_zero and kind_of(path) == "file":
        discard(old_name(path))


def write_folder(trainer: pl.Trainer, target: Path, original: Callable[[PathLike], None]) -> None:
    """Written in place, a killed save would leave a mixture of old and new shards."""
    new, old = target.with_name(f".{target.name}.new"), Path(old_name(target.as_posix()))
    if trainer.is_global_zero:
        shutil.rmtree(new, ignore_errors=True)
        if target.is_dir():
            new.mkdir(0o700, exist_ok=True)  # Private until it has the permissions of the old one.
    original(new)  # It begins with a broadcast from rank zero, and ends once every rank has written.
    if trainer.is_global_zero:
        if target.is_dir() and not target.is_symlink():
            if any(target.iterdir()) and not last_written(target.as_posix()):
                raise CheckpointError(
                    f"{target} is a folder with other files in it. The checkpoint is in {new}."
                )
            copy_permissions(target, new)
            _remove_old(old, target)
            shutil.move(target, old)  # It copies on a mount that renames no folders.
        elif target.is_file() and not target.is_symlink():
            set_aside(target.as_posix())
        target.unlink(missing_ok=True)
        shutil.move(new, target)
        _remove_old(old, target)


def _remove_old(old: Path, target: Path) -> None:
    """What the user has put beside the shards, such as a tokenizer, stays."""
    for entry in old.iterdir() if old.is_dir() else ():
        if not (_SAVED.fullmatch(entry.name) or (target / entry.name).exists()):
            shutil.move(entry, target / entry.name)
    discard(old)


def _upload_folder(
    trainer: pl.Trainer, checkpoint: Checkpoint, url: str, original: Callable[[PathLike], None]
) -> None:
    """No bucket renames a folder. So each save's files have new names, and count once meta.pt names them."""
    prefix = trainer.strategy.broadcast(uuid.uuid4().hex[:12])
    staged = Path(trainer.strategy.broadcast(tempfile.gettempdir()), f"lightning_kit-{prefix}")
    checkpoint[INDEX_KEY] = prefix + INDEX_FILE
    try:
        on_rank_zero(trainer, partial(_make_room, url, "directory"))
        original(staged)
        with failing_together(trainer):
            for shard in staged.glob(f"__{trainer.global_rank}_*.distcp"):
                upload(shard, f"{url}/{prefix}{shard.name}")
        on_rank_zero(trainer, partial(_finish_upload, staged, url, prefix))
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _make_room(path: str, kind: str) -> None:
    """A checkpoint of the other kind stays whole, aside, until its replacement is there."""
    if kind_of(path) not in (kind, None):
        set_aside(path)
    if kind == "directory":
        make_folder(path)


def _finish_upload(staged: Path, url: str, prefix: str) -> None:
    (filesystem, inner), names = locate(url), names_in(url)
    index = read_index(staged / INDEX_FILE, url, trusted=True)
    for piece in index.storage_data.values():
        piece.relative_path = prefix + piece.relative_path
    if missing := {piece.relative_path for piece in index.storage_data.values()}.difference(names):
        raise CheckpointError(f"{url} is incomplete: {min(missing)} did not arrive. Save it again.")
    (staged / INDEX_FILE).write_bytes(pickle.dumps(index))
    stale = [n for n in names if n.endswith((".distcp", INDEX_FILE)) and not n.startswith((prefix, "."))]
    # Other readers know only .metadata, and must not pair the previous one with the new meta.pt.
    if INDEX_FILE in names and any(name.endswith(INDEX_FILE) for name in stale):
        filesystem.rm_file(f"{inner}/{INDEX_FILE}")
    for source, name in ((INDEX_FILE, prefix + INDEX_FILE), (META_FILE, META_FILE), (INDEX_FILE, INDEX_FILE)):
        upload(staged / source, f"{url}/{name}")
    for name in stale:
        filesystem.rm_file(f"{inner}/{name}")
    discard(old_name(url))


def read(trainer: pl.Trainer, path: str, *, trusted: bool) -> Checkpoint:
    """Read a checkpoint without touching the module. From a folder, each rank reads its own shards."""
    trainer_backend(trainer).reshard(trainer.lightning_module)
    with ExitStack() as download:
        with failing_together(trainer):
            container = download.enter_context(open_checkpoint(path, trusted=trusted))
            if not isinstance(container, DcpFolder):
                checkpoint: Checkpoint = container.read_for_trainer(verify=trainer.is_global_zero)
                return checkpoint
            container.verify(trainer.global_rank, trainer.world_size)
        return _read_shards(trainer, container)


def _read_shards(trainer: pl.Trainer, folder: DcpFolder) -> Checkpoint:
    import torch.distributed.checkpoint as dcp

    backend = trainer_backend(trainer)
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
    reader = dcp.FileSystemReader(folder.path)  # type: ignore[attr-defined]
    with overridden(reader, read_metadata=lambda *_, **__: folder.index):
        dcp.load(wanted, storage_reader=reader, planner=planner, no_dist=True)  # type: ignore[attr-defined]
    return folder.assemble(values)
