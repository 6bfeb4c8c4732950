"""The usual storage: rank zero writes one file, through the `CheckpointIO`. The others build on it."""

import pickle
import shutil
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeAlias

import pytorch_lightning as pl
from torch import Tensor

from lightning_kit.checkpoint.formats import last_written, local_checkpoint, open_checkpoint, set_aside
from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint
from lightning_kit.checkpoint.weight_sets import averages_section, label_of
from lightning_kit.core.state import State
from lightning_kit.core.versions import copies_before_async_write, takes_weights_only
from lightning_kit.ema.averages import Averages
from lightning_kit.frozen.base_file import BaseFiles, PluginBaseFiles
from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import (
    PathLike,
    copy_file,
    discard,
    folder_of,
    is_local,
    kind_of,
    make_folder,
    old_name,
)
from lightning_kit.io.torch_file import write_file
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.lightning import is_a, namespace, private
from lightning_kit.trainer.wrapping import Original, Wrapper

# The strategy's own methods, with every argument bound but the path.
Write: TypeAlias = Callable[[PathLike], None]
Read: TypeAlias = Callable[[PathLike], Checkpoint]


class Storage:
    """One way to keep a run's checkpoints. The methods stand in the order of a save, and then of a load."""

    needs_all_ranks = False  # for a save
    uses_plugin = True
    has_rank_files = False  # Each rank writes its averages beside an engine's files, which omit nothing.

    def __init__(self, trainer: pl.Trainer, backend: Backend) -> None:
        self.trainer = trainer
        self.backend = backend
        self._plugins = namespace(trainer).plugins
        self._plugin: Any = trainer.strategy.checkpoint_io  # from inside the asynchronous wrapper, if any
        self._is_async = is_a(self._plugin, "AsyncCheckpointIO")
        while is_a(self._plugin, "_WrappingCheckpointIO") and self._writes_as_lightning():
            self._plugin = private(self._plugin, "checkpoint_io")

    @property
    def own_writer(self) -> Any:
        """A plugin of the user's that writes the weights its own way, or None."""
        return self._plugin if self.uses_plugin and not self._writes_as_lightning() else None

    @property
    def base_files(self) -> BaseFiles:
        return BaseFiles() if self.own_writer is None else PluginBaseFiles(self.own_writer)

    def make_writes_atomic(self) -> None:
        if self._has_stock_plugin() and not isinstance(self._plugin.save_checkpoint, Wrapper):
            Wrapper(self._plugin, "save_checkpoint", _save)

    def base_in_place(self) -> AbstractContextManager[None]:
        """Around a save that omits the base, so that the strategy does not gather that."""
        return nullcontext()

    def describe_averages(
        self, averages: Averages, names: Collection[str], checkpoint: Checkpoint
    ) -> AveragesSection:
        if "optimizer_states" not in checkpoint:
            return label_of(averages.active)
        return averages_section(averages, names, checkpoint.get("state_dict", {}), self.backend, self.stored)

    def is_split(self, state: State) -> bool:
        """Whether other ranks hold parts of these entries."""
        return any(map(self.backend.layout, state.values()))

    def stored(self, model_tensor: Tensor) -> Tensor:
        """A tensor as a checkpoint takes it: whole on rank zero. A collective."""
        return self.backend.gathered(model_tensor)

    def detach(self, checkpoint: Checkpoint, *, is_swapped: bool) -> None:
        """Copy the weights if a plugin may use them after the save, when their memory holds others."""
        may_keep = is_swapped and not self._has_stock_plugin()
        writes_later = self._is_async and not copies_before_async_write(namespace(self.trainer).__version__)
        if may_keep or writes_later:
            checkpoint.update(deepcopy({key: checkpoint.get(key) for key in ("state_dict", KEY)}))

    def weights_to_write(self, checkpoint: Checkpoint) -> tuple[State, AveragesSection | None]:
        """This rank's share of what `write` is about to store."""
        return weights_in(checkpoint) if self.trainer.is_global_zero else ({}, None)

    def write(self, checkpoint: Checkpoint, path: PathLike, original: Write) -> None:
        original(path)

    def wait_for_writes(self) -> None:
        executor = private(self.trainer.strategy.checkpoint_io, "_executor") if self._is_async else None
        if executor:
            executor.submit(tuple).result()  # Its one thread takes the jobs in turn.

    def copy(self, source: str, target: str) -> None:
        """Copy a file or a folder, on one rank. No hard link: some writers overwrite a file in place."""
        with local_checkpoint(source) as local:
            if kind_of(target) and "directory" in (kind_of(source), kind_of(target)):
                set_aside(target)
                discard(target)  # What is left is no whole checkpoint.
            if local.is_dir():
                _copy_folder(local, target)
            else:
                copy_file(local, target)
            discard(old_name(target))
            if is_local(target):  # Lightning alone takes the latest file whose name begins with "last".
                with suppress(OSError):
                    shutil.copystat(local, target)

    def read(self, path: str, original: Read, *, trusted: bool) -> Checkpoint:
        """Read as the strategy does where that will do, and verify all that no plugin of the user's reads."""
        if not self._reads_as_lightning():
            return original(path)
        if not self._has_stock_plugin() or path.startswith(("http://", "https://")):
            with suppress(pickle.UnpicklingError):  # It has objects, and is read around them below.
                return original(path)
        with open_checkpoint(path, trusted=trusted) as container:
            checkpoint: Checkpoint = container.read_for_trainer(original)
            return checkpoint

    def read_through_own_plugin(self, path: str) -> Checkpoint | None:
        """A file of this run's, if a plugin of the user's has its own ways to write and to read it."""
        if self.own_writer is None or self._reads_as_lightning():
            return None
        version = namespace(self.trainer).__version__
        trust: dict[str, Any] = {"weights_only": False} if takes_weights_only(version) else {}
        return self.trainer.strategy.checkpoint_io.load_checkpoint(path, **trust)

    def is_loaded_by_engine(self, checkpoint: Checkpoint) -> bool:
        """Whether the strategy loads these weights its own way. From a folder, it has done so in `read`."""
        return False

    def _has_stock_plugin(self) -> bool:
        return type(self._plugin) is self._plugins.TorchCheckpointIO

    def _writes_as_lightning(self) -> bool:
        stock = self._plugins.TorchCheckpointIO, self._plugins.AsyncCheckpointIO
        return any(type(self._plugin).save_checkpoint is each.save_checkpoint for each in stock)

    def _reads_as_lightning(self) -> bool:
        stock = self._plugins.TorchCheckpointIO.load_checkpoint
        return getattr(self._plugin.load_checkpoint, "__func__", None) is stock


