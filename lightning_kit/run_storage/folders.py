"""Replacing a folder that all ranks write, so that a kill at any time leaves a whole checkpoint."""

import pickle
import re
import shutil
import tempfile
import uuid
from functools import partial
from pathlib import Path

import pytorch_lightning as pl

from lightning_kit.checkpoint.formats import last_written, set_aside
from lightning_kit.checkpoint.formats.dcp_folder import INDEX_FILE, INDEX_KEY, META_FILE, read_index
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.errors import CheckpointError
from lightning_kit.io.storage import (
    copy_permissions,
    discard,
    kind_of,
    locate,
    make_folder,
    names_in,
    old_name,
    upload,
)
from lightning_kit.run_storage.files import Write
from lightning_kit.trainer.ranks import failing_together, on_rank_zero

_SAVED = re.compile(r".*\.(distcp|metadata)|averages-\d+\.pt|meta\.pt|latest|checkpoint|zero_to_fp32\.py")


def replace_folder(trainer: pl.Trainer, target: Path, original: Write) -> None:
    """Written in place, a killed save would leave a mixture of old and new shards."""
    new = target.with_name(f".{target.name}.new")
    if trainer.is_global_zero:
        shutil.rmtree(new, ignore_errors=True)
        if target.is_dir():
            new.mkdir(0o700, exist_ok=True)  # Private until it has the permissions of the old one.
    original(new)  # It begins with a broadcast from rank zero, and ends once every rank has written.
    if trainer.is_global_zero:
        _move_into_place(new, target)


def _move_into_place(new: Path, target: Path) -> None:
    old = Path(old_name(target.as_posix()))
    if target.is_dir() and not target.is_symlink():
        if any(target.iterdir()) and not last_written(target.as_posix()):
            raise CheckpointError(
                f"{target} is a folder with other files in it. The checkpoint is in {new}. Take it from "
                "there, and save under another name."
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


def upload_folder(trainer: pl.Trainer, checkpoint: Checkpoint, url: str, original: Write) -> None:
    """No bucket renames a folder. So each save's files have new names, and count once meta.pt names them."""
    prefix = trainer.strategy.broadcast(uuid.uuid4().hex[:12])
    staged = Path(trainer.strategy.broadcast(tempfile.gettempdir()), f"lightning_kit-{prefix}")
    checkpoint[INDEX_KEY] = prefix + INDEX_FILE
    try:
        on_rank_zero(trainer, partial(make_room, url, "directory"))
        original(staged)
        with failing_together(trainer):
            for shard in staged.glob(f"__{trainer.global_rank}_*.distcp"):
                upload(shard, f"{url}/{prefix}{shard.name}")
        on_rank_zero(trainer, partial(_finish_upload, staged, url, prefix))
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def make_room(path: str, kind: str) -> None:
    """A checkpoint of the other kind stays whole, aside, until its replacement is there."""
    if kind_of(path) not in (kind, None):
        set_aside(path)
    if kind == "directory":
        make_folder(path)


def _finish_upload(staged: Path, url: str, prefix: str) -> None:
    filesystem, inner = locate(url)
    names = names_in(url)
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
