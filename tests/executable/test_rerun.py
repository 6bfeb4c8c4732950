"""A resumed fit in which no batch is left to run still writes its export, or raises."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from lightning_kit import (
    CheckpointError,
    EMACallback,
    ExecutableMetadataCallback,
    LightningKitWarning,
    load_executable,
)
from tests.helpers import Model, assert_identical, fit

X = torch.randn(5, 128, generator=torch.Generator().manual_seed(2))


@dataclass
class Batch:
    x: torch.Tensor
    rows: list
    captions: list


class Nested(Model):
    def forward(self, batch, mask, *, negate):
        output = super().forward(batch.x[batch.rows[0]])
        return -output if negate is True and mask is None else output

    def loss(self, batch):
        return self(Batch(batch[0], [torch.arange(8)], ["text"] * 8), None, negate=True).square().mean()


class Scaled(Model):
    def forward(self, x, scale):
        return super().forward(x) * scale

    def loss(self, batch):
        return self(batch[0], 2.0).square().mean()


def fit_and_save(model, **options):
    callbacks = ExecutableMetadataCallback(export_path="model.pt2"), EMACallback(0.9, apply_on_fit_end=False)
    fit(model, *callbacks, **options).save_checkpoint("end.ckpt")


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (Model, lambda program: program(X)),
        (Nested, lambda program: program(Batch(X, [torch.arange(5).flip(0)], []), None, negate=True)),
    ],
)
def test_each_rerun_writes_what_the_run_wrote(kind, call):
    fit_and_save(kind())
    first = load_executable("model.pt2")
    for _ in range(2):  # The second resumes a file that a fit without a batch has saved.
        Path("model.pt2").unlink()
        fit_and_save(kind(), ckpt_path="end.ckpt")
        again = load_executable("model.pt2")
        assert_identical(call(again), call(first))
        for key in ("inputs", "sizes", "step"):
            assert again.metadata[key] == first.metadata[key]


def test_a_value_that_the_checkpoint_lacks_is_not_made_up():
    fit_and_save(Scaled())
    expected = load_executable("model.pt2")(X, 2.0)
    Path("model.pt2").unlink()
    with pytest.raises(CheckpointError, match=r"not written: forward reads the input scale.*No batch ran"):
        fit_and_save(Scaled(), ckpt_path="end.ckpt")
    assert [path.name for path in Path().iterdir()] == ["end.ckpt"]
    model = Scaled()
    model.example_input_array = (X, 2.0)
    fit_and_save(model, ckpt_path="end.ckpt")
    assert_identical(load_executable("model.pt2")(X, 2.0), expected)


def test_the_runs_own_export_stays_where_it_cannot_be_made_again():
    fit_and_save(Scaled())
    before = Path("model.pt2").read_bytes()
    with pytest.warns(LightningKitWarning, match="has this run's seed and step, and stays"):
        fit_and_save(Scaled(), ckpt_path="end.ckpt")
    assert Path("model.pt2").read_bytes() == before
    fit_and_save(Scaled(), ckpt_path="end.ckpt", max_epochs=3)
    Path("model.pt2").write_bytes(before)
    with pytest.raises(CheckpointError, match="not written"):
        fit_and_save(Scaled(), ckpt_path="end.ckpt", max_epochs=3)


def test_a_fit_without_a_batch_or_a_record_raises():
    with pytest.raises(CheckpointError, match=r"inputs of forward are unknown.*example_input_array"):
        fit_and_save(Model(), max_epochs=0)
