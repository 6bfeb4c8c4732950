import copy
import logging
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from pytorch_lightning.callbacks import BaseFinetuning, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO, CheckpointIO
from pytorch_lightning.tuner import Tuner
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
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights

BASE_SIZE = 256 * 128 * 4


def saved(model, *callbacks, path="run/one.ckpt", trainer_options=None, **options):
    trainer = fit(
        model, TrainableOnlyCheckpoint(**options), *callbacks, max_epochs=1, **(trainer_options or {})
    )
    trainer.save_checkpoint(path)
    return model


def loaded(model, path="run/one.ckpt", **options):
    make_trainer(TrainableOnlyCheckpoint(**options)).test(model, loader(1), ckpt_path=path)
    return model


def omitted(path="run/one.ckpt"):
    return set(read_metadata(path)["omitted"])


def base_files(folder="."):
    return sorted(Path(folder).rglob("base-*.safetensors"))


@pytest.mark.parametrize("asynchronous", [False, True])
def test_every_kind_of_save_omits_the_base_which_is_written_once(asynchronous, caplog):
    class Failing(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 3:
                raise RuntimeError("failed")

    savers = [
        ModelCheckpoint("run", "top-{epoch}", monitor="val_loss", save_top_k=2, save_last=True),
        ModelCheckpoint("run", "weights", save_weights_only=True),
        ModelCheckpoint("run", "failed", save_on_exception=True, every_n_epochs=100),
    ]
    model, plugins = Failing(), [AsyncCheckpointIO()] if asynchronous else []
    with pytest.raises(RuntimeError, match="failed"), caplog.at_level(logging.INFO):
        fit(model, TrainableOnlyCheckpoint(), EMACallback(0.8), *savers, max_epochs=4, plugins=plugins)
    assert caplog.text.count("Wrote the frozen base (131.1 kB)") == caplog.text.count("save_base=False") == 1

    (base_file,) = base_files()
    assert_identical(safetensors.torch.load_file(base_file), {"base.weight": model.base.weight.detach()})
    assert {"last.ckpt", "weights.ckpt", "failed.ckpt"} < {path.name for path in Path("run").iterdir()}
    for path in Path("run").glob("*.ckpt"):
        assert path.stat().st_size < BASE_SIZE / 2
        assert base_file.stat().st_mtime_ns <= path.stat().st_mtime_ns
    assert_identical(weights(loaded(Model(seed=1), "run/weights.ckpt")), averaged(model))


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


def widened(seed=0):
    model = Model(seed)
    torch.manual_seed(seed)
    model.base = nn.Sequential(nn.Linear(128, 1024), nn.Linear(1024, 256)).requires_grad_(False)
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


def test_loading_is_as_strict_as_the_module_asks():
    model, other = saved(Model()), Model(seed=1)
    other.strict_loading, other.extra = False, nn.Linear(2, 2)
    assert_identical(weights(loaded(other).base), weights(model.base))


def test_module_versions_survive():
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *args):
            assert metadata["version"] == 2
            super()._load_from_state_dict(state, prefix, metadata, *args)

    def build():
        model = Model()
        model.head[3] = torch.compile(Versioned(8, 2), backend="eager")
        return model

    model = saved(build())
    assert_identical(weights(loaded(build())), weights(model))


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


@pytest.mark.parametrize(("save_compiled", "load_compiled"), [(True, False), (False, True), (True, True)])
def test_files_move_between_compiled_and_plain_models(save_compiled, load_compiled):
    def build(compiled):
        model = Model()
        if compiled:
            model.base, model.head = (
                torch.compile(part, backend="eager") for part in (model.base, model.head)
            )
        return model

    saved(build(save_compiled), EMACallback(0.8))
    assert b"_orig_mod" not in Path("run/one.ckpt").read_bytes()
    fit(
        resumed := build(load_compiled), TrainableOnlyCheckpoint(), EMACallback(0.8), ckpt_path="run/one.ckpt"
    )
    fit(whole := Model(), EMACallback(0.8))
    assert_identical(list(averaged(resumed).values()), list(averaged(whole).values()))


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.base)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.base[0], optimizer)


def test_gradual_unfreezing():
    def callbacks():
        return Unfreeze(), EMACallback(0.8), TrainableOnlyCheckpoint()

    whole = widened()
    trainer = fit(whole, *callbacks(), ModelCheckpoint("run", "{epoch}", save_top_k=-1), max_epochs=3)
    assert (len(omitted("run/epoch=0.ckpt")), len(omitted("run/epoch=1.ckpt")), len(base_files())) == (
        2,
        1,
        1,
    )
    fit(resumed := widened(), *callbacks(), ckpt_path="run/epoch=0.ckpt", max_epochs=3)
    assert_identical(averaged(resumed), averaged(whole))
    # BaseFinetuning freezes the layer again as it resumes, so stock Lightning is the oracle here.
    fit(widened(), Unfreeze(), ModelCheckpoint("stock", "one"))
    fit(stock := widened(), Unfreeze(), ckpt_path="stock/one.ckpt", max_epochs=3)
    fit(resumed := widened(), *callbacks(), ckpt_path="run/epoch=1.ckpt", max_epochs=3)
    assert_identical(weights(resumed), weights(stock))

    trained_on = copy.deepcopy(whole)
    trainer.test(whole, loader(1), ckpt_path="run/epoch=0.ckpt")
    assert_identical(weights(whole.base), weights(widened().base))
    base_files()[0].unlink()
    with pytest.raises(BaseMismatchError, match=r"base\.0\.weight"):
        loaded(trained_on, "run/epoch=0.ckpt")


