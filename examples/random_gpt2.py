"""A stand-in for the pretrained model, where nothing can be downloaded. Pass its folder as model.name=."""

from pathlib import Path
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer


def save_random_gpt2(folder: str | Path, **sizes: Any) -> None:
    """Write a GPT-2 with random weights and a tokenizer of single bytes. `sizes` go to GPT2Config."""
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, merges=[]).save_pretrained(folder)
    GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)).save_pretrained(folder)
