"""The seeds that a user sets mean what they mean in Lightning alone, and such runs resume exactly."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, RandomSampler

from lightning_kit import ExactResume, LightningKitWarning
from tests.helpers import make_trainer
from tests.resume.test_streams import Numbers, Records, sample
from tests.resume_helpers import assert_same_run, every_step, noise, run, saved_files, shuffled


class Shuffling(torch.utils.data.IterableDataset):
    def __init__(self, seed=None):
        self.seed = seed

    def __iter__(self):
        if self.seed is not None:
            pl.seed_everything(self.seed, verbose=False)
        return map(sample, torch.randperm(12).tolist())


class Reads(Records):
    """For each step, the batch of each loader. For each validation batch, it and a draw."""

    def __init__(self):
        super().__init__()
        self.validated = []

    def training_step(self, batches, batch_idx):
        self.seen.append([batch.tolist() for batch in batches])
        return self.weight * 1

    def validation_step(self, batch, batch_idx):
        self.validated.append((batch.tolist(), noise()))


def fit(train, val, *callbacks, model=Reads, path=None, exact=True, **options):
    pl.seed_everything(1 if path is None else 2)
    trainer = make_trainer(*[ExactResume()][:exact], *callbacks, **options)
    trainer.fit(module := model(), train and train(), val and val(), ckpt_path=path)
    return module


def generator(seed=7):
    return torch.Generator().manual_seed(seed)


def numbers(**options):
    return DataLoader(Numbers(), 4, **{"shuffle": "sampler" not in options, **options})


def seed_worker(number):
    pl.seed_everything(number, verbose=False)


def sharing():
    shared = generator()
    return [numbers(generator=shared), numbers(generator=shared)]


def two(make):
    return lambda: [make(), make()]


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
PAIRS = {
    "alike": two(lambda: numbers(generator=generator())),
    "alike samplers": two(lambda: numbers(sampler=RandomSampler(range(12), True, generator=generator()))),
    "alike with workers": two(lambda: numbers(generator=generator(), num_workers=1)),
    "apart": lambda: [numbers(generator=generator(seed)) for seed in (1, 2)],
    "one generator for both": sharing,
    "no generator": two(numbers),
    "workers seeded alike": two(lambda: numbers(shuffle=False, num_workers=1, worker_init_fn=seed_worker)),
    "persistent workers seeded alike": two(lambda: numbers(worker_init_fn=seed_worker, **PERSISTENT)),
    "streams": two(lambda: DataLoader(Shuffling(), 4, generator=generator(), num_workers=1)),
    "persistent streams": two(lambda: DataLoader(Shuffling(), 4, generator=generator(), **PERSISTENT)),
    "unseeded persistent streams": two(lambda: DataLoader(Shuffling(), 4, **PERSISTENT)),
}


def what_is_alike(seen):
    """Whether the two loaders have one order, and whether they have the same noise."""
    read = torch.tensor(seen)  # step, loader, sample, (number, noise)
    return [torch.equal(read[:, 0, :, part], read[:, 1, :, part]) for part in (0, 1)]


def orders(seen):
    """The first loader's, in two epochs."""
    return torch.tensor(seen)[:, 0, :, 0].reshape(2, 12).tolist()


@pytest.mark.parametrize("kind", PAIRS)
def test_loaders_are_paired_as_in_lightning_alone(kind):
    alone = fit(PAIRS[kind], None, exact=False).seen
    whole = fit(PAIRS[kind], None, every_step()).seen
    # Lightning begins a further pass over the first stream as an epoch ends, which unpairs its later epochs.
    assert what_is_alike(whole[:3]) == what_is_alike(whole[3:]) == what_is_alike(alone[:3])
    assert (orders(whole)[0] == orders(whole)[1]) == (orders(alone)[0] == orders(alone)[1])
    for step in (1, 3, 4):
        assert fit(PAIRS[kind], None, path=saved_files()[step - 1]).seen == whole[step:]


def test_a_generator_that_a_hook_seeds_for_each_epoch_decides_the_order():
    class Repeating(Reads):
        def on_train_epoch_start(self):
            for loader in self.trainer.train_dataloader:
                loader.generator.manual_seed(3)

    whole = fit(PAIRS["apart"], None, every_step(), model=Repeating).seen
    assert what_is_alike(whole) == [True, False]
    assert orders(whole)[0] == orders(whole)[1]
    assert fit(PAIRS["apart"], None, model=Repeating, path=saved_files()[0]).seen == whole[1:]


