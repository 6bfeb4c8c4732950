"""PyTorch Lightning callbacks that are right together.

Names are imported on first use, so reading a file or serving a model imports no Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_kit import old_pickles as old_pickles

__version__ = "0.3.0"

_EXPORTS = {
    "callbacks.ema": ["EMACallback"],
    "callbacks.exact_resume": ["ExactResume"],
    "callbacks.executable": ["ExecutableMetadataCallback"],
    "callbacks.guard": ["DivergenceGuard"],
    "callbacks.hparams": ["HparamLogger"],
    "callbacks.posthoc": ["PostHocEMACallback"],
    "callbacks.trainable_only": ["TrainableOnlyCheckpoint"],
    "callbacks.watch": ["WatchCallback"],
    "ema.averages": ["use_weights"],
    "ema.standalone": ["EMA"],
    "pipeline.roles": ["CheckpointSection"],
    "trainer.log": ["get_pylogger"],
    "core.names": ["unwrap_model"],
    "checkpoint.model_saving": ["get_state_dict", "save_model_checkpoint"],
    "errors": [
        "BaseMismatchError",
        "CheckpointError",
        "ConfigError",
        "DivergenceError",
        "LightningKitError",
        "LightningKitWarning",
    ],
    "runs.average": ["average_checkpoints"],
    "selection.select": ["select_weights"],
    "convert.export": ["export_weights"],
    "importing.rewrite": ["import_checkpoint"],
    "executable.load": ["load_executable"],
    "executable.tracing.write": ["export_executable"],
    "executable.metadata": ["read_metadata"],
    "ema.snapshots": ["reconstruct_ema"],
    "checkpoint.loaders": ["load_from_checkpoint", "load_weights"],
    "builders.trainer": ["build_trainer"],
    "builders.optimizers": ["get_optimizer", "get_scheduler"],
    "hparams.log": ["log_hyperparameters"],
    "trainer.loggers": ["close_loggers"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:
    from lightning_kit.builders.optimizers import get_optimizer as get_optimizer
    from lightning_kit.builders.optimizers import get_scheduler as get_scheduler
    from lightning_kit.builders.trainer import build_trainer as build_trainer
    from lightning_kit.callbacks.ema import EMACallback as EMACallback
    from lightning_kit.callbacks.exact_resume import ExactResume as ExactResume
    from lightning_kit.callbacks.executable import ExecutableMetadataCallback as ExecutableMetadataCallback
    from lightning_kit.callbacks.guard import DivergenceGuard as DivergenceGuard
    from lightning_kit.callbacks.hparams import HparamLogger as HparamLogger
    from lightning_kit.callbacks.posthoc import PostHocEMACallback as PostHocEMACallback
    from lightning_kit.callbacks.trainable_only import TrainableOnlyCheckpoint as TrainableOnlyCheckpoint
    from lightning_kit.callbacks.watch import WatchCallback as WatchCallback
    from lightning_kit.checkpoint.loaders import load_from_checkpoint as load_from_checkpoint
    from lightning_kit.checkpoint.loaders import load_weights as load_weights
    from lightning_kit.checkpoint.model_saving import get_state_dict as get_state_dict
    from lightning_kit.checkpoint.model_saving import save_model_checkpoint as save_model_checkpoint
    from lightning_kit.convert.export import export_weights as export_weights
    from lightning_kit.core.names import unwrap_model as unwrap_model
    from lightning_kit.ema.averages import use_weights as use_weights
    from lightning_kit.ema.snapshots import reconstruct_ema as reconstruct_ema
    from lightning_kit.ema.standalone import EMA as EMA
    from lightning_kit.errors import BaseMismatchError as BaseMismatchError
    from lightning_kit.errors import CheckpointError as CheckpointError
    from lightning_kit.errors import ConfigError as ConfigError
    from lightning_kit.errors import DivergenceError as DivergenceError
    from lightning_kit.errors import LightningKitError as LightningKitError
    from lightning_kit.errors import LightningKitWarning as LightningKitWarning
    from lightning_kit.executable.load import load_executable as load_executable
    from lightning_kit.executable.metadata import read_metadata as read_metadata
    from lightning_kit.executable.tracing.write import export_executable as export_executable
    from lightning_kit.hparams.log import log_hyperparameters as log_hyperparameters
    from lightning_kit.importing.rewrite import import_checkpoint as import_checkpoint
    from lightning_kit.pipeline.roles import CheckpointSection as CheckpointSection
    from lightning_kit.runs.average import average_checkpoints as average_checkpoints
    from lightning_kit.selection.select import select_weights as select_weights
    from lightning_kit.trainer.log import get_pylogger as get_pylogger
    from lightning_kit.trainer.loggers import close_loggers as close_loggers
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
