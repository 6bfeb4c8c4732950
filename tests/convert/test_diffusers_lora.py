"""`format="diffusers"`, against what the trained module's own parts draw. `nox -s serving` has diffusers."""

import json
import shutil
import string
from pathlib import Path

import peft
import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
import transformers as hf
from torch import nn

import lightning_kit as kit
from tests.cli.folders import run
from tests.consumers import consume
from tests.convert.test_pretrained import train
from tests.helpers import assert_identical

diffusers = pytest.importorskip("diffusers")

FILE = "lora/pytorch_lora_weights.safetensors"
DRAW = {"prompt": "a cat", "num_inference_steps": 2, "height": 8, "width": 8, "output_type": "latent"}
CONSUMER = f"""
import torch
from diffusers import DiffusionPipeline
absent = dict.fromkeys(sys.argv[1:])
pipeline = DiffusionPipeline.from_pretrained("base", **absent)
pipeline.load_lora_weights("lora")
torch.save(pipeline(**{DRAW}, generator=torch.manual_seed(0)).images, "drawn.pt")
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def clip(kind=hf.CLIPTextModel):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16, "num_attention_heads": 2}
    ends = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return kind(hf.CLIPTextConfig(vocab_size=60, num_hidden_layers=2, **sizes, **ends))


def tokenizer():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    return hf.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        **{"cross_attention_dim": 16, **options},
    )


def common():
    return {"vae": diffusers.AutoencoderKL(block_out_channels=(32,)), "tokenizer": tokenizer()}


def stable_diffusion():
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(
        unet=unet(), text_encoder=clip(), scheduler=scheduler, **common(), **absent
    )


def second_encoder():
    return {"text_encoder_2": clip(hf.CLIPTextModelWithProjection), "tokenizer_2": tokenizer()}


def sdxl():
    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 6 * 4 + 16}
    denoiser = unet(cross_attention_dim=32, addition_embed_type="text_time", **added)
    return diffusers.StableDiffusionXLPipeline(
        unet=denoiser,
        text_encoder=clip(),
        scheduler=diffusers.DDIMScheduler(),
        **common(),
        **second_encoder(),
    )


def sd3():
    sizes = {"joint_attention_dim": 32, "caption_projection_dim": 16, "pooled_projection_dim": 32}
    denoiser = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        **sizes,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=denoiser,
        text_encoder=clip(hf.CLIPTextModelWithProjection),
        text_encoder_3=None,
        tokenizer_3=None,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **common(),
        **second_encoder(),
    )


class Tuned(pl.LightningModule):
    """Pulls whatever is trainable towards random values, which moves every part's output."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)

    def training_step(self, _):
        return sum((p - torch.randn_like(p)).square().sum() for p in self.parameters() if p.requires_grad)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.03)


def lora(*targets, **options):
    return peft.LoraConfig(
        **{"target_modules": list(targets or ["to_q"]), "r": 4, "lora_alpha": 12, **options}
    )


def added(model, config=None, name="default"):
    model.requires_grad_(False).add_adapter(config or lora(), name)
    return model


