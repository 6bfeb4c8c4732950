"""A user's script: `job.py MODEL STRATEGY alone|killed|resumed`. It writes what it found to <stage>.pt.

Every batch has a seed of its own, so that a stock resume at an epoch's end equals a run that never stopped.
"""

import os
import signal
import sys
import warnings
from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import lightning_kit as kit

EPOCHS = 5  # The loss has then levelled off. While it falls fast, any average lags behind.


class Task(pl.LightningModule):
    def on_train_batch_start(self, batch, batch_idx):
        torch.manual_seed(2 * self.global_step + self.global_rank)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), batch_size=1, sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=1e-3)


class ResNet(Task):
    """It captures its network, as every job of lightning-hydra-template does."""

    def __init__(self, net):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    @classmethod
    def build(cls):
        import timm

        return cls(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10))

    def forward(self, images):
        return self.net(images)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    @staticmethod
    def data():
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1
        images = nn.functional.interpolate(images, 32).repeat(1, 3, 1, 1)
        samples = list(zip(images, torch.tensor(labels), strict=True))
        return samples[:1536], samples[-256:], 32


class Lora(Task):
    def __init__(self, name="distilbert/distilgpt2"):
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.save_hyperparameters()
        config = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
        self.net = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config).train()

    @classmethod
    def build(cls):
        return cls()

    def forward(self, tokens):
        return self.net(tokens, use_cache=False).logits

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    @staticmethod
    def data():
        from transformers import AutoTokenizer

        text = " ".join(" ".join(topics.values()).split())[:40_000]
        tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, verbose=False).input_ids
        samples = [(row[:-1], row[1:]) for row in torch.tensor(tokens[: 40 * 33]).view(40, 33)]
        return [each for n, each in enumerate(samples) if n % 5], samples[::5], 2


MODELS = {"resnet18": ResNet, "lora": Lora}


def changing(module):
    """What trains, and the running statistics."""
    state = module.state_dict(keep_vars=True)
    return {key: t.detach().clone() for key, t in state.items() if t.requires_grad or ".running_" in key}


class Oracle(pl.Callback):
    """The default average, in float64."""

    def on_train_start(self, trainer, module):
        self.average = {key: each.double() for key, each in changing(module).items()}

    def on_train_batch_end(self, trainer, module, *_):
        decay = min(0.999, (1 + trainer.global_step) / (10 + trainer.global_step))
        for key, each in changing(module).items():
            self.average[key].mul_(decay).add_(each.double(), alpha=1 - decay)

    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(self.average, "oracle.pt")


class Kill(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.current_epoch == 1 and batch_idx == 2:
            os.killpg(0, signal.SIGKILL)  # The test gave this job a process group of its own.


class Strict(pl.Callback):
    """A spawned rank does not inherit the filter."""

    def setup(self, *_, **__):
        warnings.simplefilter("error", kit.LightningKitWarning)


def main(name, strategy, stage):
    warnings.simplefilter("error", kit.LightningKitWarning)
    pl.seed_everything(0)
    model, (train, held_out, batch_size) = MODELS[name].build(), MODELS[name].data()
    callbacks = [Oracle()]
    if stage != "alone":
        callbacks = [
            Strict(),
            kit.EMACallback(),
            kit.TrainableOnlyCheckpoint(),
            kit.WatchCallback(),
            kit.HparamLogger({"model": name}),
            kit.ExecutableMetadataCallback(export_path="model.pt2"),
            *([Kill()] if stage == "killed" else []),
        ]
    folder = "alone" if stage == "alone" else "kit"
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=1 if strategy == "auto" else 2,
        max_epochs=EPOCHS,
        callbacks=[*callbacks, ModelCheckpoint(folder, save_last=True, enable_version_counter=False)],
        logger=CSVLogger(folder),
        enable_progress_bar=False,
    )
    everything = DistributedSampler(held_out, num_replicas=1, rank=0, shuffle=False)
    scoring = DataLoader(held_out, batch_size, sampler=everything)
    unshuffled = DataLoader(train, batch_size) if strategy == "auto" else Shares(train, batch_size)
    trainer.fit(model, unshuffled, scoring, ckpt_path="last" if stage == "resumed" else None)

    found = {"after fit": changing(model)}
    (found["test"],) = trainer.test(model, scoring, verbose=False)
    found["after test"] = changing(model)
    if stage != "alone":
        with kit.use_weights(model, "training"):
            found["training"] = changing(model)
    if trainer.is_global_zero:
        torch.save(found, f"{stage}.pt")


class Shares:
    """Each rank's batches, in one order in every epoch. Lightning's own sampler would shuffle them."""

    def __init__(self, samples, batch_size):
        self.samples, self.batch_size = samples, batch_size // 2

    def __len__(self):
        return len(self.samples) // (2 * self.batch_size)

    def __iter__(self):
        return iter(DataLoader(self.samples[torch.distributed.get_rank() :: 2], self.batch_size))


if __name__ == "__main__":
    main(*sys.argv[1:])
