"""Averages and checkpoints. Each check runs on every rank."""

import shutil
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import WandbLogger
from torch.distributed.tensor import DTensor
from torch.profiler import profile

from lightning_kit import (
    EMA,
    BaseMismatchError,
    CheckpointError,
    ConfigError,
    EMACallback,
    HparamLogger,
    LightningKitWarning,
    TrainableOnlyCheckpoint,
    WatchCallback,
    close_loggers,
    load_weights,
)
from tests import wandb_log
from tests.distributed.models import Uneven, local, whole
from tests.helpers import assert_identical, loader
from tests.versions import ModelParallelStrategy


def fit(make_trainer, model, *callbacks, ckpt_path=None, **options):
    """Every rank gets the same batches, so any number of ranks trains as one process does."""
    trainer = make_trainer(*callbacks, use_distributed_sampler=False, **options)
    trainer.fit(model, loader(), loader(1), ckpt_path=ckpt_path)
    return trainer


def small(**options):
    return EMACallback(0.8), TrainableOnlyCheckpoint(**options)


def check_files_to_resume_elsewhere(make_trainer, shard):
    fit(make_trainer, Uneven(shard), *small(), max_epochs=1).save_checkpoint("portable/own.ckpt")
    if shard:
        gathering = ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        trainer = fit(make_trainer, model := Uneven(shard), *small(), max_epochs=1, strategy=gathering)
        trainer.save_checkpoint("portable/gathered.ckpt")
        assert Path("portable/gathered.ckpt").stat().st_size < 100_000
        load_weights(sharded_too := Uneven(), "portable/gathered.ckpt", weights="training")
        assert_identical(whole(sharded_too), whole(model))
        fit(make_trainer, resumed := Uneven(shard, seed=1), *small(), ckpt_path="portable/gathered.ckpt")
        fit(make_trainer, uninterrupted := Uneven(shard), *small())
        assert_identical(whole(resumed, "ema"), whole(uninterrupted, "ema"))


def check_update_holds_its_own_shards_and_does_not_communicate(make_trainer, shard):
    fit(make_trainer, model := Uneven(shard), max_epochs=1)
    ema = EMA(model)
    with profile() as profiler:
        ema.update()
        with ema.applied():
            pass
    assert not [event.name for event in profiler.events() if "c10d" in event.name or "gloo" in event.name]
    assert ema.shadow["head.0.weight"].shape[0] == ((4, 3)[dist.get_rank()] if shard else 7)


def check_a_sharded_save_holds_one_gathered_tensor_at_a_time(make_trainer, shard):
    if not shard:
        return
    trainer, gathered, alive = fit(make_trainer, Uneven(shard), *small(), max_epochs=1), [], []
    stock = DTensor.full_tensor

    def counting(tensor):
        full = stock(tensor)
        gathered.append(weakref.ref(full))
        alive.append(sum(reference() is not None for reference in gathered))
        return full

    with mock.patch.object(DTensor, "full_tensor", counting):
        trainer.save_checkpoint("counted/one.ckpt")
    assert alive == [1] * 2  # two tensors, for the base file


def check_an_error_on_one_rank_ends_all_with_it(make_trainer, shard):
    fit(make_trainer, Uneven(shard), *small(save_base=False), max_epochs=1).save_checkpoint("errors/one.ckpt")
    with pytest.raises(BaseMismatchError, match="2 of 2 tensors differ"):
        fit(make_trainer, Uneven(shard, seed=dist.get_rank()), *small(), ckpt_path="errors/one.ckpt")

    own = Path(f"errors/rank{dist.get_rank()}")
    (shutil.copytree if shard else shutil.copy)("errors/one.ckpt", own)
    if dist.get_rank() == 1:
        for damaged in own.glob("*.distcp") if shard else [own]:
            damaged.write_bytes(damaged.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"rank1.* is truncated"):
        fit(make_trainer, Uneven(shard), *small(), ckpt_path=own)

    trainer = fit(make_trainer, Uneven(shard), *small(save_base="errors/blocked/base"), max_epochs=1)
    Path("errors/blocked").touch()
    with pytest.raises(ConfigError, match="cannot be written"):
        fit(make_trainer, Uneven(shard), *small(save_base="errors/blocked/base"))
    with pytest.raises((OSError, CheckpointError), match="Not a directory"):
        trainer.save_checkpoint("errors/two.ckpt")


def check_exception_on_all_ranks_is_saved(make_trainer, shard):
    def fail(trainer, module):
        raise RuntimeError("on all ranks")

    saver, model = ModelCheckpoint("failed", "one", save_on_exception=True), Uneven(shard)
    with pytest.raises(RuntimeError, match="on all ranks"):
        fit(make_trainer, model, *small(), LambdaCallback(on_validation_epoch_end=fail), saver)
    dist.barrier()
    load_weights(loaded := Uneven(), "failed/one.ckpt", weights="training")
    assert_identical(whole(loaded), whole(model))


def check_rank_zero_alone_starts_a_wandb_run_with_global_counts(make_trainer, shard):
    Path(f"wandb-{dist.get_rank()}").mkdir(exist_ok=True)  # An older wandb would write elsewhere.
    logger = WandbLogger(save_dir=f"wandb-{dist.get_rank()}", offline=True)
    fit(make_trainer, Uneven(shard), HparamLogger({"a": 1}), WatchCallback(log_freq=2), logger=logger)
    close_loggers(logger)
    wandb_log.wait_for_files()
    runs = list(Path(f"wandb-{dist.get_rank()}").rglob("*.wandb"))
    assert len(runs) == (dist.get_rank() == 0)
    for run in runs:
        assert wandb_log.config(run)["_num_params/total"] == sum(p.numel() for p in Uneven().parameters())


def check_resume_when_a_buffer_matches_on_one_rank_only(make_trainer, shard):
    def build():
        model, generator = Uneven(shard), torch.Generator().manual_seed(dist.get_rank())
        model.register_buffer("features", torch.randn(200, 200, generator=generator))
        return model

    fit(make_trainer, build(), *small(), max_epochs=1).save_checkpoint("buffer/one.ckpt")
    fit(make_trainer, resumed := build(), *small(), ckpt_path="buffer/one.ckpt")
    assert_identical(resumed.features, torch.randn(200, 200, generator=torch.Generator().manual_seed(0)))


def check_average_that_is_stale_on_one_rank_is_dropped_on_all(make_trainer, shard):
    trainer = fit(make_trainer, model := Uneven(shard), ema := EMACallback(0.8))
    if dist.get_rank() == 0:
        local(model.head[2].weight).detach().zero_()
    with pytest.warns(LightningKitWarning, match="dropped") if dist.get_rank() == 0 else nullcontext():
        trainer.test(model, loader(1), verbose=False)
    assert ema.num_updates == 0


def check_one_rank_may_read_a_checkpoint_alone(make_trainer, shard):
    if shard:  # That strategy's own read needs all ranks.
        return
    trainer = fit(make_trainer, Uneven(), *small(), max_epochs=1)
    trainer.save_checkpoint("read/one.ckpt")
    step = (
        trainer.strategy.load_checkpoint("read/one.ckpt")["global_step"] if trainer.is_global_zero else None
    )
    assert trainer.strategy.broadcast(step) == 4
