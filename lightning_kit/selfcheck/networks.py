"""Networks from tokens to logits, with the layers that have kernels of their own on a GPU."""

import torch
from torch import Tensor, nn

VOCABULARY = 512
WIDTH = 64  # The embedding is then large enough for a checkpoint to omit it, in bf16 too.


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention_in(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        output: Tensor = x + self.dropout(self.mlp(x))
        return output


class Convolution(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(width, width, 3, padding=1, bias=False), nn.BatchNorm1d(width))

    def forward(self, x: Tensor) -> Tensor:
        channels_first: Tensor = self.layers(x.transpose(1, 2))
        return channels_first.transpose(1, 2)


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.lstm(x)[0]
        return output


def small_network(is_recurrent: bool) -> nn.Module:
    """Its embedding is frozen, as the base of a fine-tune."""
    body = [Recurrent(WIDTH)] if is_recurrent else [Convolution(WIDTH), Block(WIDTH)]
    embedding = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)
    return nn.Sequential(embedding, *body, nn.Linear(WIDTH, VOCABULARY))


def transformer(vocabulary: int, width: int, layers: int) -> nn.Module:
    """GPT-2's blocks and tied embedding."""
    embedding = nn.Embedding(vocabulary, width)
    nn.init.normal_(embedding.weight, std=0.02)
    head = nn.Linear(width, vocabulary, bias=False)
    head.weight = embedding.weight
    return nn.Sequential(embedding, *(Block(width) for _ in range(layers)), nn.LayerNorm(width), head)


def next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    # Flat, since CUDA has no deterministic kernel for a loss over more dimensions.
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), torch.roll(tokens, -1, 1).flatten())
