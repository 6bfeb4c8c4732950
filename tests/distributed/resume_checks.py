"""ExactResume on two ranks. Each check runs on every rank, in a folder that they share."""

import signal
import warnings

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, SubsetRandomSampler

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
