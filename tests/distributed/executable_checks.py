"""ExecutableMetadataCallback on two ranks. Each check runs on every rank, in a shared folder."""

import random
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lightning_kit import (
    CheckpointError,
    ConfigError,
    EMACallback,
    ExecutableMetadataCallback,
    LightningKitWarning,
    export_executable,
    load_executable,
    load_weights,
    read_metadata,
)
from lightning_kit.executable import exporter
from tests.distributed.models import local, reshard
from tests.helpers import Model, assert_identical, loader

X = torch.linspace(-1, 1, 5 * 128).reshape(5, 128)


class Net(Model):
    """Odd sizes, for uneven shards. The first epoch is the best."""

    def __init__(self, shard=False):
        super().__init__()
        self.shard = shard
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.Linear(256, 7), nn.Dropout(0.1), nn.Tanh(), nn.Linear(7, 2))

    def configure_model(self):
        if self.shard and not hasattr(self, "reshard"):
            for module in (self.head, self):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        self.loss(batch)
        self.log("val_loss", float(self.current_epoch), sync_dist=True)


def fit(make_trainer, model, *callbacks, ckpt_path=None, max_epochs=2, **options):
    trainer = make_trainer(*callbacks, max_epochs=max_epochs, **options)
    trainer.fit(model, loader(), loader(2), ckpt_path=ckpt_path)
    return trainer


def shards(model):
    reshard(model)
    return [local(parameter).clone() for parameter in model.parameters()]


def assert_exported(path, checkpoint):
    eager = Net()
    load_weights(eager, checkpoint)
    torch.testing.assert_close(load_executable(path)(X), eager.eval()(X))


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def seed_by_rank(*_):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(100 + dist.get_rank())


def check_rank_zero_alone_exports_the_average_and_training_is_undisturbed(make_trainer, shard):
    model, callback = Net(shard), ExecutableMetadataCallback(export_path="average.pt2")
    with mock.patch.object(exporter, "replacing", wraps=exporter.replacing) as write:
        trainer = fit(make_trainer, model, callback, EMACallback(decay=0.9, apply_on_fit_end=False))
    assert write.called == trainer.is_global_zero
    trainer.save_checkpoint("average.ckpt")
    assert_exported("average.pt2", "average.ckpt")
    assert read_metadata("average.pt2")["model"] == f"{__name__}.Net"
    assert not torch.allclose(load_executable("average.pt2")(X), model.eval()(X))

    twin = Net(shard)
    fit(make_trainer, twin)
    assert_identical(shards(model), shards(twin))


def check_the_best_weights_of_a_part_are_exported(make_trainer, shard):
    tracker = ModelCheckpoint("export-best", monitor="val_loss")
    callback = ExecutableMetadataCallback(export_path="best.pt2", export_best=True, export_module="head")
    fit(make_trainer, Net(shard), EMACallback(decay=0.9), callback, tracker)
    eager, features = Net(), X.repeat(1, 2)
    load_weights(eager, tracker.best_model_path)
    torch.testing.assert_close(load_executable("best.pt2")(features), eager.eval().head(features))
    assert read_metadata("best.pt2")["epoch"] == 0


def check_export_executable_takes_the_strategys_module(make_trainer, shard):
    model = Net(shard)
    trainer = fit(make_trainer, model, max_epochs=1)
    export_executable(model, "by-hand.pt2", X)
    trainer.strategy.barrier()
    torch.testing.assert_close(load_executable("by-hand.pt2")(X), model.eval()(X))


def check_each_rank_resumes_its_own_random_state(make_trainer, shard):
    seeder = LambdaCallback(on_train_start=seed_by_rank)
    fit(make_trainer, Net(shard), ExecutableMetadataCallback(), seeder, max_epochs=1).save_checkpoint(
        "rng.ckpt"
    )
    expected, drawn = draw(), []
    first, second = read_metadata("rng.ckpt")["rng"]
    assert all(first[name] != second[name] for name in ("python", "numpy", "torch"))
    probe = LambdaCallback(on_train_start=lambda *_: drawn.extend(draw()))
    fit(make_trainer, Net(shard), ExecutableMetadataCallback(), probe, ckpt_path="rng.ckpt")
    assert tuple(drawn) == expected


