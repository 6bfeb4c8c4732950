"""QLoRA and its 8-bit kin, with the real library."""

import csv
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn

import lightning_kit as kit
from lightning_kit.hparams.log import count_parameters
from tests.convert.test_export import TOKENS, Lora
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights

bnb = pytest.importorskip("bitsandbytes")

LAYERS = {
    "nf4": lambda: bnb.nn.Linear4bit(512, 256, quant_type="nf4"),
    "fp4": lambda: bnb.nn.Linear4bit(512, 256, compress_statistics=False, quant_storage=torch.bfloat16),
    "int8": lambda: bnb.nn.Linear8bitLt(512, 256, has_fp16_weights=False),
    "float": lambda: nn.Linear(512, 256),
}
each_kind = pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])


def build(kind, seed=0, *, moved=True):
    """The layer is quantised by its first move to a device."""
    model = Model()
    torch.manual_seed(seed)
    model.base = nn.Sequential(nn.ZeroPad1d((0, 384)), LAYERS[kind]()).requires_grad_(False)
    return model.to("cpu") if moved else model


def train(model, *callbacks, **options):
    trainer = make_trainer(*callbacks, **options.pop("trainer", {}))
    trainer.fit(model, loader(), **options)
    return trainer


@each_kind
def test_norms_and_counts_are_those_of_the_numbers(kind):
    model = build(kind, moved=False)
    norm = model.base[1].weight.norm().item()
    options = {"logger": CSVLogger("logs"), "num_sanity_val_steps": 1, "max_epochs": 1}
    fit(model, kit.WatchCallback("all", log_freq=1), **options)
    with next(Path("logs").rglob("metrics.csv")).open() as file:
        (logged,) = filter(None, (row["param_norm/base.1.weight"] for row in csv.DictReader(file)))
    assert float(logged) == pytest.approx(norm, rel=0.03)
    assert count_parameters(model) == count_parameters(build("float"))


@each_kind
@pytest.mark.parametrize("moved", [True, False])
@pytest.mark.parametrize(("save_base", "seed"), [(False, 0), (True, 1), (None, 1)])
def test_a_resume_is_the_uninterrupted_run(kind, moved, save_base, seed):
    def callbacks():
        small = [] if save_base is None else [kit.TrainableOnlyCheckpoint(save_base=save_base)]
        return kit.EMACallback(0.8), *small

    train(whole := build(kind), *callbacks())
    train(build(kind, moved=moved), *callbacks(), trainer={"max_epochs": 1}).save_checkpoint("one.ckpt")
    assert ("base.1.weight" in kit.read_metadata("one.ckpt")["omitted"]) == (save_base is not None)
    train(resumed := build(kind, seed, moved=moved), *callbacks(), ckpt_path="one.ckpt")
    assert_identical(weights(resumed), weights(whole))


@each_kind
def test_a_resume_after_validation_is_the_uninterrupted_run(kind):
    """On some CPUs evaluation reorders the codes and rounds the scales."""

    def run(**options):
        model, small = build(kind), kit.TrainableOnlyCheckpoint(save_base=False)
        fit(model, small, ModelCheckpoint("run"), **options).save_checkpoint("one.ckpt")
        return weights(model)

    whole = run()
    run(max_epochs=1)
    assert_identical(run(ckpt_path="one.ckpt"), whole)


@each_kind
def test_a_model_that_has_run_takes_another_base(kind):
    fit(saved := build(kind), kit.TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")
    fit(other := build(kind, seed=1))
    kit.load_weights(other, "one.ckpt")
    x = torch.ones(2, 128)
    assert_identical(other.eval()(x), saved.eval()(x))


@pytest.mark.parametrize(
    ("saved", "own"), [("nf4", "nf4"), ("int8", "int8"), ("nf4", "float"), ("float", "nf4"), ("nf4", "int8")]
)
def test_another_base_never_gets_the_files_scales(saved, own):
    train(trained := build(saved), kit.TrainableOnlyCheckpoint(save_base=False)).save_checkpoint("one.ckpt")
    model = build(own, seed=1)
    before = weights(model.base)
    with pytest.raises(kit.BaseMismatchError):
        kit.load_weights(model, "one.ckpt")
    with pytest.warns(kit.LightningKitWarning, match="module's own frozen weights"):
        kit.load_weights(model, "one.ckpt", on_base_mismatch="warn")
    assert_identical(
        weights(model.base), before | ({"1.bias": trained.base[1].bias} if own == "float" else {})
    )
    assert_identical(weights(model.head), weights(trained.head))


def test_qlora_with_transformers_and_peft_resumes_and_exports():
    import peft
    import transformers

    sizes = {"hidden_size": 384, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained("base")

    def base():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        return transformers.AutoModelForCausalLM.from_pretrained(
            "base", quantization_config=config, device_map="cpu"
        )

    def run(epochs, ckpt_path=None):
        model = Lora()
        model.net = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["q_proj"]))
        small = kit.TrainableOnlyCheckpoint(save_base=False)
        trainer = make_trainer(kit.EMACallback(0.8), small, max_epochs=epochs)
        trainer.fit(model.train(), torch.utils.data.DataLoader(TOKENS, batch_size=2), ckpt_path=ckpt_path)
        trainer.save_checkpoint("one.ckpt")
        return model

    whole = run(2)
    run(1)
    assert_identical(weights(run(2, "one.ckpt")), weights(whole))
    kit.export_weights("one.ckpt", "adapter", format="peft")
    loaded = peft.PeftModel.from_pretrained(base(), "adapter")
    with torch.no_grad():
        assert_identical(loaded(TOKENS).logits, whole.net.eval()(TOKENS).logits)
