"""FSDPStrategy and DeepSpeed for tests, and views of their weights that owe nothing to the kit.

The engines are the real ones. On CPUs, subclasses lift what ties Lightning's strategies to CUDA.
"""

import os
import re
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
from pytorch_lightning.plugins import FSDPPrecision
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from lightning_kit import use_weights

_set_state_dict_type = FullyShardedDataParallel.set_state_dict_type


def _keep_in_place(module, kind, state_dict_config=None, optim_state_dict_config=None):
    """An offload from the host to the host copies nothing, and the state dict would hold freed memory."""
    for config in filter(None, (state_dict_config, optim_state_dict_config)):
        config.offload_to_cpu = False
    return _set_state_dict_type(module, kind, state_dict_config, optim_state_dict_config)


def plain_name(name):
    return re.sub(r"_(fsdp|checkpoint)_wrapped_module\.", "", name)


class CpuFSDP(FSDPStrategy):
    def _setup_model(self, model):
        FullyShardedDataParallel.set_state_dict_type = staticmethod(_keep_in_place)
        if not any(isinstance(each, FullyShardedDataParallel) for each in model.modules()):
            settings = {"mixed_precision": self.mixed_precision_config, **self.kwargs}
            model = FullyShardedDataParallel(
                model, device_id=self.root_device, sharding_strategy=self.sharding_strategy, **settings
            )
        return super()._setup_model(model)


class CpuDeepSpeed(DeepSpeedStrategy):
    def __init__(self, **options):
        os.environ["DS_ACCELERATOR"] = "cpu"
        super().__init__(process_group_backend="gloo", **options)

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):  # It needs a compiler.
            self._init_deepspeed_distributed()

    def init_deepspeed(self):
        from deepspeed.accelerator import get_accelerator

        # Lightning gives the device's index as the rank, and a CPU has none. Slow fp16 will do.
        with (
            mock.patch("pytorch_lightning.strategies.deepspeed.argparse") as arguments,
            mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True),
        ):
            arguments.Namespace = lambda **_: None
            super().init_deepspeed()


@dataclass
class Engine:
    """A set-up, named by words: "fsdp-sharded-bf16", "zero3-fp16-accumulate"."""

    name: str
    accelerator: str

    def __contains__(self, word):
        return word in self.name.split("-")

    @property
    def stage(self):
        return next((stage for stage in (1, 2, 3) if f"zero{stage}" in self), None)

    @property
    def writes_folders(self):
        return "fsdp" not in self or "sharded" in self

    @property
    def dtype(self):
        return torch.bfloat16 if "bf16" in self else torch.float16 if "fp16" in self else torch.float32

    def options(self, **settings):
        """The Trainer's arguments, with a new strategy that has these settings."""
        precision = "bf16-mixed" if "bf16" in self else "16-mixed" if "fp16" in self else "32-true"
        options = {"accumulate_grad_batches": 2 if "accumulate" in self else 1}
        if "fsdp" not in self:
            return {**options, "strategy": self._deepspeed(**settings), "precision": precision}
        plugin = FSDPPrecision(precision)
        if plugin.scaler is not None:
            plugin.scaler = ShardedGradScaler(self.accelerator, init_scale=2.0**8)
        return {**options, "strategy": self._fsdp(**settings), "plugins": plugin}

    def _fsdp(self, **settings):
        kinds = {"kept": "SHARD_GRAD_OP", "whole": "NO_SHARD", "hybrid": "HYBRID_SHARD"}
        defaults = {
            "state_dict_type": "sharded" if "sharded" in self else "full",
            "sharding_strategy": next((kind for word, kind in kinds.items() if word in self), "FULL_SHARD"),
            # By default some layers stay in the outermost unit, which the module has no link to.
            "auto_wrap_policy": {nn.Sequential},
        }
        if "hybrid" in self:
            defaults["device_mesh"] = torch.distributed.init_device_mesh(self.accelerator, (2, 2))
        return (CpuFSDP if self.accelerator == "cpu" else FSDPStrategy)(**{**defaults, **settings})

    def _deepspeed(self, zero=(), **settings):
        config = {
            "zero_optimization": {"stage": self.stage, "stage3_param_persistence_threshold": 8, **dict(zero)},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "train_micro_batch_size_per_gpu": 8,
        }
        if "offload" in self:
            config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        if "overlap" in self:  # Lightning's default. Small buckets are reduced while the backward pass runs.
            config["zero_optimization"] |= {"overlap_comm": True, "reduce_bucket_size": 16}
        if "wide" in self:  # With stage 1 and bf16, DeepSpeed then takes another optimizer class.
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        kind = CpuDeepSpeed if self.accelerator == "cpu" else DeepSpeedStrategy
        return kind(config=config, initial_scale_power=8, **settings)

    def computed_with(self, trainer):
        """The whole parameters and the buffers, as the module computes with them."""
        module = trainer.lightning_module
        if "fsdp" in self:
            gathered = FullyShardedDataParallel.summon_full_params(trainer.model, writeback=False)
        elif self.stage == 3:
            from deepspeed.runtime.zero import GatheredParameters

            gathered = GatheredParameters([p for p in module.parameters() if not p.numel()])
        else:
            gathered = nullcontext()
        with gathered:
            tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
            return {plain_name(n): t.detach().cpu().clone() for n, t in tensors}

    def masters(self, trainer):
        """As `computed_with`, but the training weights, in the precision that the optimizer keeps."""
        has_finished = hasattr(trainer, "state") and trainer.state.finished  # A plain loop has no Trainer.
        with use_weights(trainer.lightning_module, "training") if has_finished else nullcontext():
            return self._masters(trainer)

    def _masters(self, trainer):
        state = self.computed_with(trainer)
        if "fsdp" not in self:
            from deepspeed.utils import safe_get_full_fp32_param

            for name, parameter in trainer.lightning_module.named_parameters(remove_duplicate=False):
                if parameter.requires_grad:
                    state[plain_name(name)] = safe_get_full_fp32_param(parameter).detach().cpu().clone()
        return state
