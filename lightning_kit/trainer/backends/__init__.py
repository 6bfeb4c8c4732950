"""A backend for each way of holding weights. Only this package knows the strategies."""

from typing import Any

from torch import nn

from lightning_kit.core.content import is_dtensor
from lightning_kit.core.internals import all_modules, registries
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends.dtensor import DTensorBackend, ModelParallelBackend, is_fully_sharded
from lightning_kit.trainer.backends.replicated import Backend, Layout, UnsupportedBackend
from lightning_kit.trainer.lightning import is_a

__all__ = ["Backend", "Layout", "backend_of", "refuse_hidden_weights", "trainer_backend"]

_BY_STRATEGY = {
    "ModelParallelStrategy": ModelParallelBackend,
    "DeepSpeedStrategy": UnsupportedBackend,
    "FSDPStrategy": UnsupportedBackend,
    "XLAStrategy": UnsupportedBackend,
    "SingleDeviceXLAStrategy": UnsupportedBackend,
}


def backend_of(*modules: nn.Module) -> Backend:
    """The backend for the modules' tensors as they are now. It walks the modules, so keep the result."""
    members: list[Any] = [member for module in modules for member in all_modules(module)]
    members += [tensor for part in members for each in registries(part)[1:] for tensor in each.values()]
    kinds = dict(zip(map(type, members), members, strict=True)).values()
    is_split = any(is_dtensor(each) or is_fully_sharded(each) for each in kinds)
    return DTensorBackend() if is_split else Backend()


def trainer_backend(trainer: Any) -> Backend:
    """As `backend_of` for the Trainer's module, and with what its strategy does to saves and loads."""
    strategy = trainer.strategy
    kind = next((kind for name, kind in _BY_STRATEGY.items() if is_a(strategy, name)), None)
    modules = [] if trainer.lightning_module is None else [trainer.lightning_module]
    return (kind or type(backend_of(*modules)))(strategy)


def refuse_hidden_weights(trainer: Any, callback: object) -> None:
    if trainer_backend(trainer).hides_weights:
        raise ConfigError(
            f"{type(callback).__name__} cannot see the true weights under {type(trainer.strategy).__name__}. "
            "Use strategy='ddp', or ModelParallelStrategy with fully_shard, or remove the callback."
        )
