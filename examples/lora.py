"""Fine-tuning a pretrained language model with LoRA, on Python's help topics or on a text file."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pytorch_lightning as pl
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from pytorch_lightning.strategies import FSDPStrategy
from shared import unsharded_loader
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, wrap
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_kit import ConfigError, export_weights, get_optimizer, get_scheduler, read_metadata

LARGEST_FILE = 20_000_000  # bytes; the whole text is tokenized in memory


def next_token_loss(net: nn.Module, tokens: Tensor) -> Tensor:
    logits = net(tokens[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class LanguageModel(pl.LightningModule):
    def __init__(
        self,
        name: str,
        lora: dict[str, Any],
        optimizer: dict[str, object],
        scheduler: dict[str, object] | None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # HparamLogger logs the whole config.
        pretrained = AutoModelForCausalLM.from_pretrained(name)
        if str(targets := lora.get("target_modules")).isidentifier() and targets:
            lora = {**lora, "target_modules": [targets]}  # PEFT reads one name as a regex over whole paths.
        self.net: nn.Module = get_peft_model(pretrained, LoraConfig(task_type="CAUSAL_LM", **lora))
        self.train()  # from_pretrained leaves dropout off.

    def configure_model(self) -> None:
        """Make an FSDP unit of each block. What Lightning wraps by itself cannot be tested after a fit."""
        strategy = self._trainer and self._trainer.strategy
        if isinstance(strategy, FSDPStrategy) and not isinstance(self.net, FullyShardedDataParallel):
            names = getattr(self.net, "_no_split_modules", None) or ()
            blocks = {type(each) for each in self.net.modules() if type(each).__name__ in names}
            self.net = wrap(
                self.net, auto_wrap_policy=ModuleWrapPolicy(blocks), device_id=strategy.root_device
            )

    def loss(self, tokens: Tensor) -> Tensor:
        return next_token_loss(self.net, tokens)

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        loss = self.loss(tokens)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: Tensor, batch_idx: int) -> None:
        self.log("val/loss", self.loss(tokens), prog_bar=True, sync_dist=True)

    def test_step(self, tokens: Tensor, batch_idx: int) -> None:
        self.log("test/loss", self.loss(tokens), logger=False, sync_dist=True)

    def configure_optimizers(self) -> tuple[list[Optimizer], list[LRScheduler]]:
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = get_optimizer(trainable, self.hparams["optimizer"])
        scheduler = get_scheduler(optimizer, self.hparams["scheduler"])
        return [optimizer], [scheduler] if scheduler else []


class Text(pl.LightningDataModule):
    """Blocks of tokens. Validation and test each take a fixed tenth of them, up to `held_out`."""

    def __init__(
        self, name: str, path: str | None, encoding: str, length: int, batch_size: int, held_out: int
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        text = help_topics() if path is None else read_text(path, encoding)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        tokens = torch.tensor(self.tokenizer(text, verbose=False).input_ids)
        count, size = len(tokens) // (length + 1), length + 1  # One more, for the last token's target.
        if count < 3:
            raise ConfigError(
                f"data.path={path} has {len(tokens)} tokens, and training, validation and test need {size} "
                "each. Give a longer text, or lower data.length."
            )
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        blocks = tokens[: count * size].view(count, size)[order]
        held_out = min(held_out, max(count // 10, 1))
        self.val, self.test, self.train = blocks.split([held_out, held_out, count - 2 * held_out])

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return unsharded_loader(self.val, self.batch_size)

    def test_dataloader(self) -> DataLoader[Tensor]:
        return unsharded_loader(self.test, self.batch_size)


def help_topics() -> str:
    """Topics quote each other. Each paragraph is taken once, so that held-out text is not trained on."""
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(filter(None, paragraphs)))


def read_text(path: str, encoding: str) -> str:
    file = Path(str(path)).expanduser()  # Hydra reads data.path=2024 as a number.
    if not file.is_file():
        raise ConfigError(f"data.path={path} is not a file. Give the path of one text file.")
    if file.stat().st_size > LARGEST_FILE:
        raise ConfigError(f"data.path={path} is over {LARGEST_FILE // 10**6} MB. Give a part of it.")
    try:
        text = file.read_text(encoding)
        if "\0" in text:
            raise UnicodeError("it holds zero bytes")
    except (LookupError, UnicodeError) as error:
        raise ConfigError(
            f"data.path={path} is not plain text in data.encoding={encoding}: {error}. Save it as UTF-8, or "
            "name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
        ) from error
    return text


@torch.no_grad()
def report(trainer: pl.Trainer, model: LanguageModel, data: Text, prompt: str) -> dict[str, str | Path]:
    """Export the adapter, and use it as someone would who has only PEFT."""
    folder = Path(trainer.default_root_dir)
    last, adapter = folder / "checkpoints/last.ckpt", folder / "adapter"
    if not last.exists() or read_metadata(last)["step"] != trainer.global_step:
        return {"Adapter": "not exported, since last.ckpt does not hold the last step"}
    export_weights(last, adapter, format="peft")

    # Not the trained module: only rank zero reports, and it may hold a mere part of that.
    pretrained = AutoModelForCausalLM.from_pretrained(model.hparams["name"])
    total = sum(len(tokens) * next_token_loss(pretrained, tokens) for tokens in data.test_dataloader())

    tuned = PeftModel.from_pretrained(pretrained, adapter)
    inputs = data.tokenizer(str(prompt), return_tensors="pt")  # Hydra may have read it as a number.
    (tokens,) = tuned.generate(
        **inputs, max_new_tokens=40, no_repeat_ngram_size=3, pad_token_id=data.tokenizer.eos_token_id
    )
    return {
        "Test, before training": f"loss {total / len(data.test):.4f}",
        "Adapter": adapter,
        "It writes": repr(data.tokenizer.decode(tokens)),
    }