class LeftToStrategy(Storage):
    """Where the weights are out of our reach, for the callbacks that need none."""

    def read(self, path: str, original: Read, *, trusted: bool) -> Checkpoint:
        return original(path)

    def is_loaded_by_engine(self, checkpoint: Checkpoint) -> bool:
        return True


def weights_in(checkpoint: Checkpoint) -> tuple[State, AveragesSection | None]:
    averages = checkpoint[KEY].get("averages")
    return checkpoint.get("state_dict", {}), AveragesSection.model_construct(**averages) if averages else None


def _copy_folder(source: Path, target: str) -> None:
    """The file that makes a folder a checkpoint comes last."""
    files = filter(Path.is_file, source.rglob("*"))
    last = last_written(source.as_posix())
    for file in sorted(files, key=lambda each: each.as_posix() == last):
        copy = f"{target}/{file.relative_to(source).as_posix()}"
        make_folder(folder_of(copy))
        copy_file(file, copy)


def _save(original: Original, checkpoint: Checkpoint, path: PathLike, *args: Any, **kwargs: Any) -> None:
    if any(option is not None for option in (*args, *kwargs.values())):
        original(checkpoint, path, *args, **kwargs)  # Such as `storage_options`, which it may know or refuse.
    else:
        save_atomically(checkpoint, path)


def save_atomically(checkpoint: Checkpoint, path: PathLike, storage_options: None = None) -> None:
    make_folder(folder_of(path))
    write_file(checkpoint, path)