def test_tuner_leaves_no_file_and_no_trace():
    model, ema = Model(), EMACallback(0.8)
    trainer = make_trainer(TrainableOnlyCheckpoint(), ema)
    Tuner(trainer).lr_find(model, loader(), num_training=12, update_attr=False)
    assert list(Path().iterdir()) == []
    assert ema.num_updates == 0
    assert_identical(weights(model), weights(Model()))


def test_urls():
    model = saved(Model(), path="memory://bucket/run/one.ckpt")
    assert_identical(weights(loaded(Model(seed=1), "memory://bucket/run/one.ckpt")), weights(model))
    assert list(Path().iterdir()) == []


def test_users_own_checkpoint_io_is_respected():
    class InMemory(CheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self.checkpoint = checkpoint

        def load_checkpoint(self, path, map_location=None, weights_only=None):
            return self.checkpoint

        def remove_checkpoint(self, path):
            del self.checkpoint

    plugin, other = InMemory(), Model()
    model = saved(Model(), EMACallback(0.8), save_base=False, trainer_options={"plugins": [plugin]})
    assert "base.weight" not in plugin.checkpoint["state_dict"]
    make_trainer(TrainableOnlyCheckpoint(), plugins=[plugin]).test(other, loader(1), ckpt_path="run/one.ckpt")
    assert_identical(weights(other), averaged(model))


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


def test_refused_resume_does_not_overwrite_the_checkpoint():
    def fail(*_):
        raise RuntimeError("preempted")

    def callbacks():
        return TrainableOnlyCheckpoint(save_base=False), OnExceptionCheckpoint(".")

    with pytest.raises(RuntimeError, match="preempted"):
        fit(Model(), *callbacks(), LambdaCallback(on_validation_end=fail))
    with pytest.raises(BaseMismatchError):
        fit(Model(seed=1), *callbacks(), ckpt_path="on_exception.ckpt")
    assert read_metadata("on_exception.ckpt")["step"] == 4


@pytest.mark.parametrize(("hook", "expected_step"), [("on_fit_start", 4), ("on_validation_end", 8)])
def test_used_trainer_that_goes_back_to_a_file_saves_on_an_exception_once_it_has_trained(hook, expected_step):
    def fail(*_):
        raise RuntimeError("preempted")

    trainer = fit(model := Model(), TrainableOnlyCheckpoint(), OnExceptionCheckpoint("."), max_epochs=3)
    saved(Model(), path="on_exception.ckpt")
    trainer.callbacks.insert(0, LambdaCallback(**{hook: fail}))
    with pytest.raises(RuntimeError, match="preempted"):
        trainer.fit(model, loader(), loader(1), ckpt_path="on_exception.ckpt")
    assert read_metadata("on_exception.ckpt")["step"] == expected_step


def test_base_is_written_once_when_a_metric_has_a_slash():
    class Slashed(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val/loss", self.loss(batch))

    fit(
        Slashed(), TrainableOnlyCheckpoint(), ModelCheckpoint("saved", "{epoch}-{val/loss:.2f}"), max_epochs=4
    )
    assert len(list(Path("saved").rglob("base-*"))) == 1


@pytest.mark.filterwarnings("ignore::lightning_kit.errors.LightningKitWarning")
def test_adapter_moved_to_another_base_by_load_weights_still_saves_small():
    fit(Model(), TrainableOnlyCheckpoint(save_base=False)).save_checkpoint("one.ckpt")
    load_weights(model := Model(seed=1), "one.ckpt", on_base_mismatch="warn")
    fit(model, TrainableOnlyCheckpoint()).save_checkpoint("two.ckpt")
    assert list(read_metadata("two.ckpt")["omitted"]) == ["base.weight"]


def test_url_with_brackets():
    fit(model := Model(), TrainableOnlyCheckpoint()).save_checkpoint("memory://dims=[1,2]/one.ckpt")
    load_weights(loaded := Model(seed=1), "memory://dims=[1,2]/one.ckpt")
    assert_identical(weights(loaded), weights(model))


def test_a_second_one_is_refused():
    with pytest.raises(ConfigError, match="takes one TrainableOnlyCheckpoint"):
        fit(Model(), TrainableOnlyCheckpoint(), TrainableOnlyCheckpoint(save_base=False))
