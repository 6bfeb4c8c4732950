import copy
import logging
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_kit import (
    BaseMismatchError,
    CheckpointError,
    ConfigError,
    EMACallback,
    LightningKitWarning,
    TrainableOnlyCheckpoint,
    load_weights,
    read_metadata,
)
from tests.averaging import averaged
from tests.frozen.helpers import BASE_SIZE, base_files, loaded, omitted, saved, widened
from tests.helpers import Model, assert_identical, fit, weights


def test_omission_goes_by_content(caplog):
    class Various(Model):
        def __init__(self):
            super().__init__()
            self.tied = self.base
            self.kept = nn.Embedding.from_pretrained(torch.full((128, 128), 1.0))
            self.register_buffer("constant", torch.full((128, 128), 2.0))
            self.register_buffer("queue", torch.full((128, 128), 3.0))
            self.register_buffer("small", torch.zeros(128 * 128 - 1))
            self.unused = nn.Parameter(torch.zeros(128, 128))

        def on_train_batch_start(self, *_):
            self.queue.data[0, 0] += 1

    with caplog.at_level(logging.INFO):
        model = saved(Various(), ModelCheckpoint("run", every_n_train_steps=1), keep="kept")
    assert omitted() == {"base.weight", "tied.weight", "constant"}
    assert read_metadata("run/one.ckpt")["base_size"] == BASE_SIZE + model.constant.nbytes
    assert len(safetensors.torch.load_file(base_files()[0])) == 2
    (line,) = [line for line in caplog.messages if "stay in the checkpoint" in line]
    assert "changed after the base was recorded: queue." in line
    assert_identical(weights(loaded(Various())), weights(model))
    with pytest.raises(ConfigError, match="keep='kpet' matches nothing"):
        saved(Various(), keep="kpet")


def test_layer_trained_in_an_earlier_fit_stays_through_later_fits_and_resumes():
    model = Model().requires_grad_(True)
    fit(model, TrainableOnlyCheckpoint(), max_epochs=1)
    model.base.requires_grad_(False)
    saved(model, save_base=False)
    resumed = Model()
    fit(resumed, TrainableOnlyCheckpoint(save_base=False), ckpt_path="run/one.ckpt").save_checkpoint(
        "two.ckpt"
    )
    load_weights(by_hand := Model(), "two.ckpt")
    saved(by_hand, path="three.ckpt", save_base=False)
    assert omitted() == omitted("two.ckpt") == omitted("three.ckpt") == set()
    assert_identical(loaded(Model(), "three.ckpt").base.weight, model.base.weight)


def test_trainable_view_of_frozen_memory_does_not_bring_it_along():
    model, flat = Model(), torch.randn(256 * 128 + 2)
    model.base.weight.data, model.head[3].bias.data = flat[2:].view(256, 128), flat[:2]
    saved(model)
    assert Path("run/one.ckpt").stat().st_size < BASE_SIZE / 2


def storable_dtypes():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return [dtype for dtype in sorted(dtypes, key=str) if can_store(dtype)]


def can_store(dtype):
    try:
        torch.save(torch.zeros(16, dtype=torch.uint8).view(dtype), "probe.pt")
        return not str(dtype).startswith("torch.q")
    except (KeyError, RuntimeError):
        return False


def test_every_dtype_and_layout_round_trips_through_the_base_file():
    def build(seed):
        model, generator = Model(), torch.Generator().manual_seed(seed)
        model.extras = nn.Module()
        for dtype in storable_dtypes():
            data = torch.randint(
                2 if dtype == torch.bool else 256, (2**16,), dtype=torch.uint8, generator=generator
            )
            model.extras.register_buffer(str(dtype).replace(".", "_"), data.view(dtype))
        dense = torch.randn(300, 300, generator=generator)
        model.extras.register_buffer("transposed", dense.T)
        model.extras.register_buffer("sparse", torch.where(dense[0].argsort() >= 0, dense, 0).to_sparse())
        return model

    model, other = saved(build(0)), build(1)
    assert len(omitted()) == 1 + len(list(model.extras.buffers())) > 20
    loaded(other)
    for actual, expected in zip(other.extras.buffers(), model.extras.buffers(), strict=True):
        assert torch.equal(*(t.to_dense().contiguous().view(torch.uint8) for t in (actual, expected)))


def quantised(seed=0):
    """A base of 8-bit weights, whose state-dict entry is a tuple with other keys than a Linear's."""
    model = Model(seed)
    model.base = torch.ao.quantization.quantize_dynamic(widened(seed).base, {nn.Linear})
    return model


def test_quantised_base():
    model, x = saved(quantised()).eval(), torch.ones(1, 128)
    assert len(omitted()) == 2
    assert_identical(loaded(quantised(seed=1)).eval()(x), model(x))
    base_files()[0].unlink()
    assert_identical(loaded(quantised()).eval()(x), model(x))
    with pytest.raises(BaseMismatchError, match="2 of 2 tensors differ"):
        loaded(quantised(seed=1))


