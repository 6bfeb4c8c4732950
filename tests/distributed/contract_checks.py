"""The promises, with all callbacks together. Under spawn and fork these run in the parent."""

from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher

from lightning_kit import (
    DivergenceGuard,
    EMACallback,
    load_executable,
    load_weights,
    read_metadata,
    reconstruct_ema,
    use_weights,
)
from lightning_kit.core.versions import require
from tests.averaging import assert_close, ratio, recursive
from tests.contracts.kit import UNDISTURBING, kit, seed
from tests.distributed.models import Centred, NoisyUneven, Record, Uneven, local, reshard, whole
from tests.guard.runs import batches, run
from tests.helpers import assert_identical, loader


def seed_by_rank(trainer, module):
    seed(trainer.global_rank)


def same_data(make_trainer, *callbacks):
    return make_trainer(*callbacks, use_distributed_sampler=False)


def check_all_against_an_oracle_and_a_run_without_them(make_trainer, shard):
    def fit(model, *callbacks, **options):
        trainer = make_trainer(LambdaCallback(on_fit_start=seed_by_rank), *callbacks, **options)
        trainer.fit(model, loader(8), loader(2))
        return trainer

    fit(NoisyUneven(shard), Record("plain.pt"), reference=True)
    states, model, oracle = torch.load("plain.pt"), NoisyUneven(shard), Uneven().eval()
    callbacks = *kit("all", UNDISTURBING), ModelCheckpoint("all", "last")
    trainer = fit(model, *callbacks, logger=CSVLogger("all", version=0), log_every_n_steps=4)
    assert_identical(whole(model), states[-1])
    assert _MultiProcessingLauncher._recover_results_in_main_process.__module__.startswith(
        "pytorch_lightning."
    )

    oracle.load_state_dict({name: recursive(states, name, ratio) for name in states[-1]})
    (batch,) = loader(1)
    (score,) = same_data(make_trainer, EMACallback()).test(model, loader(1), verbose=False)
    assert score["test_loss"] == pytest.approx(oracle.loss(batch).item(), rel=1e-5)
    assert_close(load_executable("all/model.pt2")(batch[0]), oracle(batch[0]).detach())

    trainer.save_checkpoint("all/manual.ckpt")
    trainer.save_checkpoint("all/weights.ckpt", weights_only=True)
    assert len(list(Path("all").glob("base-*"))) == 1
    for name in ("last", "manual", "weights"):
        assert list(read_metadata(f"all/{name}.ckpt")["omitted"]) == ["base.0.weight", "base.1.weight"]
        load_weights(loaded := Uneven(seed=1), f"all/{name}.ckpt")
        assert_identical(whole(loaded), whole(model, "ema"))
    load_weights(loaded, "all/manual.ckpt", weights="training")
    assert_identical(whole(loaded), states[-1])


def check_exact_resume_in_the_other_order(make_trainer, shard):
    require("ExactResume")

    def fit(model, order, *callbacks, ckpt_path=None):
        logger = CSVLogger("resume", version=0)
        trainer = make_trainer(*kit("resume")[::order], *callbacks, logger=logger, reference=not ckpt_path)
        trainer.fit(model, loader(8), loader(2), ckpt_path=ckpt_path)
        return [whole(model, name) for name in ("training", "ema", "posthoc-0.1")]

    saver = ModelCheckpoint("resume", "{step}", every_n_train_steps=3, save_top_k=-1)
    uninterrupted = fit(NoisyUneven(shard), 1, saver)
    assert_identical(fit(NoisyUneven(shard, seed=1), -1, ckpt_path="resume/step=3.ckpt"), uninterrupted)
    for name, tensor in reconstruct_ema("resume/posthoc", 0.1).items():
        assert_close(tensor, uninterrupted[2][name])


def plain_weights(model):
    """What `torch.save(model.state_dict())` would get."""
    reshard(model)
    return {key: local(each).clone() for key, each in model.state_dict().items()}


def check_an_average_on_both_sides_of_a_pipes_size_comes_back(make_trainer, shard):
    """A pipe holds 64 KiB. The base is trained too, for 680 KiB."""
    for trains_base in (False, True):
        (model := Uneven(shard)).base.requires_grad_(trains_base)
        trainer = make_trainer(
            EMACallback(), ModelCheckpoint("pipe", f"{trains_base}"), reference=not trains_base
        )
        trainer.fit(model, loader(), loader(2))
        with use_weights(model, "ema"):
            scored = plain_weights(model)
        assert_identical(plain_weights(model), scored)
        for name in ("ema", "training"):
            load_weights(loaded := Uneven(seed=1), f"pipe/{trains_base}.ckpt", weights=name)
            assert_identical(whole(model, name), whole(loaded))

    make_trainer(EMACallback(), reference=True).test(
        other := Uneven(shard, seed=1), loader(2), "pipe/True.ckpt"
    )
    assert_identical(plain_weights(other), scored)
    assert_identical(whole(other), whole(model))


def check_buffers_that_differ_by_rank_are_broadcast_as_without_the_kit(make_trainer, shard):
    def fit(*callbacks):
        model = Centred(shard)
        make_trainer(*callbacks, reference=True).fit(model, loader(8), loader(2))
        return {key: each for key, each in whole(model).items() if not key.endswith("centre")}

    assert_identical(fit(EMACallback()), fit())


def check_the_guards_count_reaches_the_parent(make_trainer, shard):
    guard = DivergenceGuard(diagnose=False)
    run(Uneven(shard), batches(4, corrupt=[2]), guard, build=make_trainer)
    assert guard.skipped == 1


def check_both_sets_come_back_from_a_run_in_bf16(make_trainer, shard):
    """A spawned run's parent is never cast, so it gets a rounded average."""
    trainer = make_trainer(
        EMACallback(), ModelCheckpoint("bf16", "one"), precision="bf16-true", reference=True
    )
    trainer.fit(model := Uneven(shard), loader(), loader(2))
    load_weights(loaded := Uneven(), "bf16/one.ckpt", weights="training")
    assert_identical(whole(model)["head.0.weight"].float(), loaded.head[0].weight.detach())
