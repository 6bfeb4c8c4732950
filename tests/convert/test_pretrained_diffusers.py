"""Folders for diffusers' `from_pretrained`."""

from pathlib import Path

import peft
import pytest
import torch
from omegaconf import OmegaConf

from tests.convert.test_pretrained import Tuned, assert_same_outputs, train

diffusers = pytest.importorskip("diffusers")

NOISE = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        in_channels=3,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=8,
    )


def denoised(net):
    return net(NOISE, 5, NOISE[:, 0]).sample


def test_a_config_from_hydra_that_was_changed_later_is_kept():
    net = unet()
    net.conv_out = torch.nn.Conv2d(32, 2, 3, padding=1)
    net.register_to_config(out_channels=2, block_out_channels=OmegaConf.create([32, 32]))
    assert_same_outputs(train(Tuned(net, denoised)), type(net))


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_on_convolutions_and_attention_is_merged(use_dora):
    config = peft.LoraConfig(target_modules=["conv1", "proj_in", "to_q", "to_out.0"], use_dora=use_dora)
    model = train(Tuned(peft.get_peft_model(unet(), config), denoised))
    assert_same_outputs(model, diffusers.UNet2DConditionModel, "training")


def test_weighted_adapters_of_add_adapter_over_a_pipelines_base():
    unet().save_pretrained("my-pipeline/net")
    net = diffusers.UNet2DConditionModel.from_pretrained("my-pipeline", subfolder="net").requires_grad_(False)
    for name, targets in {"style": ["to_q", "conv2"], "subject": ["to_q", "to_v"]}.items():
        net.add_adapter(peft.LoraConfig(target_modules=targets, init_lora_weights="gaussian"), name)
    net.set_adapters(["style", "subject"], [0.3, 2.0])
    assert_same_outputs(train(Tuned(net, denoised), save_base=False), type(net))
    assert "my-pipeline" not in Path("out/config.json").read_text()
