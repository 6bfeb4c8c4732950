"""EMA, get_state_dict, save_model_checkpoint and load_weights under Fabric and in plain PyTorch."""

import os
from argparse import Namespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning_fabric import Fabric, strategies
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_kit import (
    EMA,
    BaseMismatchError,
    CheckpointError,
    ConfigError,
    EMACallback,
    get_state_dict,
    load_weights,
    save_model_checkpoint,
    unwrap_model,
    use_weights,
)
from tests import helpers
from tests.averaging import debiased
from tests.distributed.engine_checks import DECAY, assert_rounded, new_folder, under
from tests.distributed.launch import spread
from tests.distributed.models import local, reshard
from tests.helpers import assert_identical


class Layers(nn.Module):
    """Odd sizes, a frozen base, and tied weights that only the outermost unit holds."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.base = nn.Sequential(nn.Linear(128, 131)).requires_grad_(False)
            self.head = nn.Sequential(nn.Linear(131, 7), nn.Tanh(), nn.Linear(7, 3))
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(self.head(self.base(x))).tanh())


TRAINED = [name for name, each in Layers().named_parameters() if each.requires_grad]
X = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))


class CpuFSDP(strategies.FSDPStrategy):
    def setup_module(self, module):
        return FullyShardedDataParallel(module, device_id=self.root_device, **self._fsdp_kwargs)


class CpuDeepSpeed(strategies.DeepSpeedStrategy):
    def setup_environment(self):
        strategies.DDPStrategy.setup_environment(self)

    def _setup_distributed(self):
        self._set_world_ranks()
        with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):  # It needs a compiler.
            self._init_deepspeed_distributed()

    def _initialize_engine(self, *args):
        from deepspeed.accelerator import get_accelerator

        with (
            mock.patch(
                "lightning_fabric.strategies.deepspeed.argparse", Namespace(Namespace=lambda **_: None)
            ),
            mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True),
        ):
            return super()._initialize_engine(*args)


class Loop:
    """Fabric sets the model up. With "bare" the kit gets the engine's own wrapper, as without Fabric."""

    def __init__(self, engine, module, **settings):
        self.engine, self.module = engine, module
        precision = "bf16-mixed" if "bf16" in engine else "16-mixed" if "fp16" in engine else "32-true"
        options = {
            "accelerator": engine.accelerator,
            **spread(engine.accelerator, dist.get_world_size()),
            "precision": precision,
        }
        self.fabric = Fabric(strategy=self._strategy(settings), **options)
        self.fabric.launch()
        if engine.stage:
            self.forward, self.optimizer = self.fabric.setup(module, self._optimizer())
        else:
            self.forward = self.fabric.setup_module(module)
            self.optimizer = self._optimizer()
        self.model = self.forward._forward_module if "bare" in engine else self.forward

    def _optimizer(self):
        trained = [each for each in self.module.parameters() if each.requires_grad]
        return torch.optim.SGD(trained, lr=0.1, foreach=False)

    def _strategy(self, settings):
        engine, on_cpu = self.engine, self.engine.accelerator == "cpu"
        if engine.stage:
            os.environ["DS_ACCELERATOR"] = engine.accelerator
            config = {
                "zero_optimization": {"stage": engine.stage, "stage3_param_persistence_threshold": 8},
                "zero_allow_untested_optimizer": True,
                "train_micro_batch_size_per_gpu": 8,
                "gradient_accumulation_steps": 2 if "accumulate" in engine else 1,
                "bf16": {"enabled": "bf16" in engine},
                "fp16": {"enabled": "fp16" in engine, "initial_scale_power": 8},
            }
            kind = CpuDeepSpeed if on_cpu else strategies.DeepSpeedStrategy
            return kind(config={**config, **settings}, process_group_backend=dist.get_backend())
        if "fsdp" in engine:
            kind = CpuFSDP if on_cpu else strategies.FSDPStrategy
            return kind(auto_wrap_policy={nn.Sequential}, **settings)
        if "ddp" in engine:
            return "ddp"
        across = 2 if "tp" in engine else 1
        return strategies.ModelParallelStrategy(self._parallelize, dist.get_world_size() // across, across)

    def _parallelize(self, module, mesh):
        if "tp" in self.engine:
            plan = {"head.0": ColwiseParallel(use_local_output=False), "head.2": RowwiseParallel()}
            parallelize_module(module, mesh["tensor_parallel"], plan)
        for part in (module.base, module) if "fsdp2" in self.engine else ():
            fully_shard(part, mesh=mesh["data_parallel"])
        return module

    def output(self):
        with torch.no_grad():
            return self.forward(X.to(self.fabric.device)).float().cpu()

    def step(self, scale=1):
        if not self.engine.stage:
            self.optimizer.zero_grad()
        loss = (self.forward(X.to(self.fabric.device)).float() - 1).square().mean()
        self.fabric.backward(loss * scale)
        (self.model if self.engine.stage and "bare" in self.engine else self.optimizer).step()

    def weights(self, view="masters"):
        """Whole, and by no means of the kit's."""
        if self.engine.stage or "fsdp" in self.engine:
            run = Namespace(lightning_module=self.module, model=self.forward._forward_module)
            return getattr(self.engine, view)(run)
        reshard(self.module)
        state = self.module.state_dict()
        return {k: (v.full_tensor() if isinstance(v, DTensor) else v).cpu().clone() for k, v in state.items()}


def shared_folder():
    (folder := new_folder()).mkdir(exist_ok=True)
    return folder


def output_of(state, engine):
    (model := Layers()).load_state_dict(state)
    return pytest.approx(model(X).detach().numpy(), abs=max(1e-5, 4 * torch.finfo(engine.dtype).eps))


ENGINES = "ddp", "fsdp", "fsdp2", "tp", "zero1-bare", "zero2-bf16", "zero3-bf16-bare", "zero3"


@under(*ENGINES, "zero2-fp16-accumulate-bare", "zero3-fp16")
def check_an_average_is_right_resumes_and_leaves_training_alone(make_trainer, engine):
    scales = [1e30 if "fp16" in engine and step == 1 else 1 for step in range(6)]
    states = [(plain := Loop(engine, Layers())).weights()]
    for scale in scales:
        plain.step(scale)
        if not (now := plain.weights())["first.bias"].equal(states[-1]["first.bias"]):
            states.append(now)
    expected = {name: debiased(states, name, DECAY) for name in states[0]}

    loop = Loop(engine, Layers())
    ema, path = EMA(loop.model, DECAY, warmup="debias"), shared_folder() / "ema.pt"
    for step, scale in enumerate(scales):
        loop.step(scale)
        ema.update()
        with ema.applied():
            output = loop.output()
        if step == 3:
            state = ema.state_dict()
            if dist.get_rank() == 0:
                torch.save(state, path)
            dist.barrier()
            (ema := EMA(loop.model, DECAY, warmup="debias")).load_state_dict(torch.load(path))
    assert_identical(loop.weights(), states[-1])
    assert output.numpy() == output_of(expected, engine)
    (alone := EMA(Layers())).load_state_dict(ema.state_dict())
    assert list(alone.shadow) == TRAINED
    assert_rounded(alone.shadow, expected)


@under(*ENGINES, "fsdp-bare", "tp-fsdp2")
def check_weights_are_saved_whole_and_training_goes_on_from_a_load(make_trainer, engine):
    folder, loop = shared_folder(), Loop(engine, Layers())
    loop.step()
    loop.output()  # An engine may keep its gathered copies.
    save_model_checkpoint(loop.model, folder / "all.pt", epoch=3)
    save_model_checkpoint(loop.model, folder / "trained.pt", drop_untrained_params=True)
    state, expected = get_state_dict(loop.model, False), loop.weights("computed_with")
    assert_identical(
        {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}, expected
    )
    assert set(get_state_dict(loop.model)) == {*TRAINED, "second.weight"}
    assert_identical(torch.load(folder / "all.pt"), {"model": expected, "epoch": 3})
    load_weights(alone := Layers().to(engine.dtype), folder / "trained.pt")
    assert_identical(alone.state_dict(), expected)

    other = Loop(engine, Layers(seed=1))
    other.output()
    with pytest.raises(BaseMismatchError):
        load_weights(other.model, folder / "trained.pt")
    (misfit := Layers()).head[2] = nn.Linear(3, 7)  # As many weights as before.
    save_model_checkpoint(misfit, folder / "misfit.pt")
    before = other.weights()
    with pytest.raises(CheckpointError, match=r"is \[7, 3\]"):
        load_weights(other.model, folder / "misfit.pt")
    assert_identical(other.weights(), before)

    for each, name in ((other, "all.pt"), (loop, "trained.pt")):
        load_weights(each.model, folder / name)
        assert each.output().numpy() == output_of(expected, engine)
        each.step()
    assert_identical(other.weights(), loop.weights())


@under("fsdp", "fsdp2", "zero2", "zero3")
def check_a_trainers_averages_are_loaded_into_the_parts(make_trainer, engine):
    class Trained(helpers.Model):
        def __init__(self, seed=0):
            super().__init__(seed)
            del self.head[1]

    path = new_folder() / f"{dist.get_rank()}.ckpt"
    helpers.fit(source := Trained(), EMACallback(DECAY), max_epochs=1).save_checkpoint(path)
    loop = Loop(engine, Trained(seed=1))
    load_weights(loop.model, path, averages=True)
    for name in ("ema", "training"):
        with use_weights(loop.model, name), use_weights(source, name):
            assert_identical(loop.weights("computed_with"), source.state_dict())


@under("fsdp2", "zero3")
def check_an_average_from_before_the_setup_follows_the_model(make_trainer, engine):
    ema = EMA(module := Layers(), 0.5, warmup="none")
    ema.load_state_dict(EMA(start := Layers(seed=1)).state_dict())
    (loop := Loop(engine, module)).step()
    ema.update()
    expected = {name: (start.state_dict()[name] + each) / 2 for name, each in loop.weights().items()}
    assert_rounded(ema.state_dict()["shadow"], expected)


@under("fsdp2")
def check_a_state_of_parts_loads_only_on_its_own_rank(make_trainer, engine):
    (loop := Loop(engine, Layers())).step()
    state = (ema := EMA(loop.model)).state_dict()
    parts = {name: local(each).clone() for name, each in loop.module.state_dict().items() if name in TRAINED}
    ema.load_state_dict({**state, "shadow": parts})
    assert_identical(ema.shadow, parts)
    dist.broadcast_object_list(of_rank_zero := [parts])
    with pytest.raises(CheckpointError, match="only one rank's part"):
        ema.load_state_dict({**state, "shadow": of_rank_zero[0]})

    folder, expected = shared_folder(), loop.weights()
    torch.save({"model": get_state_dict(loop.model, False)}, folder / f"{dist.get_rank()}.pt")
    load_weights((other := Loop(engine, Layers(seed=1))).model, folder / f"{dist.get_rank()}.pt")
    assert_identical(other.weights(), expected)
    with pytest.raises(CheckpointError, match="another rank's part"):
        load_weights(other.model, folder / f"{1 - dist.get_rank()}.pt")


@under("fsdp", "fsdp2", "zero3")
def check_a_save_needs_all_ranks_and_fails_on_all(make_trainer, engine):
    folder, loop = shared_folder(), Loop(engine, Layers())
    loop.optimizer.param_groups[0]["momentum"] = 0.5
    loop.step()
    with pytest.raises((FileNotFoundError, CheckpointError), match="its folder does not exist"):
        save_model_checkpoint(loop.model, folder / "missing" / "one.pt")

    optimizer = loop.optimizer.state_dict()
    save_model_checkpoint(loop.model, own := folder / f"{dist.get_rank()}.pt", optimizer=optimizer)
    assert_identical(torch.load(own, weights_only=False)["model"], loop.weights())
    if "fsdp2" in engine:
        momentum = torch.load(own)["optimizer"]["state"][0]["momentum_buffer"]
        assert_identical(momentum, optimizer["state"][0]["momentum_buffer"].full_tensor())
    else:
        with pytest.raises(ConfigError, match="only this rank's part of an optimizer"):
            save_model_checkpoint(loop.model, folder / "one.pt", optimizer=optimizer)

    if dist.get_rank():
        impatient = mock.patch("lightning_kit.trainer.ranks.SECONDS_TO_WAIT", 0.05)
        with impatient, pytest.raises(ConfigError, match="Call it on every rank"):
            save_model_checkpoint(loop.model, folder / "one.pt")
    dist.barrier()
    save_model_checkpoint(loop.model, folder / "one.pt")


@under("fsdp", "zero2", "zero3")
def check_what_cannot_be_right_is_refused(make_trainer, engine):
    def refused(model, message, *calls):
        for call in calls:
            with pytest.raises(ConfigError, match=message):
                call(model)

    save_model_checkpoint(Layers(), path := shared_folder() / "one.pt")
    save, load = lambda m: save_model_checkpoint(m, path), lambda m: load_weights(m, path)
    loop = Loop(engine, Layers())
    if "fsdp" in engine:
        refused(loop.module, "Pass that wrapper", EMA, get_state_dict, save, load)
        with FullyShardedDataParallel.summon_full_params(loop.forward._forward_module):
            refused(loop.model, "summon_full_params", EMA, get_state_dict, save, load)
        flat = Loop(engine, Layers(), use_orig_params=False)
        refused(flat.model, "use_orig_params=True", EMA, get_state_dict, save, load)
    else:
        refused(loop.module, "Pass what deepspeed.initialize or Fabric returned", load)
        assert unwrap_model(loop.model._forward_module) is loop.module
        refused(Loop(engine, Layers(), zero_optimization={"stage": 0}).model, "Without ZeRO", EMA, load)
    loop.module.first.register_load_state_dict_pre_hook(lambda *_: None)
    refused(loop.model, "before the model is wrapped", load)
    if engine.stage != 2:
        loop.module.first.register_state_dict_post_hook(lambda m, state, *_: state.update(twice=m.bias * 2))
        refused(loop.model, "makes twice from", get_state_dict, save)


@under("zero3-single")
def check_one_rank_has_split_weights_too(make_trainer, engine):
    loop = Loop(engine, Layers())
    assert list(EMA(loop.module).shadow) == TRAINED
    save_model_checkpoint(loop.module, path := shared_folder() / "one.pt")
    assert_identical(torch.load(path)["model"], loop.weights("computed_with"))


@under("fsdp", "fsdp2")
def check_a_folder_that_fabric_saved_is_read_in_one_process(make_trainer, engine):
    folder, loop = shared_folder() / "saved", Loop(engine, Layers())
    loop.step()
    loop.fabric.save(folder, {"model": loop.forward, "optimizer": loop.optimizer, "step": 1})
    load_weights(alone := Layers(seed=1), folder)
    assert_identical(alone.state_dict(), loop.weights())
