"""One rank's bad batch is skipped by all."""

import re
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.strategies import DDPStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_kit import (
    ConfigError,
    DivergenceError,
    DivergenceGuard,
    EMACallback,
    LightningKitError,
    PostHocEMACallback,
    TrainableOnlyCheckpoint,
    export_weights,
    read_metadata,
    reconstruct_ema,
)
from lightning_kit.guard import lockstep
from tests.distributed.models import Uneven, local, whole
from tests.guard.runs import KEPT, NOTICED, RISE, WINDOW, batches, dying, rolling_back, run, without
from tests.guard.test_raised import likelihood, with_loss
from tests.guard.test_tallies import ManualTallies, Tallies
from tests.helpers import Model, assert_identical


def check_all_ranks_skip_what_is_bad_on_one(make_trainer, sharded):
    rank = torch.distributed.get_rank()
    data = batches(48)[rank::2]
    if rank == 1:
        data[2][0][3, 5] = torch.nan
        data[21][1] += 50
    for accumulated, bad in ((1, [2, 21]), (2, [2, 3, 20, 21])):
        models = [Uneven(shard=True) if sharded else Model() for _ in range(2)]
        guard = DivergenceGuard(spike_sigmas=6, window=16)
        options = {"build": make_trainer, "accumulate_grad_batches": accumulated}
        _, messages = run(models[0], data, guard, EMACallback(0.8), **options)
        run(models[1], without(data, *bad), EMACallback(0.8), **options)
        assert guard.skipped == 2
        for which in ("training", "ema"):
            assert_identical(*(whole(model, which) for model in models))
        if rank == 0:
            assert "Rank 1: The cause is in the input: batch.0 has NaN in sample 3 of 8" in messages[0]
            assert messages[1].endswith("batch=21-rank=1.pt.")
            assert torch.load(messages[0].split()[-1][:-1])["batch"][0][3, 5].isnan()


def check_a_model_whose_steps_use_different_layers(make_trainer, sharded):
    class Branches(Model):
        def __init__(self):
            super().__init__()
            self.extra = torch.nn.Parameter(torch.ones(()))

        def loss(self, batch):
            return super().loss(batch) * (self.extra if batch[0].isnan().any() else 1)

    if not sharded:
        data, models = batches(corrupt=[2] if torch.distributed.get_rank() else []), (Branches(), Branches())
        options = {"build": make_trainer, "strategy": "ddp_find_unused_parameters_true"}
        run(models[0], data, DivergenceGuard(), **options)
        run(models[1], without(data, 2), **options)
        assert_identical(*map(whole, models))


def bad_on_rank_one(*corrupt):
    return batches(16, [2 * index + 1 for index in corrupt])[dist.get_rank() :: 2]


def raising(base):
    class Raises(base):
        def forward(self, x):
            out = super().forward(x)
            likelihood(out, torch.zeros(()))
            self.all_gather(out)
            return out

    return Raises


def check_the_epochs_means_and_a_nan_that_raises_on_one_rank(make_trainer, sharded):
    setups = [
        (Tallies, [0, 3], [0, 3], 1, {}),
        (raising(Tallies), [0, 3, 7], [0, 3, 7], 1, {}),
        (raising(Tallies), [2, 7], [2, 3, 6, 7], 2, {}),
        (raising(Tallies), [3, 4], [2, 3, 4, 5], 2, {"find_unused_parameters": True}),
        (raising(ManualTallies), [0, 3], [0, 3], 1, {}),
        (with_loss(likelihood, Tallies), [0, 3], [0, 3], 1, {"static_graph": True}),
        (with_loss(likelihood, Tallies), [3, 4], [2, 3, 4, 5], 2, {"gradient_as_bucket_view": True}),
    ]
    for build, corrupt, gone, accumulated, ddp in [] if sharded else setups:
        data, models = bad_on_rank_one(*corrupt), [build(sync_dist=True) for _ in range(2)]
        for model in models:
            model.outputs.append(torch.zeros(()))
            model.rank.update(torch.arange(3.0), torch.arange(3.0))
        options = {"build": make_trainer, "accumulate_grad_batches": accumulated}
        _, messages = run(models[0], data, guard := DivergenceGuard(), strategy=DDPStrategy(**ddp), **options)
        run(models[1], without(data, *gone), strategy=DDPStrategy(**ddp), **options)
        assert guard.skipped == len(corrupt)
        assert_identical(*(dict(model.named_parameters()) for model in models))
        # A baseline goes back only on the rank where it was spoiled.
        assert_identical(*(model.epochs[0][:4] for model in models))
        assert all("Rank 1: The cause is in the input" in each for each in messages)


