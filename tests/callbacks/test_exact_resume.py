import copy
import pickle
import random
from datetime import timedelta

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities import CombinedLoader
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_kit import (
    ConfigError,
    EMACallback,
    ExactResume,
    ExecutableMetadataCallback,
    LightningKitWarning,
    use_weights,
)
from tests.helpers import assert_identical, make_trainer, weights
from tests.resume_helpers import (
    Augmented,
    Noisy,
    NoisySteps,
    Stream,
    assert_same_run,
    every_step,
    noise,
    outcome,
    run,
    saved_files,
    shuffled,
)


def assert_resumes(*savers, pick=slice(None), callbacks=tuple, **options):
    whole = run(*callbacks(), *(savers or [every_step()]), **options)
    for path in saved_files()[pick]:
        assert_same_run(run(*callbacks(), path=path, **options), whole)
    return whole


class Saver(pl.Callback):
    """Saves by hand in one hook."""

    def __init__(self, hook):
        self.count = 0
        setattr(self, hook, self.save)

    def save(self, trainer, *_):
        self.count += 1
        trainer.save_checkpoint(f"saved/{self.count:03d}.ckpt")


def test_resume_from_every_step_is_the_same_run():
    whole = run(every_step(), num_sanity_val_steps=1)
    files = saved_files()
    assert len(files) == 10
    for step, path in enumerate(files, start=1):
        resumed = run(path=path, num_sanity_val_steps=1)
        assert_same_run(resumed, whole)
        # Nothing is logged twice or left out: the first row is the one after the saved step's.
        saved_row = next(i for i, (at, row) in enumerate(whole.logger.rows) if at == step - 1)
        assert resumed.logger.rows == whole.logger.rows[saved_row + 1 :]


def test_without_the_callback_the_run_differs():
    whole = run(every_step(), exact=False)
    for path in saved_files()[2:7:2]:
        resumed = run(path=path, exact=False)
        assert not torch.equal(resumed.lightning_module.net[0].weight, whole.lightning_module.net[0].weight)


def test_saving_and_validating_do_not_change_the_random_numbers():
    def model():
        return Noisy(monitor="loss")

    plain = run(model=model, limit_val_batches=0).lightning_module
    busy = run(every_step(), model=model, val_check_interval=2, num_sanity_val_steps=2).lightning_module
    assert_identical(weights(busy.net), weights(plain.net))


@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 2, "model": lambda: Noisy(interval="step")},
        {"val_check_interval": 3, "check_val_every_n_epoch": None},
        {"check_val_every_n_epoch": 2, "max_epochs": 3, "limit_train_batches": 2},
        {"accumulate_grad_batches": 2},
        {"max_steps": 7, "max_epochs": None},
        {"max_steps": 5, "max_epochs": None},
        {"model": lambda: Noisy(monitor="loss_epoch"), "limit_val_batches": 0, "limit_train_batches": 3},
        {"callbacks": lambda: [GradientAccumulationScheduler({0: 3, 1: 2})]},
    ],
    ids=lambda options: "-".join(options),
)
def test_trainer_options(options):
    assert_resumes(**options)


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}, {"max_steps": 15}])
def test_files_from_the_end_of_a_validation_or_an_epoch(options):
    assert_resumes(ModelCheckpoint("saved", save_top_k=-1), max_epochs=3, num_sanity_val_steps=1, **options)


@pytest.mark.parametrize(
    "hook",
    [
        "on_train_start",
        "on_train_epoch_start",
        "on_train_batch_start",
        "on_train_batch_end",
        "on_validation_start",
        "on_validation_batch_end",
        "on_validation_end",
        "on_train_epoch_end",
    ],
)
def test_saves_by_hand_in_any_hook(hook):
    assert_resumes(Saver(hook), limit_train_batches=2, model=lambda: Noisy("loss", "step"))


