"""Tensor parallelism, alone and with FSDP2, against one process. Each check runs on every rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_kit import EMACallback, TrainableOnlyCheckpoint, load_weights, read_metadata, use_weights
from lightning_kit.trainer.backends import backend_of
from tests import helpers
from tests.averaging import Trajectory, debiased
from tests.distributed.engine_checks import DECAY, Recorder, new_folder, under
from tests.distributed.models import Uneven, whole
from tests.helpers import assert_identical, loader
from tests.versions import ModelParallelStrategy


class Split(Uneven):
    """The plan leaves the last layers whole on every rank, and two of them are tied."""

    def __init__(self, engine=None, seed=0):
        super().__init__(seed=seed)
        self.engine = engine
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.head.extend([nn.Linear(2, 2), nn.Linear(2, 2)])
        self.head[5].weight = self.head[4].weight

    def configure_model(self):
        if self.engine is None or isinstance(self.head[0].weight, DTensor):
            return
        if "tp" in self.engine:
            # As DTensors, the activations keep their odd sizes.
            first, second = ColwiseParallel(use_local_output=False), RowwiseParallel()
            plan = {"base.0": first, "base.1": second, "head.0": first, "head.2": second}
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)
        if "fsdp2" in self.engine:
            for module in (self.base, self):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        return torch.optim.SGD(trained, lr=0.05, momentum=0.5, foreach=False)


def fit(make_trainer, model, *callbacks, ckpt_path=None, folders=True, **options):
    if model.engine:
        across = 2 if "tp" in model.engine else 1
        options["strategy"] = ModelParallelStrategy(dist.get_world_size() // across, across, folders)
    trainer = make_trainer(*callbacks, use_distributed_sampler=False, **options)
    trainer.fit(model, loader(), loader(1), ckpt_path=ckpt_path)
    return trainer


@under("tp", "fsdp2", "tp-fsdp2")
def check_the_average_and_its_distance_are_those_of_one_process(make_trainer, engine):
    fit(helpers.make_trainer, Split(), alone := Trajectory())
    fit(make_trainer, plain := Split(engine))
    logger = Recorder()
    options = {"logger": dist.get_rank() == 0 and logger, "log_every_n_steps": 4}
    fit(make_trainer, model := Split(engine), EMACallback(DECAY, warmup="debias"), **options)
    assert_identical(whole(model), whole(plain))
    expected = {name: debiased(alone.states, name, DECAY) for name in alone.states[0]}
    torch.testing.assert_close(whole(model, "ema"), expected, rtol=1e-4, atol=1e-5, check_dtype=False)
    if dist.get_rank() == 0:
        trained = [name for name, each in Split().named_parameters() if each.requires_grad]
        last, average = (torch.cat([s[n].flatten() for n in trained]) for s in (alone.states[-1], expected))
        distance = (average - last).norm() / last.norm()
        assert logger.values["ema/distance"] == pytest.approx(distance.item(), rel=1e-4)


@under("tp", "tp-file", "fsdp2", "tp-fsdp2")
def check_a_checkpoint_omits_the_base_resumes_and_opens_in_one_process(make_trainer, engine):
    def run(model, *callbacks, **options):
        kit = EMACallback(DECAY, warmup="debias"), TrainableOnlyCheckpoint()
        fit(make_trainer, model, *kit, *callbacks, folders="file" not in engine, **options)
        return {name: whole(model, name) for name in ("training", "ema")}

    folder = new_folder()
    expected = run(Split(engine), ModelCheckpoint(folder, "{epoch}", save_top_k=-1))
    assert_identical(run(Split(engine, seed=1), ckpt_path=folder / "epoch=0.ckpt"), expected)
    assert list(read_metadata(folder / "epoch=1.ckpt")["omitted"]) == ["base.0.weight", "base.1.weight"]
    for name, state in expected.items():
        load_weights(loaded := Split(seed=1), folder / "epoch=1.ckpt", weights=name)
        assert_identical(whole(loaded), state)


@under("fsdp2")
def check_shards_that_a_fit_left_on_the_host_are_gathered_on_the_meshs_device(make_trainer, engine):
    fit(make_trainer, model := Split(engine), max_epochs=1)
    (backend := backend_of(model)).reshard(model)
    weight = model.head[0].weight
    assert weight.device.type == "cpu"
    assert backend.full_tensor(weight).shape == (7, 131)
    # Without a GPU, the meta device plays the one that the process group needs.
    with (
        mock.patch.object(type(weight.device_mesh), "device_type", "meta"),
        mock.patch.object(DTensor, "full_tensor", lambda tensor: tensor.to_local().device.type),
    ):
        assert backend.full_tensor(weight) == "meta"


class LastLayerFirst(Split):
    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        return torch.optim.Adam(reversed(trained), lr=0.05, foreach=False)


@under("fsdp2", "fsdp2-file")
def check_an_optimizer_in_another_order_than_the_module_gets_its_own_state(make_trainer, engine):
    def run(*callbacks, **options):
        model = LastLayerFirst(engine)
        fit(
            make_trainer,
            model,
            EMACallback(DECAY, warmup="debias"),
            *callbacks,
            folders="file" not in engine,
            **options,
        )
        return whole(model)

    expected = run(ModelCheckpoint(folder := new_folder(), "{epoch}", save_top_k=-1))
    assert_identical(run(ckpt_path=folder / "epoch=0.ckpt"), expected)


class Offloaded(Split):
    def configure_model(self):
        if not isinstance(self.head[0].weight, DTensor):
            policy = CPUOffloadPolicy(pin_memory=self.engine.accelerator == "cuda")
            fully_shard(self, mesh=self.device_mesh["data_parallel"], offload_policy=policy)


@under("fsdp2")
def check_a_swap_waits_for_the_copies_of_offloaded_weights(make_trainer, engine):
    """The device reads them from pinned memory when it gets there, which may be long after the call."""
    outputs = []

    def score(trainer, module):
        x = torch.ones(1, 128, device=trainer.strategy.root_device)
        for is_busy in (False, True):
            with torch.no_grad(), use_weights(module, "ema"):
                if is_busy and x.is_cuda:
                    torch.cuda._sleep(10**9)
                outputs.append(module(x))

    ema = EMACallback(DECAY, apply_on_fit_end=False)
    fit(make_trainer, Offloaded(engine), ema, LambdaCallback(on_train_end=score))
    assert_identical(*outputs)
