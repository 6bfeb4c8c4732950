import warnings
from functools import partial

import pytest
import torch
from torch import nn

from tests.executable.helpers import exported, unpacked


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        output, state = self.layer(x)
        return output.contiguous().view(-1), output[:, -1], state


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
@pytest.mark.parametrize("options", [{"bias": False}, {"batch_first": True, "bidirectional": True}])
def test_a_recurrent_layer_takes_any_length(kind, options):
    model = Reader(kind(4, 6, num_layers=2, **options)).eval()
    with warnings.catch_warnings(action="error", category=UserWarning):
        program = exported(model, torch.randn(2, 5, 4), dynamic_shapes={"x": {1: "length"}})
    for shape in [(1, 1), (3, 11), (7, 2)]:
        x = torch.randn(*shape, 4)
        torch.testing.assert_close(program(x), model(x))
    assert b"torch.ops.lightning_kit" not in unpacked()  # Plain torch opens it.


def test_a_projection_and_a_sequence_without_a_batch():
    model, x = nn.Sequential(nn.LSTM(4, 6, proj_size=3)).eval(), torch.randn(9, 4)
    torch.testing.assert_close(exported(model, x[:5])(x), model(x))
