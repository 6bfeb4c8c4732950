"""`lightning-kit posthoc`, against the average of the same width that the run kept."""

import math
import shutil

import fsspec
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

import lightning_kit as kit
from lightning_kit.cli import main
from tests.averaging import averaged
from tests.helpers import Model, fit, weights


def train(model, *callbacks, folder="run", **options):
    posthoc = kit.PostHocEMACallback(0.1, snapshot_every_n_steps=4, dirpath=f"{folder}/posthoc")
    saves = ModelCheckpoint(f"{folder}/checkpoints", "{step}", save_top_k=-1)
    return fit(model, posthoc, kit.EMACallback(0.5), saves, *callbacks, **options)


def posthoc(arguments, code=0, folder="run"):
    result = CliRunner().invoke(main, f"posthoc {folder}/posthoc {arguments} --sigma-rel 0.1")
    assert result.exit_code == code, result.output
    return result.output


def with_a_tie(seed=0):
    model = Model(seed)
    model.tied = model.head
    return model


def test_a_submodule_needs_no_checkpoint():
    train(model := Model())
    shutil.rmtree("run/checkpoints")
    posthoc("head.safetensors --submodule head")
    (head := Model(seed=1).head).load_state_dict(safetensors.torch.load_file("head.safetensors"))
    with kit.use_weights(model.eval(), "posthoc-0.1"):
        torch.testing.assert_close(head.eval()(x := torch.randn(4, 256)), model.head(x))
    assert "has no submodule 'haed'" in posthoc("out --submodule haed", code=2)
    assert "Name one with --checkpoint" in posthoc("out --format lightning", code=2)


@pytest.mark.parametrize("folder", ["run", "memory://posthoc-run"])
def test_the_runs_nearest_checkpoint_supplies_the_rest(folder):
    train(model := with_a_tie(), kit.TrainableOnlyCheckpoint(), folder=folder)
    train(with_a_tie(seed=1), folder=f"{folder}/another")
    with fsspec.open(f"{folder}/damaged.ckpt", "wb") as file:
        file.write(b"cut short")
    posthoc("whole.ckpt --format lightning", folder=folder)
    posthoc(f"whole.safetensors --checkpoint {folder}/checkpoints/step=8.ckpt", folder=folder)
    expected = averaged(model, "posthoc-0.1")
    torch.testing.assert_close(safetensors.torch.load_file("whole.safetensors"), expected)
    kit.load_weights(torch.compile(loaded := with_a_tie(seed=1), backend="eager"), "whole.ckpt")
    torch.testing.assert_close(weights(loaded), expected)
    posthoc("early.ckpt --format lightning --step 4", folder=folder)
    assert kit.read_metadata("early.ckpt")["step"] == 4


def test_a_checkpoint_that_does_not_go_with_the_snapshots_is_refused():
    class Unfreezing(Model):
        def on_train_epoch_start(self):
            self.base.requires_grad_(self.current_epoch > 0)

    train(Unfreezing()).save_checkpoint("weights.ckpt", weights_only=True)
    train(Model(), folder="other")
    for path in ("weights.ckpt", "other/checkpoints/step=8.ckpt"):
        assert "not a full checkpoint of the run" in posthoc(f"out --checkpoint {path}", code=2)
    assert "was trained: base.bias" in posthoc("out --checkpoint run/checkpoints/step=4.ckpt", code=2)
    assert "itself would lose" in posthoc("run/checkpoints/step=8.ckpt --format lightning", code=2)


def test_the_names_load_into_a_compiled_or_parallel_model():
    train(model := with_a_tie())
    other = with_a_tie()
    other.head = nn.DataParallel(torch.compile(other.head, backend="eager"))
    compiled = torch.compile(other, backend="eager")
    result = compiled.load_state_dict(kit.reconstruct_ema("run/posthoc", 0.1, model=compiled), strict=False)
    assert not result.unexpected_keys
    with kit.use_weights(model, "posthoc-0.1"):
        torch.testing.assert_close(list(other.parameters()), list(model.parameters()))
    with pytest.raises(kit.ConfigError, match="which this Sequential lacks"):
        kit.reconstruct_ema("run/posthoc", 0.1, model=model.head)


@pytest.mark.filterwarnings("ignore:The weights are no longer finite")
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_marked_checkpoint_is_passed_over_and_refused_by_name(value):
    class Diverging(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(2))

        def on_train_epoch_start(self):
            self.queue.fill_(value if self.current_epoch else 0)

    train(Diverging())
    posthoc("whole.ckpt --format lightning")
    assert torch.load("whole.ckpt")["state_dict"]["queue"].tolist() == [0, 0]
    marked = "out --checkpoint run/checkpoints/step=8.ckpt"
    assert "in queue" in posthoc(marked, code=1)
    posthoc(f"{marked} --submodule head")
    posthoc(f"{marked} --allow-nonfinite --format lightning")
    assert [*kit.read_metadata("out")["nonfinite"]["tensors"].values()] == [["queue"]]
