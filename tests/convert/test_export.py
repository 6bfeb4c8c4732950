import json
import socket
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
    load_weights,
    read_metadata,
    use_weights,
)
from lightning_kit.core.versions import is_at_least
from tests.averaging import averaged
from tests.helpers import Model, assert_identical, fit, make_trainer, weights
from tests.versions import weights_only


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


@pytest.mark.parametrize(("asked", "held"), [(None, "ema"), ("ema", "ema"), ("training", "training")])
def test_an_ordinary_checkpoint_says_which_weights_it_holds(asked, held):
    fit(model := Model(), EMACallback(0.8), TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")
    export_weights("one.ckpt", "plain.ckpt", weights=asked, format="lightning")
    assert read_metadata("plain.ckpt")["evaluated"] == held
    assert_identical(weights(Model.load_from_checkpoint("plain.ckpt")), averaged(model, held))
    load_weights(Model(), "plain.ckpt", weights=held)
    with pytest.raises(ConfigError, match="has no weights called"):
        load_weights(Model(), "plain.ckpt", weights="ema" if held == "training" else "training")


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


def pretrained(name="base", rows=None, seed=0):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name)
    torch.manual_seed(seed)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


@pytest.fixture
def llama(monkeypatch):
    """A pretrained model in the folder "base", and the addresses that anything tries to reach."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=600, **sizes)).save_pretrained("base")
    reached = []

    def refuse(*address, **_):
        reached.append(address)
        raise OSError("No network in tests.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    return reached


def adapted(base, kind="LoraConfig", **options):
    import peft

    model = Lora()
    config = getattr(peft, kind)(**{"target_modules": ["q_proj"], "task_type": "CAUSAL_LM", **options})
    model.net = peft.get_peft_model(base, config)
    return model


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (None, {}),
        (None, {"task_type": None}),
        (610, {}),
        (610, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        (None, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        (None, {"target_modules": ".*(embed_tokens|q_proj)"}),
        (None, {"trainable_token_indices": [1, 2]}),
        (610, {"trainable_token_indices": [1, 605]}),
        (None, {"kind": "VeraConfig", "r": 600}),
    ],
    ids=str,
)
def test_peft_export_is_what_peft_saves(rows, options, llama):
    from peft import PeftModel

    train_adapter(model := adapted(pretrained(rows=rows), **options))
    export_weights("one.ckpt", "ours", format="peft")
    with use_weights(model.eval(), "ema"), torch.no_grad():
        model.net.save_pretrained("theirs")
        logits = model.net(TOKENS).logits

    def config(folder):
        fields = json.loads(Path(folder, "adapter_config.json").read_text())
        return {name: sorted(value) if isinstance(value, list) else value for name, value in fields.items()}

    assert config("ours") == config("theirs")
    ours, theirs = (Path(each, "adapter_model.safetensors").read_bytes() for each in ("ours", "theirs"))
    assert ours == theirs
    loaded = PeftModel.from_pretrained(pretrained(rows=rows, seed=1), "ours").eval()
    assert_identical(loaded(TOKENS).logits, logits)


def test_a_save_finds_a_hub_models_config_in_the_cache_and_never_asks_the_hub(llama, monkeypatch):
    base = pretrained(rows=610)
    base.name_or_path = "someone/model"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    train_adapter(adapted(base))
    with pytest.warns(LightningKitWarning, match="config of someone/model was not on the machine"):
        export_weights("one.ckpt", "unsure", format="peft")

    cached, commit = Path("cache/models--someone--model"), "0" * 40
    (cached / "snapshots").mkdir(parents=True)
    Path("base").rename(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    base = pretrained(cached / "snapshots" / commit, rows=610)
    base.name_or_path = "someone/model"
    train_adapter(adapted(base))
    export_weights("one.ckpt", "sure", format="peft")
    saved = safetensors.torch.load_file("sure/adapter_model.safetensors")
    assert_identical(saved["base_model.model.lm_head.weight"], base.lm_head.weight)
    assert not llama


def thawed(model, name):
    model.net.get_base_model().get_parameter(name).requires_grad_(True)
    return model


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.self_attn.q_proj.base_layer.weight"])
@pytest.mark.parametrize("is_frozen_again", [False, True])
def test_an_adapter_carries_what_trained_in_its_base(name, is_frozen_again, llama):
    from peft import PeftModel

    model = thawed(adapted(pretrained()), name)
    trainer = make_trainer(EMACallback(0.8), TrainableOnlyCheckpoint(save_base=False), max_epochs=1)
    trainer.fit(model, iter([TOKENS] * 4))
    model.net.get_base_model().get_parameter(name).requires_grad_(not is_frozen_again)
    trainer.save_checkpoint("one.ckpt")
    export_weights("one.ckpt", "adapter", format="peft")
    served = PeftModel.from_pretrained(pretrained(), "adapter").eval()
    assert_identical(served(TOKENS).logits, model.net.eval()(TOKENS).logits)
    torch.testing.assert_close(pretrained("adapter").eval()(TOKENS).logits, model.net(TOKENS).logits)


def served_as_trained(model, folder="adapter", load=pretrained):
    from peft import PeftModel

    models = [PeftModel.from_pretrained(load(), folder)]
    if is_at_least("transformers", "5.1"):  # 5.0 loads no adapter of a GPT-2 rightly, not even a plain one.
        models.append(load())
        models[-1].load_adapter(folder)
    for served in models:
        torch.testing.assert_close(served.eval()(TOKENS).logits, model.net.eval()(TOKENS).logits)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_carries_a_tied_weight_that_trained(options):
    model = Lora(**options)
    train_adapter(thawed(model, "transformer.wte.weight"))
    export_weights("one.ckpt", "adapter", format="peft")
    served_as_trained(model, load=language_model)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_adapter_carries_what_an_earlier_stage_trained(is_loaded, llama):
    train_adapter(model := thawed(adapted(pretrained()), "model.norm.weight"))
    if is_loaded:
        load_weights(model := adapted(pretrained()), "one.ckpt", averages=True)
    model.net.get_base_model().model.norm.requires_grad_(False)
    train_adapter(model)
    export_weights("one.ckpt", "adapter", format="peft")
    served_as_trained(model)


def test_each_adapter_has_its_own_tensors_and_the_bases_whatever_it_is_called(llama):
    from peft import LoraConfig

    model = adapted(pretrained())
    model.net.add_adapter("mlp", LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM"))
    model.net.set_adapter("mlp")
    train_adapter(thawed(model, "model.layers.0.mlp.up_proj.weight"))
    export_weights("one.ckpt", "adapter", format="peft")
    served_as_trained(model, "adapter/mlp")
    stored = safetensors.torch.load_file("adapter/adapter_model.safetensors")
    assert sorted(key.split(".")[-2] for key in stored) == ["lora_A", "lora_B", "up_proj"]


def test_an_adapter_carries_the_statistics_that_a_frozen_base_gathered():
    from peft import LoraConfig, PeftModel, get_peft_model

    model = Model()
    model.head = get_peft_model(model.head, LoraConfig(target_modules=["0"]))
    fit(model, TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")
    export_weights("one.ckpt", "adapter", format="peft")
    served, x = PeftModel.from_pretrained(Model().head, "adapter").eval(), torch.randn(3, 256)
    assert_identical(served(x), model.head.eval()(x))


@pytest.mark.parametrize("out", ["adapter", "adapter/"])
def test_a_forgotten_format_is_suggested(out):
    train_adapter(Lora())
    for path in Path().glob("base-*"):
        path.unlink()
    with pytest.raises((BaseMismatchError, ConfigError)) as caught:
        export_weights("one.ckpt", out)
    assert "format='peft'" in caught.value.__notes__[0]
    export_weights("one.ckpt", out, format="peft")


def test_an_adapter_leaves_the_rest_of_a_trained_module_behind_only_on_request():
    model = Lora()
    model.head = torch.nn.Linear(2, 2)
    train_adapter(model)
    with pytest.raises(ConfigError, match=r"head\.weight, head\.bias trained outside it.*submodule='net'"):
        export_weights("one.ckpt", "adapter", format="peft")
    assert not Path("adapter").exists()
    export_weights("one.ckpt", "adapter", format="peft", submodule="net")
    assert Path("adapter/adapter_model.safetensors").exists()

    earlier = torch.load("one.ckpt")
    del earlier["lightning_kit"]["adapters"]["net"]["default"]["trained_outside"]
    torch.save(earlier, "one.ckpt")
    with pytest.warns(LightningKitWarning, match=r"hold net alone, without head\.weight"):
        export_weights("one.ckpt", "adapter", format="peft")


def injected(base, **options):
    """As transformers and diffusers' training scripts add an adapter."""
    from peft import LoraConfig

    model = Lora()
    model.net = base
    base.add_adapter(LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", **options))
    return model


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_of_add_adapter_is_written_as_transformers_saves_it(options, llama):
    train_adapter(model := injected(pretrained(), **options))
    export_weights("one.ckpt", "adapter", format="peft")
    model.net.save_pretrained("theirs")
    ours, theirs = (f"{each}/adapter_model.safetensors" for each in ("adapter", "theirs"))
    assert_identical(safetensors.torch.load_file(ours), safetensors.torch.load_file(theirs))
    served_as_trained(model)


@pytest.mark.parametrize("options", [{"alpha_pattern": {"q_proj": 3}}, {"use_rslora": True}], ids=str)
def test_it_carries_what_trained_in_its_base_and_a_changed_scale(options, llama):
    model = injected(pretrained(), **options)
    model.net.model.norm.requires_grad_(True)
    model.net.model.layers[0].self_attn.q_proj.set_scale("default", 0.3)
    train_adapter(model)
    export_weights("one.ckpt", "adapter", format="peft")
    served_as_trained(model)


def test_the_configs_that_a_merge_left_behind_are_no_adapter():
    model = Lora()
    configs = model.net.peft_config
    model.net = model.net.merge_and_unload().requires_grad_(True)
    model.net.peft_config = configs
    train_adapter(model)
    with pytest.raises(ConfigError, match="describes no PEFT adapter"):
        export_weights("one.ckpt", "adapter", format="peft")


def test_a_modules_own_peft_config_is_no_adapter(llama):
    model = injected(pretrained())
    model.peft_config = {"r": 4}
    train_adapter(model)
    export_weights("one.ckpt", "adapter", format="peft")
    served_as_trained(model)


def test_a_peft_model_is_chosen_beside_an_added_adapter_that_did_not_train(llama):
    from peft import PeftModel

    model = Lora()
    model.teacher = injected(pretrained()).net.requires_grad_(False)
    train_adapter(model)
    export_weights("one.ckpt", "adapter", format="peft")
    served = PeftModel.from_pretrained(language_model(), "adapter").eval()
    assert_identical(served(TOKENS).logits, model.eval().net(TOKENS).logits)

    model = Lora()
    model.teacher = injected(pretrained()).net
    train_adapter(model)
    with pytest.raises(ConfigError, match=r"teacher\..* trained outside"):
        export_weights("one.ckpt", "both", format="peft")


def test_an_exported_average_can_still_become_a_folder(llama):
    trainer = make_trainer(EMACallback(0.8), max_epochs=1)
    trainer.fit(model := injected(pretrained()), iter([TOKENS] * 4))
    trainer.save_checkpoint("whole.ckpt")
    export_weights("whole.ckpt", "average.ckpt")
    export_weights("average.ckpt", "adapter", format="peft")
    served_as_trained(model)
    export_weights("average.ckpt", "merged", format="pretrained")
    torch.testing.assert_close(pretrained("merged")(TOKENS).logits, model.eval().net(TOKENS).logits)
    assert not torch.load("average.ckpt")["lightning_kit"]["pretrained_models"]["net"]["source"]


def test_a_language_model_is_no_part_of_a_pipeline():
    train_adapter(Lora())
    with pytest.raises(ConfigError, match="net cannot be written for load_lora_weights: it is no UNet"):
        export_weights("one.ckpt", "lora", format="diffusers")
    assert not Path("lora").exists()


def test_exported_lightning_checkpoint_builds_a_module_that_takes_a_config():
    class Configured(Model):
        def __init__(self, config):
            super().__init__(lr=config.lr)
            self.save_hyperparameters(config)

    fit(Configured(OmegaConf.create({"lr": 0.02})), TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")
    export_weights("one.ckpt", "plain.ckpt", format="lightning")
    assert Configured.load_from_checkpoint("plain.ckpt", **weights_only(False)).lr == 0.02
