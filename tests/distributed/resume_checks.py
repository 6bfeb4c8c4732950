"""ExactResume on two ranks. Each check runs on every rank, in a folder that they share."""

import os
import random
import signal
import warnings
from functools import partial
from types import MethodType

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.seed import pl_worker_init_function
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

from lightning_kit import ExactResume, LightningKitWarning
from tests import helpers
from tests.distributed.models import local, reshard
from tests.helpers import assert_identical
from tests.resume_helpers import Augmented, Noisy, every_step, noise, saved_files, shuffled


class Replica(Noisy):
    def __init__(self, shard):
        super().__init__(monitor="loss_epoch")
        self.shard, self.draws = shard, []

    def configure_model(self):
        if self.shard:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        self.draws.append(noise())
        return super().training_step(batch, batch_idx)


def fit(make_trainer, shard, *callbacks, train=None, path=None, warning=None, **options):
    """Return this rank's part of all that the run leaves behind."""
    pl.seed_everything(0)
    model, trainer = Replica(shard), make_trainer(ExactResume(), *callbacks, **{"max_epochs": 2, **options})
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(model, train or shuffled(16), shuffled(8), ckpt_path=path)
    # Only rank zero warns, and all ranks must fail together.
    said = from_all_ranks([str(each.message) for each in caught if each.category is LightningKitWarning])[0]
    assert [warning in message for message in said] == [True] if warning else not said, said
    reshard(model)
    state = {
        "weights": {name: local(tensor) for name, tensor in model.state_dict().items()},
        "moments": [local(trainer.optimizers[0].state[p]["exp_avg_sq"]) for p in model.parameters()],
        "metrics": dict(trainer.callback_metrics),
    }
    return state, model.draws


