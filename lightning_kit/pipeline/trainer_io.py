"""Where and how a Trainer reads and writes its checkpoints."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pytorch_lightning as pl

from lightning_kit.checkpoint.formats import local_checkpoint, open_checkpoint
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.versions import copies_before_async_write, takes_weights_only
from lightning_kit.frozen.base_file import BaseFiles, PluginBaseFiles
from lightning_kit.io.archive import write_file
from lightning_kit.io.storage import PathLike, folder_of, is_local, make_folder
from lightning_kit.pipeline import dcp_io, engine_io
from lightning_kit.trainer.backends import Backend, trainer_backend
from lightning_kit.trainer.lightning import is_a, namespace
from lightning_kit.trainer.wrapping import Original, Wrapper


def _inner_io(trainer: pl.Trainer) -> Any:
    """The plugin, also from inside the asynchronous wrapper."""
    plugin: Any = trainer.strategy.checkpoint_io
    while is_a(plugin, "_WrappingCheckpointIO") and _saves_as_lightnings(trainer, plugin):
        plugin = plugin.checkpoint_io
    return plugin


def _saves_as_lightnings(trainer: pl.Trainer, plugin: Any) -> bool:
    plugins = namespace(trainer).plugins
    stock = (plugins.TorchCheckpointIO.save_checkpoint, plugins.AsyncCheckpointIO.save_checkpoint)
    return type(plugin).save_checkpoint in stock


def own_writer(trainer: pl.Trainer) -> Any:
    """A plugin of the user's that writes the weights its own way, or None. Folders go through no plugin."""
    plugin = _inner_io(trainer)
    is_bypassed = trainer_backend(trainer).saves_shards
    return None if is_bypassed or _saves_as_lightnings(trainer, plugin) else plugin


def base_files_of(trainer: pl.Trainer) -> BaseFiles:
    plugin = own_writer(trainer)
    return BaseFiles() if plugin is None else PluginBaseFiles(plugin)


def read_through_own_plugin(trainer: pl.Trainer, path: str) -> Checkpoint | None:
    """A file of this run's, if a plugin of the user's has its own ways to write and to read it."""
    if own_writer(trainer) is None or _reads_plain_files(trainer) or trainer_backend(trainer).has_own_folders:
        return None
    trust: dict[str, Any] = (
        {"weights_only": False} if takes_weights_only(namespace(trainer).__version__) else {}
    )
    return trainer.strategy.checkpoint_io.load_checkpoint(path, **trust)


def default_io(trainer: pl.Trainer) -> Any:
    """The TorchCheckpointIO. None for a user's own plugin."""
    plugin = _inner_io(trainer)
    return plugin if type(plugin) is namespace(trainer).plugins.TorchCheckpointIO else None


def _reads_plain_files(trainer: pl.Trainer) -> bool:
    stock = namespace(trainer).plugins.TorchCheckpointIO.load_checkpoint
    return getattr(_inner_io(trainer).load_checkpoint, "__func__", None) is stock


def writes_live_tensors_later(trainer: pl.Trainer) -> bool:
    is_async = is_a(trainer.strategy.checkpoint_io, "AsyncCheckpointIO")
    return is_async and not copies_before_async_write(namespace(trainer).__version__)


def read_checkpoint(
    trainer: pl.Trainer, read: Callable[[PathLike], Checkpoint], path: str, *, trusted: bool
) -> Checkpoint:
    """Read with the strategy's own method where it can, and verify all that no plugin of the user's reads."""
    backend = trainer_backend(trainer)
    if backend.hides_weights and not backend.why_unsupported and is_local(path):
        with local_checkpoint(path) as local_path:
            if local_path.is_dir():
                return engine_io.read(trainer, read, local_path, path)
    if backend.uses_distributed_checkpoint and backend.loads_files:
        # FSDPStrategy's own read unpickles whatever a file holds, and Lightning passes on no `weights_only`.
        return dcp_io.read(trainer, path, trusted=trusted or backend.hides_weights)
    if backend.hides_weights or not _reads_plain_files(trainer):
        return read(path)
    if not default_io(trainer) or path.startswith(("http://", "https://")):
        with suppress(pickle.UnpicklingError):  # It has objects, and is read around them below.
            return read(path)
    with open_checkpoint(path, trusted=trusted) as container:
        checkpoint: Checkpoint = container.read_for_trainer(read)
        return checkpoint


def write_checkpoint(
    trainer: pl.Trainer,
    backend: Backend,
    checkpoint: Checkpoint,
    path: PathLike,
    write: Callable[[PathLike], None],
) -> None:
    if backend.has_own_folders:
        engine_io.write(trainer, checkpoint, path, write)
    elif backend.uses_distributed_checkpoint:
        dcp_io.write(trainer, checkpoint, path, write)
    else:
        write(path)


def make_writes_atomic(trainer: pl.Trainer) -> None:
    plugin = default_io(trainer)
    if plugin and not isinstance(plugin.save_checkpoint, Wrapper):
        Wrapper(plugin, "save_checkpoint", _save)


def _save(original: Original, checkpoint: Checkpoint, path: PathLike, *args: Any, **kwargs: Any) -> None:
    if any(option is not None for option in (*args, *kwargs.values())):
        original(checkpoint, path, *args, **kwargs)  # Such as `storage_options`, which it may know or refuse.
    else:
        save_atomically(checkpoint, path)


def save_atomically(checkpoint: Checkpoint, path: PathLike, storage_options: None = None) -> None:
    make_folder(folder_of(path))
    write_file(checkpoint, path)