@pytest.mark.parametrize("save_base", [False, True])
def test_adapter_moves_to_a_quantised_copy_with_a_warning(save_base):
    model, target = saved(widened(), save_base=save_base), quantised()
    with pytest.raises(CheckpointError):
        loaded(target)
    with pytest.warns(LightningKitWarning, match="own frozen weights"):
        loaded(target, on_base_mismatch="warn")
    assert_identical(weights(target.head), weights(model.head))
    assert_identical(target.base(torch.ones(1, 128)), quantised().base(torch.ones(1, 128)))


def test_wrong_base_is_refused_before_any_weight_is_touched():
    model, wrong = saved(Model(), save_base=False), Model(seed=1)
    assert not base_files()
    with pytest.raises(BaseMismatchError, match=r"one\.ckpt.*1 of 1 tensors differ \(base\.weight\)"):
        loaded(wrong)
    assert_identical(weights(wrong), weights(Model(seed=1)))
    with pytest.warns(LightningKitWarning, match="own frozen weights"):
        loaded(wrong, on_base_mismatch="warn")
    assert_identical(weights(wrong), {**weights(model), "base.weight": Model(seed=1).base.weight.detach()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.head.append(nn.Linear(2, 2)), r"2 not in the file \(head\.4\.weight"),
        (lambda m: m.head.pop(3), r"2 not in the module \(head\.3\.weight"),
        (lambda m: m.head.__setitem__(3, nn.Linear(8, 5)), r"head\.3\.weight is \[2, 8\], not \[5, 8\]"),
        (lambda m: delattr(m, "base"), r"2 not in the module \(base"),
    ],
)
def test_other_architecture_is_refused_before_any_weight_is_touched(change, message):
    saved(Model())
    change(other := Model(seed=1))
    before = weights(other)
    with pytest.raises(CheckpointError, match=message):
        loaded(other)
    assert_identical(weights(other), before)


def test_sweep_shares_one_base_and_a_moved_folder_still_loads():
    for name, lr in (("a", 0.1), ("b", 0.2)):
        model = saved(Model(lr=lr), path=f"here/{name}/one.ckpt", save_base="here/shared")
    assert [path.parent for path in base_files()] == [Path("here/shared")]
    shutil.move("here", "là bas")
    load_weights(other := Model(seed=1), "là bas/b/one.ckpt")
    assert_identical(weights(other), weights(model))


def test_missing_or_damaged_base_file_is_named_and_the_next_run_repairs_it():
    model = saved(Model())
    (path,) = base_files()
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)
    with pytest.raises(BaseMismatchError, match=f"{path.name}, which is damaged"):
        loaded(Model(seed=1))
    saved(Model())
    assert_identical(weights(loaded(Model(seed=1))), weights(model))
    path.unlink()
    with pytest.raises(BaseMismatchError, match=f"put {path.name} back"):
        loaded(Model(seed=1))


@pytest.mark.parametrize("first_precision", ["bf16-true", "32-true"])
def test_bf16_true_stays_small_over_resumes(first_precision):
    saved(widened(), EMACallback(0.8), save_base=False, trainer_options={"precision": first_precision})
    callbacks = TrainableOnlyCheckpoint(save_base=False), EMACallback(0.8)
    fit(resumed := widened(), *callbacks, ckpt_path="run/one.ckpt", precision="bf16-true").save_checkpoint(
        "two.ckpt"
    )
    assert len(omitted()) == len(omitted("two.ckpt")) == 2
    load_weights(other := widened(), "two.ckpt")
    assert_identical(weights(other.bfloat16()), averaged(resumed))


def test_omitted_copy_of_a_trainable_layer_is_not_overwritten_by_the_load():
    """The reference starts equal to the layer that trains, and a hook hides its name."""

    class WithReference(Model):
        def __init__(self):
            super().__init__()
            self.reference = copy.deepcopy(self.base)
            self.base.requires_grad_(True)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["hidden"] = checkpoint["state_dict"].pop("reference.weight")

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["reference.weight"] = checkpoint["state_dict"].pop("hidden")

    model = saved(WithReference(), save_base=False)
    assert omitted() == {"hidden"}
    assert_identical(weights(loaded(WithReference())), weights(model))


def test_buffer_filled_from_data_before_training_is_not_taken_for_base():
    def build():
        model = Model()
        model.register_buffer("prototypes", torch.zeros(128, 128))
        return model

    fill = LambdaCallback(on_fit_start=lambda trainer, module: module.prototypes.normal_())
    model = saved(build(), fill, save_base=False)
    assert_identical(loaded(build()).prototypes, model.prototypes)


@pytest.mark.filterwarnings("ignore::lightning_kit.errors.LightningKitWarning")
def test_adapter_moved_to_another_base_by_load_weights_still_saves_small():
    fit(Model(), TrainableOnlyCheckpoint(save_base=False)).save_checkpoint("one.ckpt")
    load_weights(model := Model(seed=1), "one.ckpt", on_base_mismatch="warn")
    fit(model, TrainableOnlyCheckpoint()).save_checkpoint("two.ckpt")
    assert list(read_metadata("two.ckpt")["omitted"]) == ["base.weight"]