def test_a_loader_that_is_built_anew_with_one_seed_keeps_its_order_and_augments_anew():
    def fitted(*callbacks, num_workers=0, **options):
        class Reloading(Reads):
            def train_dataloader(self):
                return [numbers(generator=generator(), num_workers=num_workers)]

        options |= {"model": Reloading, "max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
        return fit(None, None, *callbacks, **options)

    def what_repeats(seen):
        """In the last two epochs. Lightning opens a reloaded loader twice, so its first epoch differs."""
        return what_is_alike([first + second for first, second in zip(seen[3:6], seen[6:], strict=True)])

    whole = fitted(every_step()).seen
    assert what_repeats(whole) == what_repeats(fitted(exact=False).seen) == [True, False]
    assert fitted(num_workers=1).seen == whole
    for step in (1, 3, 4):
        assert fitted(path=saved_files()[step - 1]).seen == whole[step:]


def test_a_stream_that_seeds_itself_draws_what_it_draws_alone():
    def train():
        return [DataLoader(Shuffling(seed=5), 4)]

    assert fit(train, None).seen == fit(train, None, exact=False).seen


@pytest.mark.parametrize("val", [numbers, lambda: numbers(shuffle=False)])
@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_epoch_start"])
def test_a_seed_for_validation_gives_the_numbers_of_lightning_alone(hook, val):
    def validated(exact):
        seeding = LambdaCallback(**{hook: lambda *_: pl.seed_everything(0)})
        return fit(lambda: [numbers()], val, seeding, exact=exact).validated

    assert validated(exact=True) == validated(exact=False)


def test_a_seed_for_validation_holds_beside_persistent_workers_and_does_not_reach_training():
    def fitted(*callbacks, **options):
        return fit(lambda: [numbers()], lambda: numbers(**PERSISTENT), *callbacks, **options)

    seeding = LambdaCallback(on_validation_start=lambda *_: pl.seed_everything(0))
    seeded, alone = fitted(seeding), fitted(seeding, exact=False)
    assert [draw for _, draw in seeded.validated] == [draw for _, draw in alone.validated]
    assert seeded.seen == fitted().seen


def test_without_a_seed_each_validation_draws_anew_and_a_generator_fixes_its_order():
    def validated_orders(**options):
        validated = fit(lambda: [numbers()], lambda: numbers(**options)).validated
        assert len({draw for _, draw in validated}) == 6
        return torch.tensor([batch for batch, _ in validated])[..., 0].view(2, 12).tolist()

    first, second = validated_orders()
    assert first != second
    first, second = validated_orders(generator=generator())
    assert first == second


@pytest.mark.parametrize("period", [0, 1])
def test_one_generator_for_everything(period):
    class Sharing(Reads):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator()
            self.generator.seed()

        def train_dataloader(self):
            return [numbers(generator=self.generator)]

        def val_dataloader(self):
            return numbers(generator=self.generator)

        def training_step(self, batches, batch_idx):
            drawn = torch.rand(1, generator=self.generator)
            return super().training_step([*batches, drawn], batch_idx)

    options = {"model": Sharing, "val_check_interval": 2, "reload_dataloaders_every_n_epochs": period}
    after_epochs = ModelCheckpoint("epochs", save_top_k=-1, save_on_train_epoch_end=True)
    whole = fit(None, None, every_step(), after_epochs, **options)
    for step, path in [*enumerate(saved_files()[:4], start=1), (3, saved_files("epochs")[0])]:
        resumed = fit(None, None, path=path, **options)
        assert resumed.seen == whole.seen[step:]
        assert resumed.validated == whole.validated[-len(resumed.validated) :]


@pytest.mark.parametrize(
    "hook", ["on_fit_start", "on_train_start", "on_train_batch_end", "on_train_epoch_end"]
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_reading_a_checkpoint_through_the_strategy_changes_nothing(hook, is_resumed):
    run(every_step())
    files = saved_files()
    path = files[1] if is_resumed else None

    def read(trainer, *_):
        for each in (files[6], files[1]):
            assert trainer.strategy.load_checkpoint(each)["global_step"]

    assert_same_run(run(LambdaCallback(**{hook: read}), path=path), run(path=path))


def test_validating_an_earlier_checkpoint_after_the_fit_does_not_move_the_saved_position():
    trainer = run(every_step())
    trainer.save_checkpoint("before.ckpt")
    trainer.validate(trainer.lightning_module, shuffled(4), ckpt_path=saved_files()[0], verbose=False)
    trainer.save_checkpoint("after.ckpt")
    before, after = (torch.load(f"{name}.ckpt")["lightning_kit"]["resume"] for name in ("before", "after"))
    assert after["position"] == before["position"]


def test_fits_that_shared_the_generators_in_two_threads_say_so_on_a_resume():
    both_are_training = threading.Barrier(2)

    def fit_into(folder):
        meeting = LambdaCallback(on_train_start=lambda *_: both_are_training.wait(100))
        run(meeting, every_step(folder), train=lambda: shuffled(4), max_epochs=1)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fit_into, ["first", "second"]))
    with pytest.warns(LightningKitWarning, match="a fit in another thread drew"):
        run(path=saved_files("first")[0])


def test_a_resume_has_no_sanity_check_even_if_a_hook_asks_for_one():
    checks = []
    note = pl.callbacks.LambdaCallback(
        on_fit_start=lambda trainer, _: setattr(trainer, "num_sanity_val_steps", 1),
        on_validation_start=lambda trainer, _: checks.append(trainer.sanity_checking),
    )
    run(note, max_epochs=1).save_checkpoint("first.ckpt")
    assert checks.count(True) == 1
    run(note, path="first.ckpt")
    assert checks.count(True) == 1
