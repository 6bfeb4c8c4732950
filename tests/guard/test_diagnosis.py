import dataclasses
import random
from collections import deque, namedtuple

import numpy as np
import pytest
import torch
import torchmetrics
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from lightning_kit import DivergenceGuard, LightningKitError
from tests.contracts.kit import Sensitive, seed
from tests.guard.runs import assert_as_if_they_never_came, batches, run, state
from tests.helpers import Model, assert_identical
from tests.versions import needs


def report(model, data, **options):
    _, (message,) = run(model, data, DivergenceGuard(), **options)
    return message


def saved_batch(message):
    return torch.load(message.split()[-1].removesuffix("."), weights_only=True)["batch"]


Sample = namedtuple("Sample", ["x", "y", "image_id"])


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Graph:
    def __init__(self, x, y):
        self.x, self.y, self.itself = x, y, self


class TakesAnything(Model):
    def training_step(self, batch):
        if isinstance(batch, dict):
            return self.loss((torch.as_tensor(batch.pop("x")), batch.pop("y")))
        return self.loss((batch.x, batch.y))

    def transfer_batch_to_device(self, batch, *_):
        return batch


PATHS = [f"{index}.png" for index in range(8)]


@pytest.mark.parametrize(
    ("pack", "samples"),
    [
        (lambda x, y: {"x": x, "y": y, "meta": {"paths": PATHS}}, "3 (paths '3.png'), 6 (paths '6.png')"),
        (lambda x, y: Sample(x, y, torch.arange(100, 108)), "3 (image_id 103), 6 (image_id 106)"),
        (lambda x, y: {"x": x.numpy(), "y": y, "label": torch.arange(8)}, "3, 6"),
        (Record, "3, 6"),
        (Graph, "3, 6"),
    ],
    ids=["dict", "namedtuple", "numpy", "dataclass", "object"],
)
def test_a_corrupt_input_is_named_by_field_and_samples_and_saved(pack, samples):
    data = batches(4, corrupt=[2])
    data[2][0][6, 0] = torch.inf
    message = report(TakesAnything(), [pack(*batch) for batch in data], logger=CSVLogger("logs", "", "0"))
    assert f"The cause is in the input: batch.x has NaN in samples {samples} of 8" in message
    assert message.endswith("logs/0/guard/epoch=0-batch=2-rank=0.pt.")
    assert_identical(saved_batch(message)["x"], data[2][0])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Block(nn.Module):
    """`gate` is 1 in a healthy batch. `where` says which operation fails on 0."""

    def __init__(self, where):
        super().__init__()
        self.where = where
        self.masked = Apply(lambda x, mask: x + mask)
        self.divide = Apply(lambda x, gate: x / gate if where == "forward" else x)
        self.root = Apply(lambda x, gate: (x.square() * gate).sqrt() if where == "backward" else x)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x, gate, mask):
        x = self.masked(x, mask).softmax(-1)
        x = x * (gate / gate) if self.where == "between" else x
        return x + self.act(self.root(self.divide(x, gate) + 1, gate) * 1)


class Fragile(Model):
    def __init__(self, where, reentrant=None):
        super().__init__()
        self.block, self.criterion = Block(where), nn.MSELoss()
        self.where, self.reentrant = where, reentrant

    def training_step(self, batch):
        x, y, gate, mask = batch
        inputs = self.head[:2](self.base(x)), gate, mask
        if self.reentrant is None:
            hidden = self.block(*inputs)
        else:
            hidden = checkpoint(self.block, *inputs, use_reentrant=self.reentrant)
        loss = self.criterion(self.head[3](hidden), y + (1 - gate) * 1e30 * (self.where == "criterion"))
        loss = loss - gate.log() if self.where == "loss" else loss
        return (loss * gate).sqrt() if self.where == "loss backward" else loss