def check_a_save_on_an_exception_holds_rank_zeros_state_and_the_resume_says_so(make_trainer, shard):
    def fail(trainer, *_):
        if trainer.global_step == 1:
            raise RuntimeError("stop")

    saver = ModelCheckpoint("rng-exception", filename="saved", save_on_exception=True)
    with pytest.raises(RuntimeError, match="stop"):
        fit(
            make_trainer,
            Net(shard),
            ExecutableMetadataCallback(),
            LambdaCallback(on_train_batch_start=fail),
            saver,
        )
    dist.barrier()
    path = "rng-exception/saved.ckpt"
    assert len(read_metadata(path)["rng"]) == 1
    says_so = pytest.warns(LightningKitWarning, match="on an exception.*rank zero alone")
    with says_so if dist.get_rank() == 0 else nullcontext():
        fit(make_trainer, Net(shard), ExecutableMetadataCallback(), ckpt_path=path)


def check_an_export_error_on_rank_zero_ends_every_rank(make_trainer, shard):
    class Unexportable(Net):
        from_epoch = 0

        def forward(self, x):
            return super().forward(-x if self.current_epoch >= self.from_epoch and x.sum() > 0 else x)

    with pytest.raises(ConfigError, match="cannot trace"):
        fit(make_trainer, Unexportable(shard), ExecutableMetadataCallback(export_path="never.pt2"))
    Unexportable.from_epoch = 1
    callback = ExecutableMetadataCallback(export_path="never.pt2")
    with pytest.raises(CheckpointError, match=r"(?s)Training is complete.*cannot trace"):
        fit(make_trainer, Unexportable(shard), callback, default_root_dir="rescue")
    [rescue] = Path("rescue").glob("export-failed-*.ckpt")
    assert read_metadata(rescue)["epoch"] == 2
    assert not Path("never.pt2").exists()


def check_nan_on_one_rank_ends_every_rank(make_trainer, shard):
    def spoil(trainer, module):
        reshard(module)
        if dist.get_rank() == 1:
            local(module.head[0].bias).detach().fill_(torch.nan)

    callbacks = ExecutableMetadataCallback(export_path="nan.pt2"), LambdaCallback(on_train_end=spoil)
    with (
        warnings.catch_warnings(action="ignore", category=LightningKitWarning),
        pytest.raises(CheckpointError, match=r"nan\.pt2 was not written: .*NaN or inf in head\.0\.bias"),
    ):
        fit(make_trainer, Net(shard), *callbacks, default_root_dir="rescue-nan")
    assert not Path("nan.pt2").exists()


def check_a_rerun_of_a_finished_run_exports(make_trainer, shard):
    fit(make_trainer, Net(shard), ExecutableMetadataCallback(), EMACallback(0.9)).save_checkpoint("done.ckpt")
    callbacks = ExecutableMetadataCallback(export_path="rerun.pt2"), EMACallback(0.9)
    fit(make_trainer, Net(shard), *callbacks, ckpt_path="done.ckpt")
    assert_exported("rerun.pt2", "done.ckpt")


def check_the_best_file_goes_through_the_load_hook_of_a_copy(make_trainer, shard):
    class Hooked(Net):
        def on_load_checkpoint(self, checkpoint):
            self.was_loaded = True

    model, tracker = Hooked(shard), ModelCheckpoint("export-hooked", monitor="val_loss")
    fit(make_trainer, model, ExecutableMetadataCallback(export_path="hooked.pt2", export_best=True), tracker)
    assert not hasattr(model, "was_loaded")
    assert_exported("hooked.pt2", tracker.best_model_path)


def check_a_tensor_parallel_module_is_refused(make_trainer, shard):
    fit(make_trainer, Net(shard), max_epochs=0)  # Starts the process group.
    layer = nn.Linear(4, 4)
    parallelize_module(layer, init_device_mesh("cpu", (2,)), ColwiseParallel())
    with pytest.raises(ConfigError, match="tensor-parallel"):
        export_executable(layer, "split.pt2", torch.ones(2, 4))
