"""DeepSpeed's ZeRO. The optimizer updates parts of fp32 masters, and the module computes with copies of them.

In stages 1 and 2 each rank has those copies whole. In stage 3 they are split too, and gathered for each use.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from lightning_kit.core.content import is_dense
from lightning_kit.core.state import State, canonical
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends.flat import FlatBackend, FlatLayout
from lightning_kit.trainer.failures import all_ranks_failed, current_failure
from lightning_kit.trainer.wrapping import overridden

# What each class of optimizer calls the module's parameters.
_PARAMETER_LISTS = ("bit16_groups", "bf16_groups", "fp16_groups")
# Settings that keep weights out of reach, or write a checkpoint in another way, with their harmless values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "zero_optimization.offload_param.device": ("none", "cpu"),
    "zero_optimization.offload_optimizer.device": ("none", "cpu"),
    "zero_optimization.offload_optimizer.super_offload": (False,),
    "zero_optimization.zero_hpz_partition_size": (0, 1),
    "zero_optimization.mics_shard_size": (-1, 0),
    "zero_optimization.zero_quantized_nontrainable_weights": (False,),
    "zero_optimization.zenflow": (),
    "tensor_parallel.autotp_size": (0, 1),
    "checkpoint.use_node_local_storage": (False,),
    "checkpoint.writer": (),
    "nebula.enabled": (False,),
}


class ZeroBackend(FlatBackend):
    saves_as = "ZeRO folder"

    def __init__(self, strategy: Any, engine: Any) -> None:
        super().__init__(strategy)
        self._engine = engine
        self._optimizer: Any = getattr(engine, "optimizer", None)
        # A parameter keeps its link to the masters of an earlier run, which nothing updates any more.
        groups = next(filter(None, (getattr(self._optimizer, name, None) for name in _PARAMETER_LISTS)), ())
        self._optimized = {id(parameter): parameter for group in groups for parameter in group}
        self._layouts: dict[Tensor, FlatLayout | None] = {}
        # Stage 3 keeps its weights in the optimizer's files, and a test has no optimizer to load them.
        is_stage_3 = bool(engine) and engine.zero_optimization_stage() == 3
        self.lacks_optimizer_to_load = is_stage_3 and not self._optimized
        if getattr(engine, "has_moe_layers", False):
            self.refuse(
                "Each rank has other experts under the same names. Remove the MoE layers or the callback."
            )
        if getattr(engine, "pipeline_parallelism", False):
            self.refuse("Each rank has other layers. Use ZeRO without a PipelineModule.")
        if strategy is not None:
            self._check(strategy.config or {})
        elif engine is not None:
            self._check(engine._config._param_dict)

    def _check(self, config: Mapping[str, Any]) -> None:
        if not _setting(config, "zero_optimization.stage"):
            self.refuse("Without ZeRO its fp32 weights are out of reach. Set stage=1, or use strategy='ddp'.")
        for name, harmless in _UNSUPPORTED.items():
            value = _setting(config, name)
            if value not in (None, *harmless):
                self.refuse(f"{name}={value!r} is not supported. Remove that setting.")

    def _layout_of(self, parameter: Any) -> FlatLayout | None:
        if parameter not in self._layouts:
            self._layouts[parameter] = self._find_layout(parameter)
        return self._layouts[parameter]

    def _find_layout(self, parameter: Any) -> FlatLayout | None:
        if hasattr(parameter, "ds_tensor"):
            return _even_layout(torch.Size(parameter.ds_shape), parameter.ds_process_group)
        if id(parameter) in self._optimized and hasattr(parameter, "_hp_mapping"):
            stretch = parameter._hp_mapping and parameter._hp_mapping.lp_fragment_address
            start, count = (stretch.start, stretch.numel) if stretch else (0, 0)
            return FlatLayout(parameter.shape, start, start + count, parameter._dp_group)
        # With no masters, as in a test, an average is split all the same.
        is_plain = is_dense(parameter) and parameter.is_floating_point() and parameter.is_contiguous()
        return _even_layout(parameter.shape, distributed.group.WORLD) if is_plain else None

    def _part_of(self, parameter: Any, layout: FlatLayout) -> Tensor:
        if hasattr(parameter, "ds_tensor"):
            part: Tensor = parameter.ds_tensor.data[: layout.stop - layout.start]  # The rest is padding.
            return part
        return layout.cut(parameter.data)

    def held(self, model_tensor: Tensor) -> Tensor:
        return self.local(model_tensor) if hasattr(model_tensor, "ds_tensor") else model_tensor

    def master(self, model_tensor: Any) -> Tensor:
        layout = self.layout(model_tensor) if id(model_tensor) in self._optimized else None
        if not layout:
            return self.local(model_tensor)
        if hasattr(model_tensor, "ds_tensor"):
            group, offset, _ = self._optimizer.grad_position[self._optimizer.get_param_id(model_tensor)]
            masters: Tensor = self._optimizer.fp32_partitioned_groups_flat[group].data[offset:]
        elif mapping := getattr(model_tensor, "_hp_mapping", None):
            masters = mapping.hp_fragment.data
        else:
            return self.local(model_tensor)
        return masters[: layout.stop - layout.start]

    def write(self, model_tensor: Tensor, part: Tensor) -> None:
        super().write(model_tensor, part)
        with torch.no_grad():
            self.master(model_tensor).copy_(part)

    def publish(self, module: nn.Module, written: Iterable[Any]) -> None:
        exception = current_failure()
        if exception and not all_ranks_failed():
            exception.add_note(
                "The module's weights are a mixture: other ranks hold parts, and went on. "
                "Resume from the last checkpoint."
            )
            raise exception
        for tensor in written:
            layout = None if hasattr(tensor, "ds_tensor") else self.layout(tensor)
            if layout:
                tensor.data.copy_(layout.gather(self.local(tensor)))
        split: list[Any] = [parameter for parameter in module.parameters() if hasattr(parameter, "ds_tensor")]
        if not split:
            return
        # Small parameters stay gathered, and a hook may count on that.
        kept = [parameter for parameter in split if parameter.ds_status.name == "AVAILABLE"]
        if self._optimizer is not None:
            self._optimizer.empty_partition_cache()  # It waits for what is being prefetched.
        elif kept:
            kept[0].partition(kept)
        if kept:
            with torch.inference_mode(False):
                kept[0].all_gather(kept)

    def state_dict(self, module: nn.Module) -> State:
        is_split = any(hasattr(parameter, "ds_tensor") for parameter in module.parameters())
        return super().state_dict(module) if is_split else canonical(module.state_dict())

    @property
    def is_accumulating(self) -> bool:
        return not self._engine.is_gradient_accumulation_boundary()

    def pending_batches(self) -> int:
        # Unlike the Trainer, the engine goes on counting past the end of an epoch.
        return int(self._engine.micro_steps % self._engine.gradient_accumulation_steps())

    def parameters_of(self, *optimizers: Optimizer) -> list[Tensor]:
        own = self._optimizer, getattr(self._optimizer, "optimizer", None)
        found = super().parameters_of(*(each for each in optimizers if each not in own))
        return [*found, *self._optimized.values()] if any(each in own for each in optimizers) else found

    def has_gradient(self, parameter: Tensor) -> bool:
        return id(parameter) in self._optimized or parameter.grad is not None

    def gradient(self, parameter: Any) -> Tensor | None:
        layout = self.layout(parameter) if id(parameter) in self._optimized else None
        if not layout:
            return super().gradient(parameter)
        count = layout.stop - layout.start
        if hasattr(parameter, "ds_tensor"):
            part = self._optimizer.get_local_fp32_grad_for_param(parameter)[:count]
        elif mapping := parameter._hp_mapping:
            # On an overflow, DeepSpeed 0.16 starts a new table, and leaves the parameter linked to the old.
            mapping.gradient_dict = getattr(self._optimizer, "averaged_gradients", mapping.gradient_dict)
            part = mapping.get_lp_grad_fragment(parameter._index_in_param_group).reshape(-1)
            part = part if len(part) == count else part[layout.start : layout.stop]  # Some keep it whole.
        else:
            part = self.local(parameter)
        return self.as_dtensor(part.float() / self.loss_scale, parameter)

    @property
    def loss_scale(self) -> float:
        return float(getattr(self._optimizer, "loss_scale", 1))

    def drop_gradients(self, *, ends_step: bool) -> None:
        """Only the optimizer's way out of an fp16 overflow clears its buffers, so one is staged."""
        optimizer = self._optimizer
        if hasattr(optimizer, "check_overflow"):
            staged = {
                "dtype": torch.float16,
                "check_grad_overflow": True,
                "check_overflow": lambda *_, **__: setattr(optimizer, "overflow", True),
                "_update_scale": lambda *_, **__: None,
            }
        else:  # That for bf16 with wider gradients has no such way, and its `zero_grad` clears all.
            staged = {"step": lambda: None}
        with overridden(optimizer, overflow=True, **staged), overridden(optimizer.optimizer, step=_no_update):
            (self._engine if ends_step else optimizer).step()
            optimizer.zero_grad()

    @property
    def skipped_step(self) -> bool:
        if getattr(self._optimizer, "overflow", False):  # Fabric may step the optimizer past the engine.
            return True
        return bool(self._engine and self._engine.micro_steps and not self._engine.was_step_applied())

    def steps_taken(self) -> int:
        return int(self._engine.global_steps - self._engine.skipped_steps)


def _no_update(*_: Any, **__: Any) -> None:
    raise ConfigError("This version of DeepSpeed cannot be made to skip a step. Remove DivergenceGuard.")


def _even_layout(shape: torch.Size, group: Any) -> FlatLayout:
    total, rank = shape.numel(), distributed.get_rank(group)
    size = -(-total // distributed.get_world_size(group))
    return FlatLayout(shape, min(rank * size, total), min((rank + 1) * size, total), group)


def _setting(config: Any, name: str) -> Any:
    for key in name.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    return config
