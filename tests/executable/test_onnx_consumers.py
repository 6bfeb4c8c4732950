"""Real models in ONNX Runtime, in a process without the kit, torch or their source."""

from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import transformers as hf
from torch import nn

import lightning_kit as kit
from tests.cli.folders import run
from tests.consumers import consume
from tests.examples.script import example, run_here
from tests.helpers import make_trainer
from tests.versions import needs

pytest.importorskip("onnxruntime")
pytestmark = needs("torch", "2.9")

CONSUMER = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for path in sys.argv[2:]:
    numpy.save(path, session.run(None, dict(numpy.load(path)))[0])
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_served(path, model, calls):
    """Each call is a dict of tensors. The model is cast to float64, so that only the runtime rounds."""
    files = [f"call-{index}.npz" for index in range(len(calls))]
    for file, call in zip(files, calls, strict=True):
        np.savez(file, **{name: tensor.numpy() for name, tensor in call.items()})
    consume(CONSUMER, path, *files, without=["torch", "transformers", "onnx", "digits"])
    for file, call in zip(files, calls, strict=True):
        with torch.no_grad():
            wide = {name: each.double() if each.is_floating_point() else each for name, each in call.items()}
            expected = model.double().eval()(**wide).float()
        actual = torch.from_numpy(np.load(f"{file}.npy"))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@needs("pytorch-lightning", "2.6")
def test_the_example():
    options = ["trainer.max_epochs=2", "hydra.run.dir=run", "callbacks.executable.export_path=fit.onnx"]
    run_here(*options)
    model = kit.load_from_checkpoint(example("digits").Classifier, "run/checkpoints/last.ckpt")
    run("export run/checkpoints/last.ckpt file.onnx --model digits:Classifier")
    for path in ("fit.onnx", "file.onnx"):
        assert_served(path, model, [{"images": torch.rand(batch, 1, 8, 8)} for batch in (1, 360)])
        assert kit.read_metadata(path)["weights"] == "ema"


class Tuned(pl.LightningModule):
    def training_step(self, batch):
        return self(**batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-3)


class ResNet18(Tuned):
    def __init__(self):
        super().__init__()
        config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
        self.net = hf.ResNetForImageClassification(config)

    def forward(self, images):
        return self.net(images).logits


def test_a_resnet_18_from_a_fit():
    export = kit.ExecutableMetadataCallback(export_path="model.onnx")
    batches = [{"images": images} for images in torch.randn(3, 2, 3, 224, 224)]
    make_trainer(kit.EMACallback(0.5), export, max_epochs=1).fit(model := ResNet18(), iter(batches))
    assert_served("model.onnx", model, [{"images": torch.randn(batch, 3, 224, 224)} for batch in (1, 5)])


class Language(Tuned):
    def __init__(self, name):
        import peft

        super().__init__()
        self.save_hyperparameters()
        base = hf.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
        self.net = peft.get_peft_model(base, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids=input_ids, attention_mask=attention_mask).logits


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(500, (batch, length)), "attention_mask": mask}


@pytest.mark.parametrize("name", ["small", pytest.param("distilbert/distilgpt2", marks=pytest.mark.network)])
def test_gpt_2_with_a_free_length_from_a_checkpoint_and_from_its_pt2(name):
    hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=500, n_embd=24, n_layer=1)).save_pretrained("small")
    callbacks = kit.EMACallback(0.5), kit.TrainableOnlyCheckpoint(save_base=False)
    trainer = make_trainer(*callbacks, kit.ExecutableMetadataCallback(), max_epochs=1)
    trainer.fit(model := Language(name), iter([text(2, 16) for _ in range(3)]))
    trainer.save_checkpoint("last.ckpt")
    free = '{"input_ids": {"1": "length"}, "attention_mask": {"1": "length"}}'
    for out in ("model.onnx", "model.pt2"):
        run(f"export last.ckpt {out} --model {__name__}:Language --dynamic-shapes '{free}'")
    run("export model.pt2 converted.onnx")
    for path in ("model.onnx", "converted.onnx"):
        assert_served(path, model, [text(1, 1), text(3, 37), text(1, 1024)])


def test_weights_past_2_gb():
    table = nn.Embedding(2**19 + 1, 2**10, _weight=torch.zeros(2**19 + 1, 2**10))
    table.weight.data[:, -1] = torch.arange(2**19 + 1)
    kit.export_executable(table, "model.onnx", torch.tensor([0, 1]))
    (data,) = Path().glob("model.onnx.*.data")
    assert data.stat().st_size > 2**31 > 2**20 > Path("model.onnx").stat().st_size
    assert "is whole" in run("verify model.onnx")
    assert_served("model.onnx", table, [{"input": torch.tensor([2**19, 2**18, 7])}])
    data.unlink()  # pytest keeps the folder.
