import json
from pathlib import Path

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
from omegaconf import OmegaConf

from lightning_kit import (
    BaseMismatchError,
    ConfigError,
    EMACallback,
    LightningKitWarning,
    TrainableOnlyCheckpoint,
    export_weights,
    use_weights,
)
from tests.averaging import averaged
from tests.helpers import Model, assert_identical, fit, make_trainer, weights


@pytest.mark.parametrize("which", ["ema", "training"])
def test_safetensors(which):
    model = Model()
    model.tied = model.head
    fit(model, EMACallback(0.8), TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")
    export_weights("one.ckpt", "all.safetensors", weights=which)
    assert_identical(safetensors.torch.load_file("all.safetensors"), averaged(model, which))
    next(Path().glob("base-*")).unlink()
    with pytest.raises(BaseMismatchError, match="back beside the checkpoint"):
        export_weights("one.ckpt", "all.safetensors")
    export_weights("one.ckpt", "head.safetensors", weights=which, submodule="head")
    with use_weights(model, which):
        assert_identical(safetensors.torch.load_file("head.safetensors"), weights(model.head))


def test_ordinary_checkpoint_resumes_without_the_kit(recwarn):
    fit(Model(), EMACallback(0.8), TrainableOnlyCheckpoint(), max_epochs=1).save_checkpoint("one.ckpt")
    export_weights("one.ckpt", "plain.ckpt", weights="training", format="lightning")
    assert b"lightning_kit" not in Path("plain.ckpt").read_bytes()
    fit(resumed := Model(seed=1), ckpt_path="plain.ckpt")
    fit(whole := Model())
    assert_identical(weights(resumed), weights(whole))
    assert not [warning for warning in recwarn if "EMACallback" in str(warning.message)]


def test_refusals():
    fit(Model(), EMACallback()).save_checkpoint("one.ckpt")
    with pytest.raises(ConfigError, match="would lose its other weights"):
        export_weights("one.ckpt", "./one.ckpt", format="lightning")
    with pytest.raises(ConfigError, match="describes no PEFT adapter"):
        export_weights("one.ckpt", "adapter", format="peft")
    with pytest.raises(ConfigError, match="format='onnx'"):
        export_weights("one.ckpt", "out", format="onnx")


TOKENS = torch.arange(32).view(4, 8)


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=600, n_positions=8, n_embd=32, n_layer=1, n_head=2))


class Lora(pl.LightningModule):
    def __init__(self, **options):
        from peft import LoraConfig, get_peft_model

        super().__init__()
        config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM", **options)
        self.net = get_peft_model(language_model(), config)

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.05)


def train_adapter(model):
    trainer = make_trainer(EMACallback(0.8), TrainableOnlyCheckpoint(save_base=False), max_epochs=1)
    trainer.fit(model, iter([TOKENS] * 4))
    trainer.save_checkpoint("one.ckpt")


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["ln_f"]}, {"bias": "all"}])
def test_peft_adapter_gives_the_same_logits(options):
    from peft import PeftModel

    train_adapter(model := Lora(**options))
    for which in ("ema", "training"):
        export_weights("one.ckpt", which, weights=which, format="peft")
        adapted = PeftModel.from_pretrained(language_model(), which).eval()
        with use_weights(model.eval(), which), torch.no_grad():
            assert_identical(adapted(TOKENS).logits, model.net(TOKENS).logits)
    assert json.loads(Path("ema/adapter_config.json").read_text())["target_modules"] == ["c_attn"]


def test_peft_export_names_what_trained_outside_the_adapter():
    model = Lora()
    model.net.transformer.ln_f.weight.requires_grad_(True)
    train_adapter(model)
    with pytest.warns(LightningKitWarning, match=r"ln_f\.weight trained outside the adapter"):
        export_weights("one.ckpt", "adapter", format="peft")


def test_exported_lightning_checkpoint_builds_a_module_that_takes_a_config():
    class Configured(Model):
        def __init__(self, config):
            super().__init__(lr=config.lr)
            self.save_hyperparameters(config)

    fit(Configured(OmegaConf.create({"lr": 0.02})), TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")
    export_weights("one.ckpt", "plain.ckpt", format="lightning")
    assert Configured.load_from_checkpoint("plain.ckpt", weights_only=False).lr == 0.02
