"""Folders for `from_pretrained`, against the outputs of the model that was trained."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import fsspec
import peft
import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
import transformers as hf
from click.testing import CliRunner
from omegaconf import OmegaConf
from torch import nn

import lightning_kit as kit
from lightning_kit import ConfigError, export_weights, use_weights
from lightning_kit.cli import main
from lightning_kit.core.versions import is_at_least
from tests.helpers import ROOT, assert_identical, make_trainer

TOKENS = torch.arange(32).view(4, 8)
SIZES = {"vocab_size": 600, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def llama(kind=hf.LlamaForCausalLM, **options):
    return kind(kind.config_class(**SIZES, intermediate_size=32, num_key_value_heads=2, **options))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, n_positions=8))


def bert(kind=hf.BertModel, **options):
    return kind(kind.config_class(**SIZES, intermediate_size=32), **options)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=600, **sizes))


def lora(base, *targets, **options):
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=list(targets or ["q_proj"]), **options))


def output(net):
    inputs = {"decoder_input_ids": TOKENS} if getattr(net.config, "is_encoder_decoder", False) else {}
    return net(input_ids=TOKENS, **inputs)[0]


class Tuned(pl.LightningModule):
    def __init__(self, net, run=output, **others):
        super().__init__()
        self.run = run
        for name, part in {"net": net, **others}.items():
            self.add_module(name, part)

    def training_step(self, _):
        return (self.run(self.net).float() - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.02)


def train(model, *callbacks, weights_only=False, **small):
    trainer = make_trainer(
        kit.EMACallback(0.5), kit.TrainableOnlyCheckpoint(**small), *callbacks, max_epochs=1
    )
    trainer.fit(model, iter([TOKENS] * 3))
    trainer.save_checkpoint("one.ckpt", weights_only=weights_only)
    return model.eval()


def assert_same_outputs(model, kind, weights="ema", folder="out", **options):
    export_weights("one.ckpt", folder, weights=weights, format="pretrained", **options)
    loaded, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        with kit.use_weights(model, weights):
            torch.testing.assert_close(model.run(loaded), model.run(model.net), rtol=1e-4, atol=2e-5)
        with kit.use_weights(model, "training" if weights == "ema" else "ema"):
            assert not torch.allclose(model.run(loaded), model.run(model.net), atol=1e-3)
    return loaded


def resized(base):
    base.resize_token_embeddings(610, mean_resizing=False)
    return base


def two_adapters(active, **options):
    net = lora(llama(), **options)
    net.add_adapter("other", peft.LoraConfig(target_modules=["q_proj", "v_proj"], r=2, **options))
    net.base_model.set_adapter(active)
    return net


def injected():
    (net := llama()).add_adapter(peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]), "own")
    return net


def rescaled():
    (net := lora(llama())).model.model.layers[0].self_attn.q_proj.set_scale("default", 3)
    return net


def tied():
    return llama(tie_word_embeddings=True)


def mixtral():
    return llama(hf.MixtralForCausalLM, num_local_experts=2)


CASES = {
    "no adapter": tied,
    "transposed": lambda: lora(gpt2(), "c_attn", "c_proj", fan_in_fan_out=True),
    "rsLoRA and patterns": lambda: lora(
        llama(), "q_proj", "v_proj", use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"q_proj": 3}
    ),
    "DoRA": lambda: lora(llama(), "q_proj", "embed_tokens", use_dora=True),
    "PiSSA": lambda: lora(llama(), init_lora_weights="pissa"),
    "biases": lambda: lora(gpt2(), "c_attn", bias="all", lora_bias=True),
    "tied input": lambda: lora(tied(), "embed_tokens"),
    "tied output": lambda: lora(tied(), "lm_head"),
    "tied adapters": lambda: lora(tied(), "embed_tokens", ensure_weight_tying=True),
    "tied and saved": lambda: lora(resized(tied()), modules_to_save=["lm_head"]),
    "tied, with scaled outputs": lambda: lora(t5(), "q", "lm_head"),
    "scaled embedding": lambda: lora(llama(hf.GemmaForCausalLM, head_dim=8), "embed_tokens"),
    "tokens": lambda: lora(resized(tied()), trainable_token_indices=[1, 605]),
    "classifier": lambda: lora(bert(hf.BertForSequenceClassification), "query", task_type="SEQ_CLS"),
    "second adapter": lambda: two_adapters("other"),
    "both adapters": lambda: two_adapters(["default", "other"], use_dora=True),
    "add_adapter": injected,
    "rescaled": rescaled,
    "renamed keys": mixtral,
    "experts": lambda: lora(mixtral(), target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    "IA3": lambda: peft.get_peft_model(llama(), peft.IA3Config()),
    "norms": lambda: peft.get_peft_model(llama(), peft.LNTuningConfig()),
    "VeRA": lambda: peft.get_peft_model(llama(), peft.VeraConfig(r=4, target_modules=["v_proj"])),
}


@pytest.mark.parametrize("case", CASES)
def test_the_folder_gives_the_trained_models_outputs(case):
    if case == "both adapters" and not is_at_least("peft", "0.22"):
        pytest.skip("PEFT merges two DoRA adapters wrongly, and the export is refused")
    net = CASES[case]()
    kind = type(net.get_base_model() if isinstance(net, peft.PeftModel) else net)
    assert_same_outputs(train(Tuned(net)), kind)


@pytest.mark.parametrize(("target", "is_tied"), [("q_proj", True), ("lm_head", False)])
def test_the_config_says_whether_the_embeddings_are_still_tied(target, is_tied):
    loaded = assert_same_outputs(train(Tuned(lora(tied(), target))), hf.AutoModelForCausalLM, "training")
    assert loaded.config.tie_word_embeddings is is_tied
    assert ("lm_head.weight" in safetensors.torch.load_file("out/model.safetensors")) is not is_tied


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_weights_are_those_of_pefts_own_merge(dtype):
    model = train(Tuned(lora(llama().to(dtype), "q_proj", "down_proj")))
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        export_weights("one.ckpt", "out", weights="training", format="pretrained")
    assert torch.equal(torch.get_rng_state(), state)
    with use_weights(model, "training"):
        theirs = deepcopy(model.net).float().merge_and_unload().to(dtype)
    torch.testing.assert_close(
        hf.AutoModelForCausalLM.from_pretrained("out").state_dict(), theirs.state_dict()
    )


def test_adapters_that_were_disabled_at_the_save_stay_out():
    net = lora(deepcopy(base := llama()), modules_to_save=["norm"])
    model = train(Tuned(net))
    with net.disable_adapter():
        model.trainer.save_checkpoint("one.ckpt")
    export_weights("one.ckpt", "out", format="pretrained")
    assert_identical(hf.AutoModelForCausalLM.from_pretrained("out").state_dict(), base.state_dict())


def test_a_weights_only_file_keeps_the_configs_without_secrets_or_paths():
    llama().save_pretrained("my-folder")
    net = hf.AutoModelForCausalLM.from_pretrained("my-folder")
    extra = {"hf_token": "hunter2hunter2", "labels": {"password": 3}, "sizes": OmegaConf.create({"a": [1]})}
    net.config.update({**extra, "mirror": "https://me:hunter2@host"})
    net.generation_config.update(max_new_tokens=7, temperature=0.3)
    loaded = assert_same_outputs(train(Tuned(lora(net)), weights_only=True), hf.AutoModelForCausalLM)
    assert (loaded.generation_config.max_new_tokens, loaded.generation_config.temperature) == (7, 0.3)
    assert (loaded.config.labels, loaded.config.sizes) == ({"password": 3}, {"a": [1]})
    assert b"hunter2" not in Path("one.ckpt").read_bytes()
    assert not any(b"my-folder" in file.read_bytes() for file in Path("out").iterdir())


def test_without_a_base_file_the_base_comes_from_where_it_was_loaded_if_it_is_the_same():
    (base := bert(hf.BertForMaskedLM)).save_pretrained("base")
    net = hf.BertForSequenceClassification.from_pretrained("base", num_labels=900)  # a large, random head
    model = train(Tuned(lora(net, "query", "word_embeddings", task_type="SEQ_CLS")), save_base=False)
    assert {"position_embeddings", "original_module"} <= {
        key.split(".")[-2] for key in kit.read_metadata("one.ckpt")["omitted"]
    }
    assert_same_outputs(model, hf.AutoModelForSequenceClassification)
    with pytest.raises(ConfigError, match="would replace the pretrained weights"):
        export_weights("one.ckpt", "base", format="pretrained")

    base.bert.embeddings.position_embeddings.weight.data[0, 0] += 1
    base.save_pretrained("base")
    with pytest.raises(kit.BaseMismatchError, match="also looked for in base"):
        export_weights("one.ckpt", "other", format="pretrained")
    shutil.rmtree("base")
    with pytest.raises(kit.BaseMismatchError, match="also looked for in base"):
        export_weights("one.ckpt", "other", format="pretrained")


def test_several_models_compiled_or_parallel_are_chosen_by_name():
    net = lora(llama())
    net.model.model.layers[0] = torch.compile(net.model.model.layers[0], backend="eager")
    other = nn.DataParallel(bert(add_pooling_layer=False).requires_grad_(False))
    with torch.compiler.set_stance("force_eager"):
        model = train(Tuned(torch.compile(net, backend="eager"), other=other))
        assert_same_outputs(model, hf.AutoModelForCausalLM, submodule="net")
    for submodule in (None, "ne"):
        with pytest.raises(ConfigError, match=r"submodule=: net\.base_model\.model, other\."):
            export_weights("one.ckpt", "out", submodule=submodule, format="pretrained")
    export_weights("one.ckpt", "encoder", submodule="other", format="pretrained")
    assert_identical(output(hf.AutoModel.from_pretrained("encoder")), output(other.module))


def test_a_head_outside_the_model_is_named_and_a_url_is_written():
    train(Tuned(bert(), head=nn.Linear(32, 1)))
    with pytest.raises(ConfigError, match=r"head\.weight, head\.bias trained outside it.*submodule='net'"):
        export_weights("one.ckpt", "out", format="pretrained")
    train(Tuned(bert(), head=nn.Linear(32, 1).requires_grad_(False)))
    with pytest.warns(kit.LightningKitWarning, match=r"hold net alone, without head\.weight"):
        export_weights("one.ckpt", "memory://pretrained/out", format="pretrained")
    fsspec.filesystem("memory").get("/pretrained/out", "copy", recursive=True)
    fsspec.filesystem("memory").rm("/pretrained", recursive=True)
    export_weights("one.ckpt", "out", submodule="net", format="pretrained")
    assert {f.name: f.read_bytes() for f in Path("copy").iterdir()} == {
        f.name: f.read_bytes() for f in Path("out").iterdir()
    }


class Doubled(hf.LlamaForCausalLM):
    def forward(self, input_ids):
        return [2 * super().forward(input_ids).logits]


def test_a_users_class_must_have_been_imported(monkeypatch):
    assert_same_outputs(train(Tuned(lora(llama(Doubled)))), Doubled)
    monkeypatch.delitem(globals(), "Doubled")
    with pytest.raises(ConfigError, match=r"test_pretrained\.Doubled is not one of .* Import it"):
        export_weights("one.ckpt", "out", format="pretrained")


def with_another_head():
    (net := llama()).lm_head = nn.Linear(32, 5)
    return net


def one_adapter_around_another():
    net = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["v_proj"]), mixed=True)
    net.add_adapter("other", peft.LoHaConfig(target_modules=["v_proj"]))
    net.set_adapter(["default", "other"])
    return net


def merged_early():
    (net := lora(llama(), modules_to_save=["norm"])).merge_adapter()
    return net


def quantised():
    (net := llama()).config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    return lora(net)


def unserialisable():
    (net := llama()).config.table = {(1, 2): 3}
    return net


REFUSED = {
    "learns a prompt": lambda: peft.get_peft_model(
        llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "aLoRA does not support merging": lambda: lora(
        llama(), alora_invocation_tokens=[1], task_type="CAUSAL_LM"
    ),
    "changes that layer's output": one_adapter_around_another,
    r"1 not in the config \(lm_head.bias\); 1 of another shape": with_another_head,
    "was merged into the base": merged_early,
    "is quantised": quantised,
    "could not be recorded": unserialisable,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_has_no_exact_folder_is_saved_and_then_refused(cause):
    train(Tuned(REFUSED[cause]()))
    with pytest.raises(ConfigError, match=f"{cause}.*call load_weights"):
        export_weights("one.ckpt", "out", format="pretrained")
    assert not Path("out").exists()


def test_a_trained_tensor_that_the_library_does_not_save_is_refused(monkeypatch):
    monkeypatch.setattr(Doubled, "_keys_to_ignore_on_save", ["model.norm.weight"])
    train(Tuned(llama(Doubled)))
    with pytest.raises(ConfigError, match=r"reads other values for model\.norm\.weight"):
        export_weights("one.ckpt", "out", format="pretrained")


def test_an_export_replaces_its_like_but_does_not_join_an_adapter():
    model = train(Tuned(lora(llama())))
    for weights in ("ema", "training"):
        assert_same_outputs(model, hf.AutoModelForCausalLM, weights)
    export_weights("one.ckpt", "adapter", format="peft")
    with pytest.raises(ConfigError, match=r"already holds adapter_config\.json"):
        export_weights("one.ckpt", "adapter", format="pretrained")


@pytest.mark.parametrize("format", ["pretrained", "peft"])
def test_a_folder_that_the_library_saved_is_replaced_only_on_request(format):
    train(Tuned(lora(llama())))
    export_weights("one.ckpt", "theirs", format=format)
    (llama() if format == "pretrained" else lora(llama())).save_pretrained("theirs")
    before = {file.name: file.read_bytes() for file in Path("theirs").iterdir()}
    with pytest.raises(ConfigError, match=r"not from an earlier export.*overwrite=True"):
        export_weights("one.ckpt", "theirs", format=format)
    assert {file.name: file.read_bytes() for file in Path("theirs").iterdir()} == before
    export_weights("one.ckpt", "theirs", format=format, overwrite=True)
    export_weights("one.ckpt", "ours", format=format)
    assert all(file.read_bytes() == Path("theirs", file.name).read_bytes() for file in Path("ours").iterdir())
    export_weights("one.ckpt", "theirs", format=format)


def test_an_adapter_does_not_join_a_pretrained_model():
    train(Tuned(lora(llama())))
    llama().save_pretrained("base")
    with pytest.raises(ConfigError, match=r"already holds model\.safetensors"):
        export_weights("one.ckpt", "base", format="peft")


def test_a_file_from_before_configs_were_recorded_gets_the_remedy():
    with pytest.raises(ConfigError, match=r"earlier release.*load_weights.*save_pretrained"):
        export_weights(ROOT / "tests/fixtures/format1/adapter.ckpt", "out", format="pretrained")


def test_an_adapters_config_may_come_from_hydra():
    model = train(Tuned(lora(llama(), rank_pattern=OmegaConf.create({"q_proj": 2}))))
    assert_same_outputs(model, hf.AutoModelForCausalLM)
    export_weights("one.ckpt", "adapter", format="peft")
    assert json.loads(Path("adapter/adapter_config.json").read_text())["rank_pattern"] == {"q_proj": 2}


def test_a_post_hoc_average_is_merged_or_written_as_an_adapter():
    base = llama()
    model = train(Tuned(lora(deepcopy(base))), kit.PostHocEMACallback(0.25, snapshot_every_n_steps=1))
    for format in ("pretrained", "peft"):
        result = CliRunner().invoke(main, f"posthoc posthoc {format} --sigma-rel 0.25 --format {format}")
        assert result.exit_code == 0, result.output
    with kit.use_weights(model, "posthoc-0.25"):
        expected = output(model.net)
    torch.testing.assert_close(output(hf.AutoModelForCausalLM.from_pretrained("pretrained")), expected)
    torch.testing.assert_close(output(peft.PeftModel.from_pretrained(base, "peft")), expected)


def test_a_released_file_gives_the_outputs_that_it_had():
    folder = ROOT / "tests/fixtures/pretrained1"
    export_weights(folder / "one.ckpt", "out", format="pretrained")
    logits = output(hf.AutoModelForCausalLM.from_pretrained("out"))
    torch.testing.assert_close(logits, torch.load(folder / "logits.pt"))
