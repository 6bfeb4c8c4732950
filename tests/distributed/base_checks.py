"""A sharded save leaves the base where it lies, and a snapshot gathers one tensor at a time."""

import weakref
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_kit import (
    EMACallback,
    PostHocEMACallback,
    TrainableOnlyCheckpoint,
    load_weights,
    read_metadata,
)
from lightning_kit.core.nested import tensors_in
from lightning_kit.trainer.backends import Backend
from tests import helpers
from tests.distributed.engine_checks import new_folder, under
from tests.distributed.models import local, reshard
from tests.helpers import assert_identical, loader
from tests.versions import ModelParallelStrategy


class Traffic(TorchDispatchMode):
    """Adds up the tensors that go into and out of torch's collectives, whoever calls them."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # It comes back here with its part.
        result = func(*args, **(kwargs or {}))
        if "c10d" in func.namespace and "wait" not in func.name():
            tensors = {id(each): each for each in tensors_in([args, result]).values()}
            self.bytes += sum(each.nbytes for each in tensors.values())
        return result


class Deep(helpers.Model):
    """As with adapters, one unit holds both the frozen and the trained layers."""

    def __init__(self, depth, width=131):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            sizes = [(128, width), (width, 128)] * depth
            self.base = nn.Sequential(*(nn.Linear(*each, bias=False) for each in sizes)).requires_grad_(False)
            self.head = nn.Sequential(nn.Linear(128, 7), nn.Tanh(), nn.Linear(7, 2))
        self.register_buffer("scale", torch.ones(2))

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy) and not isinstance(self, FSDPModule):
            fully_shard(self, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad])

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]).float() * self.scale, batch[1].float())


def fit(make_trainer, engine, model, *callbacks):
    if "fsdp" in engine:
        options = engine.options(auto_wrap_policy=None)
    else:
        options = {"strategy": ModelParallelStrategy(dist.get_world_size(), 1, "file" not in engine)}
    trainer = make_trainer(*callbacks, **options, max_steps=2, limit_val_batches=0)
    trainer.fit(model, loader())
    return trainer


def traffic_of_a_save(make_trainer, engine, model, *callbacks):
    """Of the second save: the first has to gather the base for its file."""
    folder, trainer = new_folder(), fit(make_trainer, engine, model, EMACallback(), *callbacks)
    trainer.save_checkpoint(folder / "first.ckpt")
    with Traffic() as traffic:
        trainer.save_checkpoint(folder / "second.ckpt")
    return traffic.bytes


@under("fsdp2", "fsdp2-file", "fsdp")
def check_a_save_communicates_as_much_for_ten_times_the_base(make_trainer, engine):
    models = Deep(1), Deep(1, width=1310), Deep(10)
    counts = [traffic_of_a_save(make_trainer, engine, each, TrainableOnlyCheckpoint()) for each in models]
    assert 0 < counts[0] == counts[1] == counts[2]


@under("fsdp2", "fsdp2-file", "fsdp")
def check_a_change_on_one_rank_is_saved(make_trainer, engine):
    def swap(elements):
        elements[:2] = elements[:2].flip(0)

    def flip_a_bit(elements):
        elements.view(torch.int32)[-1] ^= 1

    trainer = fit(make_trainer, engine, model := Deep(2), TrainableOnlyCheckpoint(save_base=False))
    with Traffic() as traffic:
        trainer.save_checkpoint(path := new_folder() / "one.ckpt")
    assert traffic.bytes < 128 * 131 * 4  # Even the first save gathers none of the base.
    reshard(model)
    expected = Deep(2).base.state_dict()
    # Under both engines rank zero has the start of the first layer, and rank one the end of the last.
    for layer, change in ((0, swap), (3, flip_a_bit)):
        change(expected[f"{layer}.weight"].view(-1))
        if dist.get_rank() == bool(layer):
            change(local(model.base[layer].weight.detach()).view(-1))
    trainer.save_checkpoint(path)
    assert list(read_metadata(path)["omitted"]) == ["base.1.weight", "base.2.weight"]
    load_weights(loaded := Deep(2), path)
    assert_identical(loaded.base.state_dict(), expected)


@under("fsdp-bf16", "fsdp2-file")
def check_a_file_is_as_lightning_gathers_it_and_a_hook_sees_whole_tensors(make_trainer, engine):
    def look(trainer, module, checkpoint):
        seen.update({key: value.numpy().shape for key, value in checkpoint["state_dict"].items()})

    folder, seen, files = new_folder(), {}, []
    on_rank_zero = [] if dist.get_rank() else [LambdaCallback(on_save_checkpoint=look)]
    for name, hooks in (("plain", None), ("kit", []), ("hook", on_rank_zero)):
        callbacks = [] if hooks is None else [TrainableOnlyCheckpoint(keep="base.0"), *hooks]
        fit(make_trainer, engine, Deep(1), *callbacks).save_checkpoint(folder / f"{name}.ckpt")
        files.append(torch.load(folder / f"{name}.ckpt"))
    del files[0]["state_dict"]["base.1.weight"]
    for file in files[1:]:
        for key in ("state_dict", "optimizer_states"):
            assert_identical(file[key], files[0][key])
    assert dist.get_rank() or seen["base.1.weight"] == (128, 131)


@under("fsdp2", "fsdp")
def check_a_snapshot_is_never_whole_in_memory(make_trainer, engine):
    def gathered(backend, tensor):
        assert all(each() is None for each in earlier)
        earlier.append(weakref.ref(full := original(backend, tensor)))
        return full

    folder, earlier, original = new_folder(), [], Backend.gathered
    with mock.patch.object(Backend, "gathered", gathered):
        fit(make_trainer, engine, Deep(1), PostHocEMACallback(snapshot_every_n_steps=2, dirpath=folder))
    (path,) = folder.iterdir()
    averages = torch.load(path)["lightning_kit"]["snapshot"]["averages"]
    assert len(earlier) == len(tensors_in(averages)) == 8
    assert path.stat().st_size < 2 * sum(each.nbytes for each in tensors_in(averages).values())