def gated(bad=2):
    mask = torch.tensor([0, -torch.inf] * 4)
    return [[*batch, torch.tensor(float(index != bad)), mask] for index, batch in enumerate(batches(4))]


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("where", "place"),
    [
        ("forward", "NaN arose in the forward of block.divide (Apply)."),
        ("between", "NaN arose in the forward of block (Block), before it calls block.divide (Apply)."),
        ("criterion", "inf arose in the loss, criterion (MSELoss)."),
        ("loss", "inf arose in the loss."),
        ("loss backward", "inf arose in the backward of the loss, in SqrtBackward0."),
        ("backward", "NaN arose in the backward of block.root (Apply), in SqrtBackward0."),
    ],
)
def test_the_first_place_is_named_and_a_mask_is_not(where, place, reentrant):
    (message,) = assert_as_if_they_never_came(lambda: Fragile(where, reentrant), gated(), [2])
    assert f"The first {place}" in message


def test_a_mask_is_not_blamed_for_a_bad_first_step():
    message = report(Fragile("backward"), gated(bad=0))
    assert "The first NaN arose in the backward of block.root" in message
    assert "perhaps as a mask: batch.3 has -inf" in message


def test_minus_inf_in_the_first_batch_is_named_with_its_sample():
    assert "batch.0 has -inf in sample 3" in report(Model(), batches(corrupt=[0], value=-torch.inf))


def test_missing_labels_in_a_healthy_batch_of_the_step_are_not_blamed():
    class Masks(Model):
        def loss(self, batch):
            known = batch[1].isfinite()
            return nn.functional.mse_loss(self(batch[0])[known], batch[1][known])

    data = batches(corrupt=[5])
    data[4][1][0] = torch.nan
    message = report(Masks(), data, accumulate_grad_batches=2)
    assert "batch.0 has NaN in sample 3" in message
    assert "batch=5-" in message


def test_a_field_that_is_popped_from_one_of_several_loaders_is_found():
    class Pops(Model):
        def training_step(self, batch):
            return self.loss((batch["labelled"].pop("x"), batch["labelled"]["y"]))

    data = [{"labelled": {"x": x, "y": y}} for x, y in batches(corrupt=[2])]
    assert "batch.labelled.x has NaN in sample 3" in report(Pops(), data)


@needs("torch", "2.9")
def test_a_step_with_flex_attention_is_run_again():
    class Attends(Fragile):
        def training_step(self, batch):
            x = batch[0][None, None]
            return super().training_step([flex_attention(x, x, x)[0, 0], *batch[1:]])

    assert "The first NaN arose in the forward of block.divide" in report(Attends("forward"), gated())


def test_a_failure_that_depends_on_a_random_draw_is_found_again():
    class Draws(Model):
        def loss(self, batch):
            return super().loss(batch) / (random.random() + np.random.rand() + torch.rand(()) > 0.9)

    seed()
    _, messages = run(Draws(), batches(24), DivergenceGuard())
    assert len(messages) >= 2
    assert all("The first inf arose in the loss" in message for message in messages)


def test_weights_are_blamed_if_a_healthy_batch_fails_as_well():
    def spoil(value):
        def hook(trainer, module, batch, index):
            if index == 2:
                module.head[3].weight.data.fill_(value)

        return LambdaCallback(on_train_batch_start=hook), DivergenceGuard(on_nonfinite="raise")

    with pytest.raises(LightningKitError, match=r"weights already had NaN: head\.3\.weight"):
        run(Model(), batches(), *spoil(torch.nan))
    with pytest.raises(LightningKitError, match="last healthy batch now fails as well"):
        run(Model(), batches(), *spoil(1e30))