def drawn(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(**DRAW, generator=torch.manual_seed(0)).images


def assert_draws_as_the_average(images, pipeline, model):
    with kit.use_weights(model, "ema"):
        torch.testing.assert_close(images, drawn(pipeline), rtol=1e-4, atol=1e-4)
    with kit.use_weights(model, "training"):
        assert not torch.allclose(images, drawn(pipeline), rtol=1e-3, atol=1e-3)


def a_unet_and_its_encoder(pipeline):
    patterns = {"rank_pattern": {"to_v": 2, "conv1": 6}, "alpha_pattern": {"to_v": 20, "to_out.0": 1}}
    config = lora("to_q", "to_v", "to_out.0", "conv1", lora_dropout=0.5, **patterns)
    encoder = added(pipeline.text_encoder, lora("q_proj", "out_proj", "fc1", alpha_pattern={"fc1": 30}))
    return Tuned(
        unet=added(pipeline.unet, config), text_encoder=encoder, vae=pipeline.vae.requires_grad_(False)
    )


def two_encoders_as_the_scripts_name_them(pipeline):
    return Tuned(
        denoiser=peft.get_peft_model(pipeline.unet, lora("to_k", "to_v", use_rslora=True)),
        text_encoder_one=added(pipeline.text_encoder, lora("v_proj", r=2)),
        text_encoder_two=added(pipeline.text_encoder_2, lora("v_proj", "text_projection", r=6)),
    )


def a_transformer_under_any_name(pipeline):
    config = lora(
        "to_q", "add_v_proj", "proj_out", rank_pattern={"^proj_out": 2}, init_lora_weights="gaussian"
    )
    return Tuned(
        unet=added(pipeline.transformer, config, "style"),
        text_encoder_1=added(pipeline.text_encoder, lora("v_proj")),
    )


@pytest.mark.parametrize(
    ("build", "adapt"),
    [
        (stable_diffusion, a_unet_and_its_encoder),
        (sdxl, two_encoders_as_the_scripts_name_them),
        (sd3, a_transformer_under_any_name),
    ],
)
def test_a_pipeline_in_another_process_draws_as_the_averaged_module(build, adapt):
    (pipeline := build()).save_pretrained("base")
    for part in pipeline.components.values():
        if isinstance(part, nn.Module):
            part.eval()
    model = train(adapt(pipeline), save_base=False)
    run("export one.ckpt lora --format diffusers")
    consume(CONSUMER, *(name for name, part in pipeline.components.items() if part is None))
    assert_draws_as_the_average(torch.load("drawn.pt"), pipeline, model)


@pytest.fixture
def pipeline():
    (built := stable_diffusion()).save_pretrained("base")
    return built


def served():
    pipeline = diffusers.DiffusionPipeline.from_pretrained("base")
    pipeline.load_lora_weights("lora")
    return drawn(pipeline)


def export(**options):
    kit.export_weights("one.ckpt", "lora", format="diffusers", **options)


def test_the_tensors_are_those_that_diffusers_saves_and_no_path_comes_along(pipeline):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(Path("base").absolute())
    pipeline.text_encoder = hf.CLIPTextModel.from_pretrained(
        Path("base").absolute(), subfolder="text_encoder"
    )
    model = train(Tuned(unet=added(pipeline.unet), text_encoder=added(pipeline.text_encoder, lora("q_proj"))))
    export()
    layers = {
        f"{name}_lora_layers": peft.get_peft_model_state_dict(part) for name, part in model.named_children()
    }
    pipeline.save_lora_weights("theirs", **layers)
    assert_identical(
        *(safetensors.torch.load_file(FILE.replace("lora/", each)) for each in ("lora/", "theirs/"))
    )
    assert str(Path.cwd()).encode() not in Path(FILE).read_bytes()


@pytest.mark.parametrize(
    ("part", "target", "variant"),
    [
        ("unet", "to_out.0", "use_dora"),
        ("unet", "to_out.0", "lora_bias"),
        ("text_encoder", "v_proj", "lora_bias"),
    ],
)
def test_the_variants_of_lora(part, target, variant, pipeline):
    model = train(Tuned(**{part: added(getattr(pipeline, part), lora(target, **{variant: True}))}))
    export()
    assert_draws_as_the_average(served(), pipeline, model)


def test_the_active_adapter_is_written_at_its_scale(pipeline):
    added(added(pipeline.unet, lora("to_k"), "other"), lora("to_q", "to_v"), "style")
    pipeline.unet.set_adapters(["style"], [0.4])
    model = train(Tuned(unet=pipeline.unet))
    export()
    assert_draws_as_the_average(served(), pipeline, model)


def test_an_earlier_releases_description_of_a_peft_model_will_do(pipeline):
    model = train(Tuned(net=peft.get_peft_model(pipeline.unet, lora("to_v"))))
    earlier = torch.load("one.ckpt")
    for field in ("injected", "active", "library_class"):
        del earlier["lightning_kit"]["adapters"]["net"]["default"][field]
    torch.save(earlier, "one.ckpt")
    export()
    assert_draws_as_the_average(served(), pipeline, model)
    with pytest.warns(kit.LightningKitWarning, match="pipeline loads nothing from a PEFT folder"):
        kit.export_weights("one.ckpt", "adapter", format="peft")


def test_a_posthoc_checkpoint_becomes_a_lora(pipeline):
    posthoc = kit.PostHocEMACallback(0.1, snapshot_every_n_steps=1, dirpath="posthoc")
    model = train(Tuned(unet=added(pipeline.unet)), posthoc)
    run("posthoc posthoc wide.ckpt --sigma-rel 0.1 --checkpoint one.ckpt")
    run("export wide.ckpt lora --format diffusers")
    with kit.use_weights(model, "posthoc-0.1"):
        torch.testing.assert_close(served(), drawn(pipeline), rtol=1e-4, atol=1e-4)


def thawed():
    (net := added(unet())).conv_in.requires_grad_(True)
    return net


def injected_into(part):
    peft.inject_adapter_in_model(lora(), (net := unet().requires_grad_(False)).get_submodule(part))
    return net


def two_active():
    (net := added(added(unet()), name="other")).set_adapters(["default", "other"])
    return net


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: {"net": thawed()}, r"it needs net\.conv_in\.weight"),
        (lambda: {"net": added(unet(), lora(modules_to_save=["conv_out"]))}, r"it needs net\.conv_out"),
        (lambda: {"net": added(unet(), lora(init_lora_weights="pissa"))}, "has changed its base"),
        (lambda: {"net": added(unet(), peft.LoHaConfig(target_modules=["to_q"]))}, "LOHA, and no LoRA"),
        (lambda: {"net": added(clip(), lora("v_proj", use_dora=True))}, "DoRA without its magnitudes"),
        (lambda: {"net": two_active()}, "default, other are active"),
        (
            lambda: {"net": added(unet()), "refiner": added(unet())},
            "both it and net would be the pipeline's unet",
        ),
        (lambda: {"text_encoder2": added(clip(), lora("v_proj"))}, "one of these: text_encoder, .*_two"),
        (lambda: {"text_encoders": nn.ModuleList([added(clip(), lora("v_proj"))])}, "name does not say"),
        (lambda: {"unet": injected_into("mid_block")}, "add the adapter to the whole model"),
        (lambda: {"unet": injected_into("mid_block.attentions.0")}, "add the adapter to the whole model"),
        (lambda: {"net": peft.get_peft_model(unet().mid_block, lora())}, "it is no UNet"),
        (lambda: {"net": added(common()["vae"])}, "it is no UNet"),
        (
            lambda: {"net": added(unet()), "head": nn.Linear(2, 2)},
            r"head\.weight, head\.bias trained outside",
        ),
    ],
)
def test_what_a_pipeline_would_not_load_is_refused(parts, message):
    train(Tuned(**parts()))
    with pytest.raises(kit.ConfigError, match=message):
        export()
    assert not Path("lora").exists()


def test_submodule_chooses_and_only_an_earlier_export_is_replaced():
    train(Tuned(unet=added(unet()), text_encoder=added(clip(), lora("q_proj")), head=nn.Linear(2, 2)))
    for part in ("unet", "text_encoder"):
        export(submodule=part)
        with safetensors.safe_open(FILE, "pt") as file:
            names = [*file.keys(), *json.loads(file.metadata()["lora_adapter_metadata"])]
        assert {name.partition(".")[0] for name in names} == {part}
    with pytest.raises(kit.ConfigError, match="No adapter was active in head"):
        export(submodule="head")
    with pytest.raises(kit.ConfigError, match="is a file, and the result is a folder"):
        kit.export_weights("one.ckpt", shutil.copy("one.ckpt", "taken"), format="diffusers", submodule="unet")
    safetensors.torch.save_file({"theirs": torch.ones(1)}, FILE)
    with pytest.raises(kit.ConfigError, match="no earlier export"):
        export(submodule="unet")
    export(submodule="unet", overwrite=True)
    assert "theirs" not in safetensors.torch.load_file(FILE)
