"""Whole jobs on a CUDA device, with the layers, precisions and optimizers that people use there."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_kit import EMACallback, ExactResume, load_executable, load_weights, use_weights
from tests.averaging import Trajectory, averaged, ratio, recursive, training
from tests.contracts.kit import UNDISTURBING, kit, seed
from tests.helpers import assert_identical, make_trainer, weights

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
TOKENS = 64


class Transformer(nn.Module):
    def __init__(self, lora=False):
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        config = GPT2Config(vocab_size=TOKENS, n_embd=128, n_layer=2, n_head=4, use_cache=False)
        self.gpt2 = GPT2LMHeadModel(config)
        if lora:
            self.gpt2 = get_peft_model(self.gpt2, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))

    def forward(self, tokens):
        return self.gpt2(tokens).logits


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 16)
        layers = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1)
        self.body = nn.Sequential(*layers, nn.Conv2d(8, 4, 3, padding=1))
        self.body.to(memory_format=torch.channels_last)

    def forward(self, tokens):
        return self.body(self.embedding(tokens)[:, None]).transpose(1, 2).flatten(2)


class Recurrent(nn.Module):
    """cuDNN keeps a dropout state of its own, and draws it anew whenever the generator is set."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 16)
        self.lstm = nn.LSTM(16, TOKENS, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embedding(tokens))[0]

    def train(self, mode=True):
        return super().train(mode)  # A method of its own, so that the kit calls it around each swap.


class NoiseAtEachSwitch(Convolutional):
    def train(self, mode=True):
        torch.rand(1, device=self.embedding.weight.device)
        return super().train(mode)


NETWORKS = {
    "gpt2": Transformer,
    "lora": lambda: Transformer(lora=True),
    "convolutional": Convolutional,
    "recurrent": Recurrent,
    "noise": NoiseAtEachSwitch,
}
JOBS = [
    "gpt2 32-true",
    "gpt2 bf16-mixed fused",
    "gpt2 16-mixed fused",
    "lora bf16-true",
    "lora 16-mixed",
    "convolutional 32-true fused",
    "convolutional bf16-mixed compiled",
    "recurrent 32-true",
    "recurrent 16-mixed fused",
    "noise 32-true",
]


class Job(pl.LightningModule):
    def __init__(self, job):
        super().__init__()
        seed()
        self.words = job.split()
        self.net = NETWORKS[self.words[0]]()
        if "compiled" in self.words:
            self.net = torch.compile(self.net)

    def forward(self, tokens):
        return self.net(tokens)

    def training_step(self, tokens):
        return nn.functional.cross_entropy(self(tokens).flatten(0, 1).float(), tokens.roll(1, 1).flatten())

    def validation_step(self, tokens):
        self.log("loss", self.training_step(tokens), batch_size=len(tokens))

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        return torch.optim.AdamW(trained, 1e-2, fused="fused" in self.words)


def batches(count, **options):
    tokens = torch.randint(TOKENS, (4 * count, 12), generator=torch.Generator().manual_seed(0))
    return DataLoader(tokens, 4, **options)


def run(job, *callbacks, ckpt_path=None):
    model = Job(job)
    options = {"accelerator": DEVICE, "precision": model.words[1], "deterministic": True}
    trainer = make_trainer(*callbacks, logger=CSVLogger("."), log_every_n_steps=2, **options)
    trainer.fit(model, batches(4, shuffle=True, pin_memory=True), batches(1), ckpt_path=ckpt_path)
    return model


@pytest.fixture(autouse=True)
def _any_kernels_afterwards():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("job", JOBS)
def test_the_kit_leaves_training_alone_and_its_files_open_on_the_cpu(job):
    alone = run(job)
    model = run(job, *kit(".", UNDISTURBING), ModelCheckpoint(".", "last"))
    assert_identical(training(model), weights(alone))

    served = Job(job).to(next(model.parameters()).dtype).eval()
    load_weights(served, "last.ckpt")
    assert_identical(weights(served), averaged(model))
    tokens = next(iter(batches(1)))
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(load_executable("model.pt2")(tokens), served(tokens))


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("job", ["gpt2 bf16-mixed fused", "convolutional 32-true", "recurrent 32-true"])
def test_the_average_is_that_of_float64(job, device):
    trajectory = Trajectory()
    model = run(job, trajectory, EMACallback(device=device))
    for name, average in model.named_parameters():
        expected = recursive(trajectory.states, name, ratio)
        torch.testing.assert_close(average.double(), expected.cpu(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("job", JOBS)
def test_a_resume_in_mid_epoch_is_exact(job):
    def callbacks():
        return (
            EMACallback(),
            ExactResume(0),
            ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1),
        )

    whole = run(job, *callbacks())
    resumed = run(job, *callbacks(), ckpt_path="step=3.ckpt")
    assert_identical((training(resumed), averaged(resumed)), (training(whole), averaged(whole)))


def test_a_save_with_an_average_on_the_cpu_writes_it_from_there():
    def save(trainer, module):
        trainer.save_checkpoint("a.ckpt")
        with use_weights(module, "ema"):
            trainer.save_checkpoint("b.ckpt")

    run("gpt2 32-true", EMACallback(device="cpu"), LambdaCallback(on_train_end=save))
    for path in ("a.ckpt", "b.ckpt"):
        sets = torch.load(path)["lightning_kit"]["averages"]["weights"]
        assert all(tensor.is_cpu for tensor in sets["training"].values())