class HasSideEffects(Sensitive, Model):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.error, self.seen = torchmetrics.MeanAbsoluteError(), torchmetrics.CatMetric()
        self.calls, self.history, self.recent, self.total = 0, [], deque(maxlen=3), torch.zeros(())
        self.generator = torch.Generator().manual_seed(0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def training_step(self, batch, batch_idx):
        draw = torch.rand(2, generator=self.generator)
        self.calls += 1
        self.total += 1
        self.history.append(draw)
        self.recent.append(draw)
        self.error(draw, draw * 2), self.seen.update(draw)
        self.log_dict({"calls": float(self.calls), "error": self.error}, on_epoch=True, batch_size=8)
        self.logger.log_metrics({"direct": self.calls}, self.global_step)
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.lr_schedulers().step()
        self.head[0].weight.data.mul_(0.99)
        self.head[3].bias.data = self.head[3].bias.data + 0.01


def test_the_diagnosis_leaves_no_trace(tmp_path):
    def outcome(diagnose):
        seed()
        heard = []
        listener = LambdaCallback(on_before_backward=lambda *_: heard.append(1))
        options = {"logger": CSVLogger("", "", str(diagnose)), "log_every_n_steps": 1}
        guard = DivergenceGuard(diagnose=diagnose)
        trainer, messages = run(
            model := HasSideEffects(), batches(corrupt=[2, 5]), guard, listener, **options
        )
        assert all(("sample 3" in message) == diagnose for message in messages)
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
        tensors = state(trainer), model.history, list(model.recent), model.total, model.seen.compute()
        plain = model.calls, len(heard), trainer.global_step, random.random(), np.random.rand()
        return (*tensors, torch.rand(1)), (*plain, (tmp_path / str(diagnose) / "metrics.csv").read_text())

    (tensors, plain), (expected_tensors, expected_plain) = outcome(True), outcome(False)
    assert_identical(tensors, expected_tensors)
    assert plain == expected_plain


def test_a_step_that_cannot_be_run_again_is_skipped_all_the_same():
    class Consumes(Fragile):
        def training_step(self, batch):
            return super().training_step(next(batch[0]))

    assert "unknown: a second run of the step failed with StopIteration" in report(
        Consumes("loss"), [[iter([batch])] for batch in gated()]
    )


def test_a_step_that_takes_its_own_batches():
    class Takes(Model):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    (message,) = assert_as_if_they_never_came(Takes, batches(corrupt=[2]), [2])
    assert "cannot be examined" in message


def test_a_folder_that_takes_no_file_does_not_end_the_run(tmp_path):
    (tmp_path / "guard").write_text("in the way")
    assert "could not be saved" in report(Model(), batches(corrupt=[2]))


def test_a_transformer_with_a_broken_embedding_and_a_batch_without_labels():
    from transformers import GPT2Config, GPT2LMHeadModel

    class Language(Model):
        def __init__(self):
            super().__init__()
            config = GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, tie_word_embeddings=False)
            self.net = GPT2LMHeadModel(config)
            self.net.gradient_checkpointing_enable()
            self.net.transformer.wte.weight.data[31] = torch.inf

        def training_step(self, batch):
            return self.net(**batch).loss

    data = [{"input_ids": torch.arange(start, start + 8).view(2, 4)} for start in (0, 8, 24, 16)]
    data = [{**batch, "labels": batch["input_ids"].clone()} for batch in data]
    data[3]["labels"][:] = -100
    _, (embedding, labels) = run(Language(), data, DivergenceGuard())
    assert "The first inf arose in the forward of net.transformer.wte (Embedding)" in embedding
    assert "The first NaN arose in the loss, net (GPT2LMHeadModel)" in labels


def test_weights_that_overflow_only_a_running_variance_have_diverged():
    def diverge(trainer, module, outputs, batch, index):
        if index == 1:
            module.head[0].weight.data.mul_(1e25)

    _, (message,) = run(Model(), batches(3), LambdaCallback(on_train_batch_end=diverge), DivergenceGuard())
    assert "its normalisation statistics have NaN or inf. The weights have diverged" in message
    assert "the activations overflow the running variance of head.1 (BatchNorm1d)" in message


def test_a_variance_that_was_spoiled_from_the_start_does_not_blame_the_weights():
    class Spoils(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.nan if batch_idx == 2 else 1)

    model = Spoils()
    model.head[1].running_var[0] = torch.inf
    assert "The first NaN arose in the loss" in report(model, batches(3))