def check_a_layer_that_only_the_accumulated_batches_before_an_exception_used(make_trainer, sharded):
    class Branches(with_loss(likelihood)):
        def __init__(self):
            super().__init__()
            self.extra = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.loss(batch[:2]) * (self.extra if batch[2] else 1)

    if not sharded:
        data = [[*batch, index == 2] for index, batch in enumerate(bad_on_rank_one(3))]
        strategy = "ddp_find_unused_parameters_true"
        options = {"build": make_trainer, "strategy": strategy, "accumulate_grad_batches": 2}
        run(guarded := Branches(), data, DivergenceGuard(), **options)
        run(clean := Branches(), without(data, 2, 3), **options)
        assert_identical(whole(guarded), whole(clean))


def check_manual_accumulation_whose_first_batch_raises(make_trainer, sharded):
    class Accumulates(with_loss(likelihood)):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            loss, optimizer = self.loss(batch), self.optimizers()
            with optimizer.toggle_model(sync_grad=batch_idx % 2 == 1):
                self.manual_backward(loss)
            if batch_idx % 2:
                optimizer.step()
                optimizer.zero_grad()

    if not sharded:
        run(model := Accumulates(), bad_on_rank_one(0), guard := DivergenceGuard(), build=make_trainer)
        assert guard.skipped == 1
        weight = model.head[0].weight.detach()
        assert_identical(*model.all_gather(weight))
        assert weight.isfinite().all()


def check_a_compiled_module_with_collectives_is_not_compiled_at_each_step(make_trainer, sharded):
    class Gathers(Model):
        def training_step(self, batch):
            loss = self.loss(batch)
            self.all_gather(loss)
            return loss

    def graphs(*callbacks):
        torch.compiler.reset()
        compiled = []
        model = torch.compile(Gathers(), backend=lambda graph, _: compiled.append(graph) or graph.forward)
        with torch._dynamo.config.patch(cache_size_limit=6, fail_on_cache_limit_hit=True):
            run(model, batches(), *callbacks, build=make_trainer)
        return len(compiled)

    if not sharded and torch.__version__ >= "2.7":  # torch 2.6 fails to compile it, with no guard too.
        assert 0 < graphs() == graphs(DivergenceGuard())


def check_an_exception_surfaces_where_the_ranks_cannot_stay_in_step(make_trainer, sharded):
    def failure(model, data):
        with pytest.raises((ValueError, KeyError, LightningKitError)) as caught:
            run(model, data, DivergenceGuard(), build=make_trainer)
        return " ".join([repr(caught.value), *getattr(caught.value, "__notes__", ())])

    if sharded:
        model = with_loss(likelihood, Uneven)(shard=True)
        assert "ModelParallelStrategy cannot leave" in failure(model, batches(corrupt=[2]))
        return

    def has_a_bug(out, y):
        return {0: out.sum()}[dist.get_rank()]

    assert "KeyError" in failure(with_loss(has_a_bug)(), batches())

    for blocks in (True, False):

        def gathers(out, y, blocks=blocks):
            loss = likelihood(out, y)
            dist.all_reduce(torch.ones(()), async_op=not blocks)
            return loss

        with mock.patch.object(lockstep, "SECONDS_TO_WAIT", 1 if blocks else 60):
            said = failure(with_loss(gathers)(), bad_on_rank_one(2))
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(()))  # Rank zero is still in it.
        assert ["failed on another rank", "went on to a collective"][dist.get_rank()] in said


