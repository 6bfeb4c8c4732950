"""The best checkpoint of a run: where it is now, and its weights in a copy of the module."""

import posixpath
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
from torch import nn

from lightning_kit.checkpoint.loaders import load_from_reader
from lightning_kit.checkpoint.model_state import only_copies
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import describe_mark
from lightning_kit.core.names import join
from lightning_kit.core.parallel_keys import plain_key, without_parallel
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.executable.tracing.standalone import LOAD_HOOKS
from lightning_kit.io.storage import exists, folder_of
from lightning_kit.run_storage import storage_of

_LOAD_METHODS = ("on_load_checkpoint", "load_state_dict", "_load_from_state_dict", "set_extra_state")
_LIBRARIES = ("torch.", "pytorch_lightning.", "lightning.", "deepspeed.")


def best_tracker(trainer: pl.Trainer) -> Any:
    """The first ModelCheckpoint that keeps a best file."""
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "monitor", None) and getattr(callback, "save_top_k", 0):
            return callback
    raise ConfigError("export_best=True needs a best checkpoint. Add ModelCheckpoint(monitor='val_loss').")


def loads_alone(exported: nn.Module, module: nn.Module) -> bool:
    """Whether the modules around a part leave its load to torch, so that they need not be copied."""
    around = [each for each in module.modules() if each is not exported and exported in each.modules()]
    code = [getattr(each, name) for each in around for name in _LOAD_METHODS if hasattr(each, name)]
    code += [hook for each in around for name in LOAD_HOOKS for hook in vars(each)[name].values()]
    is_plain = all(str(getattr(each, "__module__", None)).startswith(_LIBRARIES) for each in code)
    return is_plain and getattr(module, "strict_loading", True)


def load_best(
    trainer: pl.Trainer, copied: nn.Module, copied_name: str | None, exported: str | None
) -> CheckpointReader:
    """Load the best file into a copy of the module or of a part, and return its reader."""
    reader = _open_best(trainer, lazy=only_copies(copied))
    if nonfinite := reader.sections.nonfinite:
        parallel = reader.sections.parallel
        prefix = join(plain_key(exported or "", parallel), "")
        broken = nonfinite.tensors.get(reader.name_of(None), [])
        if any(without_parallel(key, parallel).startswith(prefix) for key in broken):
            raise CheckpointError(
                f"The best checkpoint, {reader.path}, has {describe_mark(nonfinite)}. Load an earlier one, "
                "and call export_executable."
            )
    load_from_reader(copied, reader, None, copied_name, "error")
    return reader


def _open_best(trainer: pl.Trainer, *, lazy: bool) -> CheckpointReader:
    tracker = best_tracker(trainer)
    recorded = tracker.best_model_path
    if not recorded:
        raise CheckpointError(
            f"export_best=True, but no checkpoint was saved for {tracker.monitor!r}. "
            "Log that metric, so that its ModelCheckpoint saves one."
        )
    found = list(filter(exists, _candidate_paths(trainer, recorded, tracker.dirpath)))
    storage = storage_of(trainer)
    # A plugin may keep its files where no file system shows them.
    for path in found or ([recorded] if storage.own_writer else []):
        # The module's hyperparameters may be pickled in it, and it is no stranger's file.
        reader = CheckpointReader(
            path, trusted=True, lazy=lazy, checkpoint=storage.read_through_own_plugin(path)
        )
        # A best file names itself, which tells it from another run's file of the same name.
        state = reader.checkpoint.get("callbacks", {}).get(tracker.state_key, {})
        if path == recorded or state.get("best_model_path", recorded) == recorded:
            return reader
    raise CheckpointError(
        f"The best checkpoint, {recorded}, is gone, and is not in {tracker.dirpath} either. Put it back, or "
        "leave out export_best."
    )


def _candidate_paths(trainer: pl.Trainer, recorded: str, dirpath: str) -> Iterator[str]:
    """A resumed ModelCheckpoint keeps the absolute path, though the run's folder may have moved."""
    yield recorded
    if trainer.ckpt_path:
        names = recorded.replace("\\", "/").split("/")
        for folder in (folder_of(trainer.ckpt_path), dirpath):
            for count in range(1, len(names)):  # A file's name may have folders, as in "val/loss=0.1.ckpt".
                yield posixpath.join(folder, *names[-count:])
