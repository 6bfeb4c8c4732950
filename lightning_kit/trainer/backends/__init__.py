"""A backend for each way of holding weights. Only this package knows the strategies."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import distributed, nn

from lightning_kit.core.attached import attached
from lightning_kit.core.content import is_dtensor
from lightning_kit.core.internals import all_modules, registries
from lightning_kit.core.names import DEEPSPEED, unwrap_model
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends.dtensor import DTensorBackend, ModelParallelBackend, is_fully_sharded
from lightning_kit.trainer.backends.fsdp import FSDPBackend
from lightning_kit.trainer.backends.replicated import Backend, Layout, XLABackend
from lightning_kit.trainer.backends.zero import ZeroBackend
from lightning_kit.trainer.lightning import is_a

__all__ = [
    "Backend",
    "Layout",
    "backend_of",
    "refuse_unsupported",
    "supported_backend",
    "trainer_backend",
]

_FSDP = "FullyShardedDataParallel"


class _Wrapped:
    """The engine that last wrapped a module. The module has no link to it, and its Trainer forgets it."""

    def __init__(self, module: nn.Module) -> None:
        self.engine: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None,)  # An engine stays in its process.


def backend_of(*modules: nn.Module) -> Backend:
    """The backend for the modules' tensors as they are now. It walks the modules, so keep the result."""
    return _backend(modules, None)


def supported_backend(model: nn.Module, who: str, *, writes_masters: bool = False) -> Backend:
    """As `backend_of`, for a model that a user passes. Afterwards its engine is known inside it too."""
    backend = backend_of(model)
    why_unsupported = backend.why_unsupported
    if writes_masters and "deepspeed" in sys.modules and not vars(unwrap_model(model)).get("_trainer"):
        has_masters = any({"_hp_mapping", "_z3_optimizer"} & vars(each).keys() for each in model.parameters())
        if has_masters and not _engines([model], all_modules(model), DEEPSPEED, "DeepSpeedStrategy"):
            why_unsupported = (
                "DeepSpeed keeps masters of them. Pass what deepspeed.initialize or Fabric returned."
            )
    if why_unsupported:
        raise ConfigError(f"{who} cannot see the true weights of this module. {why_unsupported}")
    return backend


def trainer_backend(trainer: Any) -> Backend:
    """As `backend_of` for the Trainer's module, and with what its strategy does to saves and loads."""
    strategy = trainer.strategy
    if is_a(strategy, "ModelParallelStrategy"):
        return ModelParallelBackend(strategy)
    if is_a(strategy, "XLAStrategy", "SingleDeviceXLAStrategy"):
        return XLABackend(strategy)
    return _backend([] if trainer.lightning_module is None else [trainer.lightning_module], strategy)


def _backend(modules: Sequence[nn.Module], strategy: object) -> Backend:
    parts = [part for module in modules for part in all_modules(module)]
    tensors = [tensor for part in parts for each in registries(part)[1:] for tensor in each.values()]
    kinds = {type(each): each for each in (*parts, *tensors)}.values()
    # Marks on the parameters show an engine even where it cannot be found. FSDP on one rank splits nothing.
    ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 0
    may_be_split = ranks > 1 or "deepspeed" in sys.modules
    marks = set().union(*(vars(each) for each in tensors if may_be_split and isinstance(each, nn.Parameter)))
    is_fsdp = is_a(strategy, "FSDPStrategy")
    is_zero = is_a(strategy, "DeepSpeedStrategy")
    engines = _engines(modules, parts, DEEPSPEED, "DeepSpeedStrategy") if "deepspeed" in sys.modules else []
    backend: Backend
    if is_fsdp or ("_fsdp_flattened" in marks and ranks > 1) or _of_class(kinds, _FSDP):
        backend = FSDPBackend(strategy if is_fsdp else None, _engines(modules, parts, _FSDP, "FSDPStrategy"))
    elif is_zero or engines or "ds_tensor" in marks:
        backend = ZeroBackend(strategy if is_zero else None, next(iter(engines), None))
    else:
        is_split = any(is_dtensor(each) or is_fully_sharded(each) for each in kinds)
        return DTensorBackend(strategy) if is_split else Backend(strategy)
    if strategy is not None and not (is_fsdp or is_zero):
        backend.refuse(
            "FSDP or DeepSpeed has split the module, perhaps in an earlier run. Use that engine's strategy, "
            "or load a checkpoint into a new module."
        )
    return backend


def _engines(
    modules: Sequence[nn.Module], parts: list[nn.Module], class_name: str, strategy_name: str
) -> list[Any]:
    """The wrappers of a class within the modules, and around them."""
    found = _of_class(parts, class_name)
    for module in modules:
        strategy: Any = getattr(vars(module).get("_trainer"), "strategy", None)
        if strategy is None or is_a(strategy, strategy_name):  # Else it has gone on to train in another way.
            for engine in _of_class([getattr(strategy, "model", None), *found[:1]], class_name):
                attached(engine.module, _Wrapped).engine = engine
            found += _of_class([attached(module, _Wrapped).engine], class_name)
    return list(dict.fromkeys(found))


def _of_class(instances: Any, name: str) -> list[Any]:
    return [each for each in instances if any(base.__name__ == name for base in type(each).__mro__)]


def refuse_unsupported(trainer: Any, who: str) -> None:
    """For a feature that reaches the weights only through the backend."""
    if why_unsupported := trainer_backend(trainer).why_unsupported:
        raise ConfigError(
            f"{who} cannot see the true weights under {type(trainer.strategy).__name__}. {why_unsupported}"
        )
