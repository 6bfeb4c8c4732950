"""`ckpt_path="last"` where Lightning finds nothing: at a URL, and after a kill between two renames.

Lightning resolves the word before it calls any hook, and then passes on only the result. So this is the one
lasting change to a class of Lightning's. It does nothing to a Trainer that has none of our callbacks.
"""

import functools
import os
import re
import sys
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import pytorch_lightning as pl

from lightning_kit.checkpoint.formats import last_written
from lightning_kit.errors import ConfigError
from lightning_kit.io.storage import exists, is_local, locate, names_in, old_name
from lightning_kit.nonfinite.good_files import COPY_NAME
from lightning_kit.trainer.lightning import among, callbacks_of, private
from lightning_kit.trainer.wrapping import Original, Wrappers, around, wrapping

_WAS_SEARCHED = "_lightning_kit"  # on the checkpoint connector


def install(role: type) -> None:
    """From now on, a Trainer that has a callback of this kind finds every "last"."""
    for package in ("pytorch_lightning", "lightning.pytorch"):
        if module := sys.modules.get(f"{package}.trainer.connectors.checkpoint_connector"):
            _wrap_class(private(module, "_CheckpointConnector"), role)


@functools.cache
def _wrap_class(connector_class: Any, role: type) -> None:
    original = private(connector_class, "_parse_ckpt_path")

    @functools.wraps(original)
    def parse(connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        savers = []
        if callbacks_of(connector.trainer, role):
            setattr(connector, _WAS_SEARCHED, True)
            savers = among(connector.trainer.checkpoint_callbacks, "ModelCheckpoint")
            if ckpt_path == "last":
                ckpt_path = _find(connector.trainer) or ckpt_path
        with wrapping(savers, "_find_last_checkpoints", around(lambda find: _without_copies(find()))):
            return original(connector, state_fn, ckpt_path, *args, **kwargs)

    connector_class._parse_ckpt_path = parse


def _without_copies(paths: Iterable[str]) -> set[str]:
    """The name of `last-finite.ckpt` begins with "last" too."""
    return {path for path in paths if not COPY_NAME.fullmatch(os.path.basename(path))}


def guard_fresh_start(trainer: pl.Trainer, wrappers: Wrappers) -> None:
    """The callbacks of `configure_callbacks` come too late to know whether "last" was asked for."""
    connector = private(trainer, "_checkpoint_connector")

    def resume_start(original: Original, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        if trainer.state.fn == "fit" and not checkpoint_path and not hasattr(connector, _WAS_SEARCHED):
            _refuse_to_replace_last(trainer)
        original(checkpoint_path, *args, **kwargs)

    if not hasattr(connector, _WAS_SEARCHED):
        wrappers.add(connector, "resume_start", resume_start)


def _refuse_to_replace_last(trainer: pl.Trainer) -> None:
    for saver in among(trainer.checkpoint_callbacks, "ModelCheckpoint"):
        if not saver.save_last or private(saver, "_enable_version_counter"):
            continue
        if path := next(filter(_is_hidden, _last_files(trainer, saver)), None):
            raise ConfigError(
                f"This fit would start over and replace {path}, which ckpt_path='last' does not find for the "
                "callbacks of configure_callbacks. Give them to the Trainer, or pass that path as ckpt_path. "
                "To start over, delete it."
            )


def _find(trainer: pl.Trainer) -> str | None:
    """The newest of Lightning's candidates, or None if Lightning sees them all itself."""
    savers = among(trainer.checkpoint_callbacks, "ModelCheckpoint")
    paths = {path for saver in savers for path in _last_files(trainer, saver)}
    if not any(map(_is_hidden, paths)):
        return None
    on_exception = among(trainer.checkpoint_callbacks, "OnExceptionCheckpoint")
    paths.update(each.ckpt_path for each in on_exception if exists(each.ckpt_path))
    # A server may count whole seconds. Then the later version is the later file.
    return max(paths, key=lambda path: (_modified(path) if len(paths) > 1 else 0, len(path), path))


def _last_files(trainer: pl.Trainer, saver: Any) -> list[str]:
    folder = str(private(saver, "_ModelCheckpoint__resolve_ckpt_dir")(trainer)).rstrip("/")
    names = {re.sub(r"^\.(.*)\.old$", r"\1", name) for name in names_in(folder)}
    last = (name for name in names if re.match(saver.CHECKPOINT_NAME_LAST, name))
    paths = (f"{folder}/{name}" for name in last if name.endswith(saver.FILE_EXTENSION))
    return [path for path in _without_copies(paths) if _last_written(path)]


def _is_hidden(path: str) -> bool:
    return not (is_local(path) and exists(path))


def _last_written(path: str) -> str | None:
    return last_written(path) or last_written(old_name(path))


def _modified(path: str) -> float:
    filesystem, inner = locate(_last_written(path) or path)
    try:
        return float(filesystem.modified(inner).timestamp())
    except NotImplementedError:  # FTP has the time only in its listing, in UTC.
        digits = str(filesystem.info(inner).get("modify", ""))[:14]
        return datetime.strptime(f"{digits}Z", "%Y%m%d%H%M%S%z").timestamp() if digits.isdigit() else 0
