"""`FullyShardedDataParallel` with `use_orig_params`. Each unit keeps its parameters in one flat buffer."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.messages import first_names
from lightning_kit.core.names import clean_key
from lightning_kit.core.state import State, canonical, loadable
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.trainer.backends.flat import FlatBackend, FlatLayout
from lightning_kit.trainer.failures import current_failure
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.wrapping import Original, overridden

# Through these, a unit gathers its parameters for a state dict and for a load.
_HOOKS = (
    *("_state_dict_pre_hooks", "_state_dict_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_NO_ORIGINALS = "use_orig_params=False replaces the parameters with flat buffers. Set use_orig_params=True."


class FSDPBackend(FlatBackend):
    def __init__(self, strategy: Any, units: Iterable[Any]) -> None:
        super().__init__(strategy)
        self._units = list(units)
        self._handles = [handle for unit in self._units if (handle := private(unit, "_handle"))]
        self._places: dict[int, tuple[Any, int, FlatLayout | None]] = {}  # flat buffer, offset and layout
        is_sharded = strategy is not None and private(strategy, "_state_dict_type") == "sharded"
        self.saves_as = "FSDP folder" if is_sharded else "FSDP file"
        asked = getattr(strategy, "kwargs", {}).get("use_orig_params", True)
        if not (asked and all(handle._use_orig_params for handle in self._handles)):
            self.refuse(_NO_ORIGINALS)
        elif any(any(handle.flat_param._param_extensions) for handle in self._handles):
            self.refuse("Its parameters are tensor-parallel. Use ModelParallelStrategy with fully_shard.")
        else:
            for handle in self._handles:
                self._add(handle)
        self.hides_sizes = self.why_unsupported is not None

    def _add(self, handle: Any) -> None:
        flat = handle.flat_param
        tables = flat._params, flat._shapes, flat._strides, flat._contiguities, flat._shard_param_infos
        for parameter, shape, strides, is_contiguous, info in zip(*tables, strict=True):
            start = info.intra_param_start_idx or 0
            order = None if is_contiguous else tuple(sorted(range(len(shape)), key=lambda d: -strides[d]))
            layout = FlatLayout(shape, start, start + (info.numel_in_shard or 0), handle.process_group, order)
            is_split = handle.uses_sharded_strategy
            self._places[id(parameter)] = flat, info.offset_in_shard or 0, layout if is_split else None

    def unwrapped(self, module: nn.Module) -> nn.Module:
        return module.get_submodule("_fsdp_wrapped_module") if module in self._units else module

    def _layout_of(self, parameter: Any) -> FlatLayout | None:
        if id(parameter) in self._places:
            return self._places[id(parameter)][2]
        if hasattr(parameter, "_fsdp_flattened"):
            reason = (
                self.why_unsupported or "They belong to an FSDP wrapper around it. Pass that wrapper instead."
            )
            raise ConfigError(f"lightning_kit cannot see the true weights of this module. {reason}")
        return None

    def _part_of(self, parameter: Any, layout: FlatLayout) -> Tensor:
        # Not the parameter itself, which may show a gathered copy. The first forward names the shard.
        flat, offset, _ = self._places[id(parameter)]
        part: Tensor = getattr(flat, "_local_shard", flat.data)[offset : offset + layout.stop - layout.start]
        return part

    @property
    def is_in_forward(self) -> bool:
        return any(handle._training_state.name == "FORWARD" for handle in self._handles)

    def reshard(self, module: nn.Module) -> None:
        states = set() if current_failure() else {handle._training_state.name for handle in self._handles}
        if "SUMMON_FULL_PARAMS" in states:
            raise ConfigError(
                "FSDP has gathered the weights for summon_full_params, and will write them back. Leave that "
                "block first: lightning_kit gathers what it needs."
            )
        if "FORWARD" in states:
            raise ConfigError(
                "FSDP is computing with gathered copies of the weights, as it does throughout training_step "
                "and validation_step, so they cannot be swapped now. Call use_weights from another hook, or "
                "wrap every layer in a unit of its own, so that the outermost unit has no parameters."
            )
        for handle in self._handles:
            if handle._training_state.name in ("FORWARD", "SUMMON_FULL_PARAMS"):  # The exception ended it.
                handle._training_state = type(handle._training_state).IDLE
            # After a forward without a backward, a unit may keep its gathered copy and use it again.
            if hasattr(handle.flat_param, "_local_shard"):
                handle.reshard(handle.uses_sharded_strategy and not handle.needs_unshard())
                handle._prefetched = False

    def has_gradient(self, parameter: Tensor) -> bool:
        return parameter.requires_grad if self.layout(parameter) else parameter.grad is not None

    def gradient(self, parameter: Tensor) -> Tensor | None:
        if not (parameter.requires_grad and self.layout(parameter)):
            return parameter.grad
        # A rank without a part has no gradient, and must still answer as the others do.
        part = torch.zeros_like(self.local(parameter)) if parameter.grad is None else parameter.grad
        return self.as_dtensor(part, parameter)

    @contextmanager
    def parts_as_state(self, module: nn.Module) -> Iterator[None]:
        self.reshard(module)
        with ExitStack() as stack:
            for unit in self._units:
                stack.enter_context(overridden(unit, **{name: OrderedDict() for name in _HOOKS}))
            yield

    def saved_dtypes(self) -> dict[int, torch.dtype]:
        return {
            id(buffer): private(unit, "_buffer_name_to_orig_dtype").get(clean_key(name), buffer.dtype)
            for unit in self._units
            if unit.mixed_precision.buffer_dtype
            for name, buffer in unit.named_buffers()
        }

    def loadable(self, module: nn.Module, state: State, source: str, *, strict: bool) -> State:
        own = {key: value for key, value in self.state_dict(module).items() if self.layout(value)}
        parts = canonical(state)
        misfits = []
        for key, value in parts.items():
            tensor = own.get(key)
            if tensor is None:
                continue
            if value.shape == tensor.shape:
                parts[key] = self.own_part(value, tensor)
            else:
                misfits.append(f"{key} is {[*value.shape]}, not {[*tensor.shape]}")
        if misfits:
            raise CheckpointError(
                f"{source} does not fit this {type(module).__name__}. Tensors: {len(misfits)} of another "
                f"shape ({first_names(misfits)}). Build the model as it was when the file was saved."
            )
        with self.parts_as_state(module):
            return loadable(module, parts, source, strict=strict)

    def load(self, trainer: Any, original: Original, checkpoint: dict[str, Any], *, strict: bool) -> None:
        """The strategy's own method is empty: it leaves the weights and the optimizers to its read."""
        from torch.distributed.fsdp import FullyShardedDataParallel, OptimStateKeyType

        module, wrapped = trainer.lightning_module, trainer.strategy.model
        with self.parts_as_state(module):
            module.load_state_dict(checkpoint["state_dict"], strict=strict)
        if trainer.state.fn != "fit" or "optimizer_states" not in checkpoint:
            return
        states = checkpoint["optimizer_states"]
        if len(states) != len(trainer.optimizers):
            raise CheckpointError(
                f"The checkpoint has {len(states)} optimizers, and the module {len(trainer.optimizers)}. "
                "Resume with the optimizers that it had."
            )
        for optimizer, saved in zip(trainer.optimizers, states, strict=True):
            by_name = FullyShardedDataParallel.rekey_optim_state_dict(
                saved, OptimStateKeyType.PARAM_NAME, wrapped
            )
            optimizer.load_state_dict(
                FullyShardedDataParallel.optim_state_dict_to_load(wrapped, optimizer, by_name)
            )