def from_all_ranks(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def check_resume_is_exact_and_ranks_draw_differently(make_trainer, shard):
    whole, draws = fit(make_trainer, shard, every_step("resume-steps"))
    first, second = from_all_ranks(draws)
    assert len({*first, *second}) == 16
    for step in (1, 4, 6):
        resumed, resumed_draws = fit(make_trainer, shard, path=saved_files("resume-steps")[step - 1])
        assert_identical(resumed, whole)
        assert resumed_draws == draws[step:]


def check_ranks_share_out_one_random_order(make_trainer, shard):
    samples = Augmented(16)
    fit(
        make_trainer,
        shard,
        train=DataLoader(samples, 2, sampler=SubsetRandomSampler(range(16))),
        max_epochs=1,
    )
    first, second = from_all_ranks(samples.loaded)
    assert sorted(first + second) == list(range(16))


class Shared(IterableDataset):
    """Shuffles all samples, as it goes, with a global generator. Each rank keeps every other one."""

    def __init__(self, draw):
        self.draw, self.rank, self.first = draw, torch.distributed.get_rank(), []

    def __iter__(self):
        left = list(self.first or range(16))
        for place in range(16):
            index = left.pop(0 if self.first else self.draw(len(left)))
            if place % 2 == self.rank:
                yield torch.full((5,), float(index))


class Reader(Replica):
    """Notes the numbers of its samples. `hooks` are functions of the module, by the names of hooks."""

    def __init__(self, shard, **hooks):
        super().__init__(shard)
        self.read, self.validated = [], []
        vars(self).update({name: MethodType(hook, self) for name, hook in hooks.items()})

    def on_before_batch_transfer(self, batch, dataloader_idx):
        (self.read if self.training else self.validated).extend(batch[:, 0].int().tolist())
        return batch / 16

    def validation_step(self, batch, batch_idx):
        self.net(batch)  # With or without the callback, a draw would fall between other ones on each rank.


def read(make_trainer, model, loader, *callbacks, path=None, seeding=lambda rank: pl.seed_everything(0)):
    """Return what each rank read in training, and in validation."""
    seeding(torch.distributed.get_rank())
    trainer = make_trainer(ExactResume(), *callbacks, max_epochs=2)
    trainer.fit(model, loader(), loader(), ckpt_path=path)
    return from_all_ranks(model.read), from_all_ranks(model.validated)


def assert_shared_out(first, second):
    epochs = [first[:8] + second[:8], first[8:] + second[8:]]
    assert [sorted(epoch) for epoch in epochs] == [list(range(16))] * 2
    assert epochs[0] != epochs[1]


def by_torch(count):
    return int(torch.randint(count, ()))


def seed_apart(rank):
    pl.seed_everything(rank)


WORKERS = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


def check_ranks_that_were_seeded_alike_share_out_one_stream(make_trainer, shard):
    for number, options in enumerate(WORKERS[: 1 if shard else None]):

        def loader(options=options):
            return DataLoader(Shared(by_torch), 2, **options)

        folder = f"resume-shared-{number}"
        trained, validated = read(make_trainer, Reader(shard), loader, every_step(folder))
        assert_shared_out(*trained)
        assert_shared_out(*validated)
        path = saved_files(folder)[4]
        resumed = read(make_trainer, Reader(shard), loader, path=path, seeding=seed_apart)
        assert resumed == ([each[10:] for each in trained], [each[8:] for each in validated])


def check_ranks_share_a_stream_by_the_one_generator_that_was_seeded_alike(make_trainer, shard):
    def seed_python_alike(rank):
        seed_apart(rank)
        del os.environ["PL_GLOBAL_SEED"]  # Or Lightning would seed them all again.
        random.seed(0)

    def loader():
        return DataLoader(Shared(random.randrange), 2)

    assert_shared_out(*read(make_trainer, Reader(shard), loader, seeding=seed_python_alike)[0])


def check_ranks_share_an_order_that_a_hook_draws(make_trainer, shard):
    def shuffle(module):
        module.trainer.train_dataloader.dataset.first = torch.randperm(16).tolist()

    model = Reader(shard, on_train_epoch_start=shuffle)
    assert_shared_out(*read(make_trainer, model, lambda: DataLoader(Shared(by_torch), 2))[0])


class Sampling(IterableDataset):
    """Has no shares, so ranks that draw alike would train on the same samples."""

    def __iter__(self):
        return (torch.full((5,), float(by_torch(100))) for _ in range(8))


def check_ranks_that_were_seeded_apart_draw_apart(make_trainer, shard):
    def assert_apart(*callbacks, hooks=None, options=None, **others):
        model = Reader(shard, **hooks or {})
        (first, second), _ = read(
            make_trainer, model, lambda: DataLoader(Sampling(), 2, **options or {}), *callbacks, **others
        )
        assert first[:8] != second[:8]
        assert first[8:] != second[8:]

    def reseed(owner, *_):
        torch.manual_seed(owner.global_rank)

    assert_apart(seeding=seed_apart)
    assert_apart(hooks={"on_train_start": reseed})
    assert_apart(hooks={"on_train_epoch_start": reseed})
    assert_apart(pl.callbacks.LambdaCallback(on_train_start=reseed))
    by_rank = partial(pl_worker_init_function, rank=torch.distributed.get_rank())
    for options in WORKERS[1 : 1 if shard else None]:
        assert_apart(options={**options, "worker_init_fn": by_rank})


def check_train_dataloader_seeds_ranks_apart_until_a_hook_seeds_them_alike(make_trainer, shard):
    def trained(*callbacks, since, period, path=None, **hooks):
        class Seeded(Reader):
            def train_dataloader(self):
                if self.current_epoch >= since:
                    torch.manual_seed(100 + self.global_rank)
                return DataLoader(Sampling(), 2)

        pl.seed_everything(0)
        model = Seeded(shard, **hooks)
        trainer = make_trainer(*callbacks, max_epochs=2, reload_dataloaders_every_n_epochs=period)
        trainer.fit(model, val_dataloaders=shuffled(8), ckpt_path=path)
        return from_all_ranks(model.read)

    def alike_in_each_epoch(first, second):
        return [first[:8] == second[:8], first[8:] == second[8:]]

    def seed_alike(module):
        torch.manual_seed(module.current_epoch)

    cases = [
        ({"since": 0, "period": 0}, [False, False]),
        ({"since": 1, "period": 1}, [True, False]),
        ({"since": 0, "period": 1, "on_train_epoch_start": seed_alike}, [True, True]),
    ]
    for number, (options, alike) in enumerate(cases[: 1 if shard else None]):
        folder = f"resume-apart-{number}"
        whole = trained(ExactResume(), every_step(folder), **options)
        assert alike_in_each_epoch(*whole) == alike
        # Lightning fetches the run's first batch before any hook.
        assert alike_in_each_epoch(*trained(**options))[1] == alike[1]
        for step in (1, 4, 5):
            resumed = trained(ExactResume(), path=saved_files(folder)[step - 1], **options)
            assert resumed == [each[2 * step :] for each in whole]


def check_inexact_resumes_give_their_reason(make_trainer, shard):
    class Crash(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                raise ZeroDivisionError

    if shard:  # A sharded save is a collective, and its file is not for a plain Trainer.
        return
    saver = ModelCheckpoint("resume-crash", "crash", save_on_exception=True)
    with pytest.raises(ZeroDivisionError):
        fit(make_trainer, shard, saver, Crash())
    path = "resume-crash/crash.ckpt"
    fit(make_trainer, shard, path=path, warning="only rank zero's epoch metrics")
    fit(helpers.make_trainer, shard, path=path, warning="world_size was 2 and is 1")


def check_sigterm_on_one_rank_stops_all_at_an_exact_step(make_trainer, shard):
    class Sender(pl.Callback):
        def __init__(self, hook):
            setattr(self, hook, self.send)

        def send(self, trainer, *_):
            if trainer.global_rank == 1:
                signal.raise_signal(signal.SIGTERM)

    options = {"accumulate_grad_batches": 2}
    whole, draws = fit(make_trainer, shard, **options)
    for hook, batches in (("on_train_batch_start", 2), ("on_validation_batch_start", 4)):
        last = ModelCheckpoint(f"resume-{hook}", save_last=True, save_top_k=0)
        with pytest.raises(SIGTERMException):
            fit(make_trainer, shard, last, Sender(hook), **options)
        resumed, resumed_draws = fit(make_trainer, shard, path=last.last_model_path, **options)
        assert_identical(resumed, whole)
        assert resumed_draws == draws[batches:]