def check_all_ranks_go_back_from_a_divergence_on_one(make_trainer, sharded):
    def fit(data, *callbacks):
        model = Uneven(shard=True) if sharded else Model()
        folder = f"rollback-{len(data)}"
        posthoc = PostHocEMACallback(0.1, snapshot_every_n_steps=16, dirpath=f"{folder}/posthoc")
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=20)
        others = EMACallback(0.9), posthoc, TrainableOnlyCheckpoint(), saver
        return model, *run(model, data, *callbacks, *others, build=make_trainer)

    def moments(trainer):
        return [{k: local(v) for k, v in each.items()} for each in trainer.optimizers[0].state.values()]

    data = dying(200, range(2 * RISE + 1, 2 * NOTICED + 2, 2))[dist.get_rank() :: 2]
    model, trainer, messages = fit(data, guard := rolling_back())
    (message,) = trainer.strategy.broadcast(messages)
    kept, began, noticed = map(int, re.findall(r"step (\d+)", message))
    assert (guard.rollbacks, kept, began) == (1, KEPT, RISE)
    clean, clean_trainer, _ = fit(sound := without(data, *range(kept, noticed + 1)))
    for which in ("training", "ema", "posthoc-0.1"):
        assert_identical(whole(model, which), whole(clean, which))
    assert_identical(moments(trainer), moments(clean_trainer))
    assert_identical(*(reconstruct_ema(f"rollback-{count}/posthoc", 0.1) for count in (100, len(sound))))
    assert read_metadata("rollback-100/before-divergence.ckpt")["step"] == 60


def check_all_ranks_stop_after_max_rollbacks_with_the_good_weights(make_trainer, sharded):
    def spoil(trainer, module, *_):
        if trainer.global_step % 3 == 2 and dist.get_rank() == 1:
            local(trainer.optimizers[0].param_groups[0]["params"][0]).detach().fill_(torch.nan)

    model = Uneven(shard=sharded)
    spoiler = LambdaCallback(on_train_batch_start=spoil)
    with pytest.raises(DivergenceError, match=r"after 2 rollbacks: its weights have NaN at step 8"):
        run(
            model,
            batches(12),
            spoiler,
            rolling_back(max_rollbacks=2),
            build=make_trainer,
            default_root_dir="stop",
        )
    assert_identical(whole(model), whole(Uneven()))
    export_weights("stop/rolled-back.ckpt", out := f"stop/{dist.get_rank()}.safetensors")
    assert_identical(safetensors.torch.load_file(out), whole(Uneven()))


def check_an_optimizer_whose_state_is_spread_is_refused_a_rollback(make_trainer, sharded):
    class Spread(Model):
        def configure_optimizers(self):
            return ZeroRedundancyOptimizer(self.head.parameters(), torch.optim.Adam)

    if not sharded:
        with pytest.raises(ConfigError, match="ZeroRedundancyOptimizer gives no rank its own state"):
            run(Spread(), batches(), rolling_back(), build=make_trainer)


def check_a_fit_that_ends_in_a_rise_on_one_rank_keeps_the_good_file(make_trainer, sharded):
    data = dying(80, range(45, 80, 2))[dist.get_rank() :: 2]
    saver = ModelCheckpoint("ends-high", "{step}", every_n_train_steps=10)
    guard = DivergenceGuard(window=WINDOW)
    model = Uneven(shard=True) if sharded else Model()
    trainer, messages = run(model, data, guard, saver, build=make_trainer)
    assert ["diverging as it ended" in each for each in messages] == [True] * trainer.is_global_zero
    assert read_metadata("ends-high/before-divergence.ckpt")["step"] == 20