@pytest.mark.parametrize("stop", [3, 5])
@pytest.mark.parametrize("by_hand", [False, True])
def test_run_cut_short_by_max_steps_goes_on_within_its_epoch(stop, by_hand):
    class NoEpochEnd(Noisy):  # Lightning calls the hook at the cut as well.
        def on_train_epoch_end(self):
            pass

    first = run(ModelCheckpoint("saved"), model=NoEpochEnd, max_steps=stop)
    if by_hand:
        first.save_checkpoint(saved_files()[0])
    assert_same_run(run(model=NoEpochEnd, path=saved_files()[0]), run(model=NoEpochEnd))


def test_run_that_stopped_early_stays_stopped():
    def callbacks():
        return [EarlyStopping("val_loss", min_delta=100, patience=1)]

    whole = assert_resumes(ModelCheckpoint("saved", save_top_k=-1), callbacks=callbacks, max_epochs=9)
    assert whole.current_epoch == 2


class LazySampler(data.Sampler):
    def __len__(self):
        return 8

    def __iter__(self):
        return (random.randrange(10) for _ in range(8))


class Counting:
    """A loader of the user's own, whose batches depend on how many it has ever made."""

    made = 0

    def __len__(self):
        return 4

    def __iter__(self):
        for _ in range(4):
            self.made += 1
            yield torch.full((2, 5), self.made / 10) + noise()

    def state_dict(self):
        return {"made": self.made}

    def load_state_dict(self, state):
        self.made = state["made"]


def sampled(sampler, **options):
    return DataLoader(Augmented(), batch_size=2, sampler=sampler, **options)


