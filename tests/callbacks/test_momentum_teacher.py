"""The momentum teacher of docs/how-to/training.md, against a copy of the student that is updated by hand."""

import math
from copy import deepcopy

import pytest
import safetensors.torch
import torch
from torch import nn

import lightning_kit as kit
from tests.averaging import Trajectory, assert_close, averaged, recursive, training
from tests.helpers import Model, assert_identical, fit, make_trainer, weights
from tests.test_docs import reader, recipe


def follow(change=lambda sample: sample):
    ((language, sample),) = recipe("training.md", "Train with a momentum teacher")
    with reader(with_model=False) as person:
        person.follow([(language, change(sample))])
    return person.namespace


def by_hand(model, views, accumulate):
    teacher, optimizer = deepcopy(model.encoder), model.configure_optimizers()
    batches = 3 * list(views)
    for count, batch in enumerate(batches, start=1):
        with torch.no_grad():
            target = teacher(batch[:, 0])
        loss = -nn.functional.cosine_similarity(model.predictor(model.encoder(batch[:, 1])), target).mean()
        (loss / accumulate).backward()
        if count % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
            momentum = 0.95 - 0.05 * math.cos(math.pi * count / len(batches))
            for own, students in zip(teacher.parameters(), model.encoder.parameters(), strict=True):
                own.data = momentum * own.data + (1 - momentum) * students.data
    return teacher


@pytest.mark.parametrize("accumulate", [1, 2])
def test_student_and_teacher_are_those_of_a_run_by_hand(accumulate):
    torch.manual_seed(0)
    run = follow(lambda text: text.replace("Trainer(", f"Trainer(accumulate_grad_batches={accumulate}, "))
    torch.manual_seed(0)
    teacher = by_hand(student := run["BYOL"](), run["views"], accumulate)
    torch.testing.assert_close(training(run["model"]), weights(student))
    torch.testing.assert_close(safetensors.torch.load_file("teacher.safetensors"), weights(teacher))
    assert not torch.allclose(teacher[1].running_mean, student.encoder[1].running_mean, atol=1e-3)


class Distilled(Model):
    """The student goes first."""

    def training_step(self, batch, batch_idx):
        student = self(batch[0])
        with torch.no_grad(), kit.use_weights(self, "ema"):
            target = self(batch[0] + 1)
        return (student - target - batch[1]).square().mean()


def teacher():
    return kit.EMACallback(1, warmup=lambda n: min(0.5 + n / 16, 1), buffers="own")


def test_the_statistics_start_as_the_models_and_survive_validation_and_a_resume():
    fit(whole := Distilled(), teacher(), num_sanity_val_steps=1)
    fit(Distilled(), teacher(), max_epochs=1).save_checkpoint("half.ckpt")
    fit(resumed := Distilled(seed=1), teacher(), ckpt_path="half.ckpt")
    assert_identical(averaged(resumed), averaged(whole))
    assert_identical(weights(resumed), weights(whole))
    assert averaged(whole)["head.1.num_batches_tracked"] == whole.head[1].num_batches_tracked == 8

    batch = torch.randn(8, 128), torch.randn(8, 2)
    make_trainer(teacher(), max_epochs=1).fit(model := Distilled(), iter([batch]))
    (copy := Distilled())(batch[0] + 1)
    assert_identical(averaged(model)["head.1.running_var"], copy.head[1].running_var)


def test_decay_caps_a_function():
    def rising(n):
        return 0.5 + n / 20

    fit(model := Model(), trajectory := Trajectory(), kit.EMACallback(0.62, warmup=rising))
    expected = recursive(trajectory.states, "head.0.weight", lambda n: min(rising(n), 0.62))
    assert_close(averaged(model)["head.0.weight"], expected)
    with pytest.raises(kit.ConfigError, match="less than 1"):
        kit.EMACallback(1)
