"""What DivergenceGuard relies on in Lightning's logging and in DDP."""

import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.strategies import DDPStrategy

from lightning_kit.guard.logged import RESULTS
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.wrapping import wrapping
from tests.helpers import Model, loader, make_trainer


class Logs(Model):
    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True)
        return loss


def test_a_logged_value_replaces_the_sums_and_writes_to_none():
    seen = []

    def note(trainer, *_):
        (entry,) = private(trainer, RESULTS).values()
        seen.extend((each, each.clone()) for each in (entry.value, entry.cumulated_batch_size))

    make_trainer(LambdaCallback(on_train_batch_end=note), max_epochs=1).fit(Logs(), loader())
    assert len(seen) == 8
    assert all(tensor == copy for tensor, copy in seen)


def test_the_logger_connector_ends_a_batch_after_its_hooks_and_an_epoch_before_them():
    calls = []
    hooks = LambdaCallback(
        on_train_batch_end=lambda *_: calls.append("batch hook"),
        on_train_epoch_end=lambda *_: calls.append("epoch hook"),
    )
    trainer = make_trainer(hooks, max_epochs=1, limit_val_batches=0)

    def noted(original):
        calls.append(original.__name__)
        return original()

    connector = [trainer._logger_connector]
    with wrapping(connector, "on_batch_end", noted), wrapping(connector, "epoch_end_reached", noted):
        trainer.fit(Logs(), loader(1))
    assert calls == ["batch hook", "on_batch_end", "epoch_end_reached", "epoch hook"]


def test_lightning_calls_back_from_inside_the_wrappers_forward():
    model, calls = Model(), []

    class Outer(torch.nn.Module):
        def forward(self, *args):
            model(*args)
            calls.append("outer")

    redirection = DDPStrategy()._forward_redirection
    with wrapping([redirection], "on_after_inner_forward", lambda *_: calls.append("inner")):
        redirection(Outer(), model, "loss", next(iter(loader())))
    assert calls == ["inner", "outer"]


def test_a_process_group_counts_its_collectives():
    assert hasattr(dist.ProcessGroup, "_get_sequence_number_for_group")