def generator():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "generator": lambda: shuffled(8, generator=generator()),
    "replacement": lambda: DataLoader(
        Augmented(), 20, sampler=data.RandomSampler(range(10), True, 80, generator=generator())
    ),
    "weighted": lambda: sampled(data.WeightedRandomSampler(range(1, 11), 8)),
    "subset": lambda: sampled(data.SubsetRandomSampler(range(7))),
    "distributed": lambda: sampled(data.DistributedSampler(range(8), num_replicas=1, rank=0)),
    "lazy sampler": lambda: sampled(LazySampler()),
    "batch sampler": lambda: DataLoader(
        Augmented(),
        batch_sampler=data.BatchSampler(data.RandomSampler(range(10), generator=generator()), 3, False),
    ),
    "unbatched": lambda: DataLoader(torch.arange(40.0).sin().view(4, 2, 5), batch_size=None, shuffle=True),
    "stream": lambda: DataLoader(Stream(), batch_size=2),
    "stateful": lambda: StatefulDataLoader(Augmented(8), batch_size=2, shuffle=True),
    "stateful stream": lambda: StatefulDataLoader(Stream(), batch_size=2),
    "own stateful": Counting,
    "list": lambda: DataLoader(list(torch.arange(40.0).sin().view(8, 5)), 2),
    "cycled": lambda: {"long": shuffled(8), "short": shuffled(3)},
    "cycled with a stream": lambda: {"stream": DataLoader(Stream(), batch_size=2), "short": shuffled(3)},
    "max_size": lambda: CombinedLoader({"long": shuffled(8), "short": shuffled(3)}, "max_size"),
    "min_size": lambda: CombinedLoader({"long": shuffled(12), "short": shuffled(8)}, "min_size"),
}
WITH_WORKERS = {
    "shuffled": lambda: shuffled(8, num_workers=2),
    "persistent": lambda: sampled(LazySampler(), num_workers=2, persistent_workers=True),
    "persistent stream": lambda: DataLoader(Stream(4), 2, num_workers=2, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(
        Augmented(8), 2, shuffle=True, num_workers=2, persistent_workers=True
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_loaders(kind):
    assert_resumes(train=LOADERS[kind], pick=slice(1, 7, 2))


@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_loaders_with_workers(kind):
    assert_resumes(train=WITH_WORKERS[kind], val=WITH_WORKERS[kind], pick=slice(4, 5))


def test_number_of_workers_does_not_matter_for_a_map_style_dataset():
    whole = run(every_step())
    assert_same_run(run(train=lambda: shuffled(num_workers=2), path=saved_files()[6]), whole)


def test_persistent_workers_persist_and_still_serve_the_user():
    loader, workers, seen = shuffled(4, num_workers=1, persistent_workers=True), set(), []

    class Peek(pl.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            assert trainer.train_dataloader is loader
            seen.append(len(list(loader)))
            workers.add(loader._iterator._workers[0].pid)

    run(Peek(), train=lambda: loader)
    assert (seen, len(workers)) == ([2, 2], 1)


def test_consumed_samples_are_not_loaded_and_the_rest_are_loaded_once(capsys):
    first, second = shuffled(), shuffled()
    run(every_step(), train=lambda: first)
    run(train=lambda: second, path=saved_files()[2])
    assert second.dataset.loaded == first.dataset.loaded[6:]
    epochs = first.dataset.loaded[:10], first.dataset.loaded[10:]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]
    assert "Replaying" not in capsys.readouterr().err


def test_replaying_a_stream_shows_progress(capsys):
    run(every_step(), train=LOADERS["stream"])
    run(train=LOADERS["stream"], path=saved_files()[2], enable_progress_bar=True)
    assert "Replaying consumed batches: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("period", [0, 2])
def test_loaders_that_are_built_at_random(period):
    class Splitting(Noisy):
        def train_dataloader(self):
            return DataLoader(data.random_split(Augmented(), [4, 6])[0], 2)

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 6  # Builds the loader ahead of time.
            return super().configure_optimizers()

    assert_resumes(
        model=Splitting, train=lambda: None, max_epochs=3, reload_dataloaders_every_n_epochs=period
    )


class Manual(Noisy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters()) for index in (0, 3)]


class Teacher(Noisy):
    def on_train_batch_end(self, *_):
        self.marks += self.net[0].weight.detach().sum()


@pytest.mark.parametrize("model", [Manual, Teacher])
def test_manual_optimization_and_work_in_the_modules_batch_end(model):
    assert_resumes(model=model, limit_train_batches=4)


class Measuring(Noisy):
    """Keeps torchmetrics in each common way: logged or computed by hand, reset or kept for the whole run."""

    def __init__(self):
        super().__init__()
        errors = {str(squared): torchmetrics.MeanSquaredError(squared) for squared in (True, False)}
        self.by_hand = torchmetrics.MetricCollection(errors)
        self.composed, self.in_validation = 2 * torchmetrics.MeanMetric(), 2 * torchmetrics.MeanMetric()
        self.whole_run = torchmetrics.CatMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.by_hand.update(loss.detach()[None], torch.zeros(1))
        self.composed.update(loss.detach())
        self.log("composed", self.composed, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        for metric in (self.in_validation, self.whole_run):
            metric.update(self.loss(batch))
        self.log("in_validation", self.in_validation)

    def on_train_epoch_end(self):
        self.log_dict({**self.by_hand.compute(), "whole_run": self.whole_run.compute().sum()})
        self.by_hand.reset()


@pytest.mark.parametrize(
    "hook", ["on_train_batch_end", "on_validation_batch_end", "on_validation_end", "on_train_epoch_end", None]
)
def test_torchmetrics_go_on_however_they_are_logged(hook):
    saver = Saver(hook) if hook else ModelCheckpoint("saved", save_top_k=-1, save_on_train_epoch_end=True)
    assert_resumes(saver, model=Measuring, limit_train_batches=2, pick=slice(3))


def test_stream_that_is_shorter_than_it_says():
    class Overstated(Stream):
        def __len__(self):
            return 12

    saver = ModelCheckpoint("saved", save_top_k=-1)
    assert_resumes(saver, train=lambda: DataLoader(Overstated(), 2), model=lambda: Noisy("loss"))


def test_stochastic_weight_averaging_keeps_its_scheduler_in_a_resumed_epoch():
    def callbacks():
        return [StochasticWeightAveraging(0.1, swa_epoch_start=2, device="cpu")]

    assert_resumes(model=Plain, callbacks=callbacks, max_epochs=4, limit_train_batches=2, pick=slice(2, 5, 2))


def split():
    return DataLoader(data.random_split(Augmented(), [8, 2])[0], 2)


class Settling(Noisy):
    def __init__(self):
        super().__init__()
        self.net[0].eval().requires_grad_(False)


def test_periodic_saves_wait_for_the_end_of_accumulation():
    timed = ModelCheckpoint("saved", train_time_interval=timedelta(seconds=1e-9), save_top_k=-1)
    run(every_step("first"), accumulate_grad_batches=2)
    run(timed, accumulate_grad_batches=2, path=saved_files("first")[0])
    sections = [torch.load(path)["lightning_kit"]["resume"] for path in saved_files()]
    assert [section["position"]["batch"] for section in sections] == [4, 5, 2, 4, 5]


def test_log_options_may_be_edited_between_runs():
    class Edited(Noisy):
        def log(self, *arguments, **options):
            super().log(*arguments, **options, prog_bar=True)

    whole = run(every_step())
    resumed = run(model=Edited, path=saved_files()[1])
    assert_same_run(resumed, whole)
    assert "loss_epoch" in resumed.progress_bar_metrics


@pytest.mark.parametrize(
    ("hook", "first", "second", "reason"),
    [
        ("on_train_batch_end", {"accumulate_grad_batches": 3}, {}, "middle of gradient accumulation"),
        ("on_validation_end", {"accumulate_grad_batches": 3, "val_check_interval": 2}, {}, "accumulation"),
        ("on_train_batch_end", {"model": Manual}, {}, "middle of gradient accumulation"),
        ("on_after_backward", {}, {}, "middle of a training step"),
        ("on_train_batch_end", {"model": Teacher}, {}, "on_train_batch_end"),
        ("on_train_batch_end", {"exact": False}, {"exact": True}, "saved without ExactResume"),
        (
            "on_train_batch_end",
            {},
            {"train": lambda: DataLoader(Augmented(), 5)},
            "batch size was 2 and is 5",
        ),
        ("on_train_epoch_end", {}, {"train": lambda: shuffled(4)}, "number of batches was 5 and is 2"),
        ("on_train_epoch_end", {"train": split}, {}, "start of the data's split was"),
        ("on_train_batch_end", {}, {"accumulate_grad_batches": 2}, "accumulate_grad_batches was 1 and is 2"),
        ("on_train_batch_end", {}, {"gradient_clip_val": 0.1}, "gradient_clip_val was None and is 0.1"),
        (
            "on_train_batch_end",
            {"model": Settling},
            {"model": Noisy},
            "eval mode was 1 and is 0 .* was 2 and is 4",
        ),
        ("on_train_batch_end", {}, {"precision": "bf16-mixed"}, "precision was 32-true and is bf16-mixed"),
        ("on_train_batch_end", {}, {"train": lambda: DataLoader(Augmented(), 2)}, "began with another batch"),
        ("on_train_batch_end", {}, {"train": lambda: shuffled(num_workers=1, in_order=False)}, "in_order"),
    ],
)
def test_inexact_resume_says_why_and_trains_on(hook, first, second, reason):
    run(Saver(hook), max_epochs=1, **first)
    with pytest.warns(LightningKitWarning, match=reason):
        assert run(path=saved_files()[0], **{**first, **second}).current_epoch == 2


def test_seed_follows_the_global_one_unless_it_is_given():
    def final(global_seed, seed):
        torch.manual_seed(global_seed)
        trainer = make_trainer(ExactResume(seed), max_steps=2, limit_val_batches=0)
        trainer.fit(model := Noisy(), shuffled())
        return model.net[0].weight.tolist()

    assert final(0, None) == final(0, None) != final(1, None)
    assert final(0, 7) == final(1, "7") != final(0, 8)


def test_another_seed_on_resume_is_used_and_reported():
    whole = run(ExactResume(1), every_step(), exact=False)
    with pytest.warns(LightningKitWarning, match="the seed was 1 and is 2") as caught:
        resumed = run(ExactResume(2), exact=False, path=saved_files()[2])
    assert sum(warning.category is LightningKitWarning for warning in caught) == 1
    assert resumed.logger.rows[0] not in whole.logger.rows


@pytest.mark.parametrize("seed", [-1, 1.5, "many", True])
def test_bad_seed_is_refused(seed):
    with pytest.raises(ConfigError, match="seed="):
        ExactResume(seed)


def test_unsupported_setups_are_refused_before_training(monkeypatch):
    class Fetching(Noisy):
        def training_step(self, dataloader_iter):
            raise AssertionError

    with pytest.raises(ConfigError, match="dataloader_iter"):
        run(model=Fetching)
    with pytest.raises(ConfigError, match="takes one ExactResume"):
        run(ExactResume(3))
    monkeypatch.delattr(pl.loops._FitLoop, "_load_combined_loader_states")
    trainer = make_trainer(ExactResume())
    with pytest.raises(ConfigError, match="_load_combined_loader_states, which this version of Lightning"):
        trainer.fit(Noisy(), shuffled())
    assert "run" not in vars(trainer.fit_loop)


class Pickler(pl.Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        copy.deepcopy(pl_module)
        # Spawned workers are sent the whole Trainer when `collate_fn` is a data module's method.
        assert pickle.loads(pickle.dumps(trainer)).callbacks[0].seed == trainer.callbacks[0].seed

    on_validation_batch_end = on_train_batch_end


def test_fit_leaves_nothing_behind_and_all_pickles_meanwhile():
    saver, model = every_step(), Noisy()
    trainer = make_trainer(ExactResume(0), Pickler(), saver)
    loops = (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop)
    before, state = [set(vars(loop)) for loop in loops], torch.get_rng_state()
    trainer.fit(model, shuffled(), shuffled(4))
    assert [set(vars(loop)) for loop in loops] == before
    assert not [name for name in vars(saver) if name.startswith("on_")]
    assert torch.equal(torch.get_rng_state(), state)
    trainer.validate(model, shuffled(4), ckpt_path=saved_files()[0], verbose=False)
    run(Pickler(), path=saved_files()[6])


class Plain(Noisy):
    lr = 0.01

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def test_second_fit_of_one_trainer_continues_the_run():
    def fitted(*limits):
        trainer, model = make_trainer(ExactResume(0)), Plain()
        for trainer.fit_loop.max_epochs in limits:
            trainer.fit(model, shuffled(), shuffled(4))
        return outcome(trainer)

    assert_identical(fitted(1, 2), fitted(2))


def test_learning_rate_search_does_not_move_the_run():
    def fitted(search):
        trainer, model = make_trainer(ExactResume(0), limit_val_batches=0), Plain()
        if search:
            Tuner(trainer).lr_find(model, shuffled(), num_training=7, update_attr=False)
        trainer.fit(model, shuffled())
        return weights(model)

    assert_identical(fitted(search=True), fitted(search=False))


@pytest.mark.parametrize("order", [1, -1])
def test_with_the_average_and_restored_generators_in_either_order(order):
    def averaged(*savers, path=None):
        callbacks = [
            ExactResume(),
            EMACallback(0.9, apply_on_fit_end=False),
            ExecutableMetadataCallback(on_mismatch="ignore"),
        ][::order]
        trainer = run(*callbacks, *savers, exact=False, path=path, val_check_interval=2)
        with use_weights(trainer.lightning_module, "ema"):
            average = weights(trainer.lightning_module)
        return trainer, average

    whole, average = averaged(every_step(), Saver("on_validation_batch_end"))
    assert not torch.equal(average["net.0.weight"], whole.lightning_module.net[0].weight)
    for path in saved_files()[1::4]:
        resumed, resumed_average = averaged(path=path)
        assert_same_run(resumed, whole)
        assert_identical(resumed_average, average)


def test_a_checkpoint_callback_that_the_trainer_overlooks_is_refused():
    class Unified(NoisySteps, lightning.pytorch.LightningModule):
        pass

    trainer = lightning.pytorch.Trainer(
        callbacks=[ExactResume(), ModelCheckpoint(monitor="loss")], logger=False
    )
    with pytest.raises(ConfigError, match=r"Use lightning\.pytorch\.callbacks\.ModelCheckpoint"):
        trainer.fit(Unified(), [0])


def test_unified_namespace():
    class Unified(NoisySteps, lightning.pytorch.LightningModule):
        pass

    saver = every_step(lightning=lightning.pytorch)
    assert_resumes(saver, model=Unified, lightning=lightning.pytorch, logger=False, pick=slice(2, 5, 2))
