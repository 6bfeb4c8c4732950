"""Past 2 GiB a tensor, and so past 4 GiB a file; past 65,535 records a zip. It needs 20 GiB of memory."""

import pytest
import torch
from torch import nn

import lightning_kit as kit
from tests.helpers import assert_identical
from tests.test_sizes import check_a_life


@pytest.mark.parametrize("offset", [-1, 1])
def test_on_both_sides_of_2_gib(offset):
    check_a_life(2**29 + offset, torch.float32)


@pytest.mark.parametrize("count", [2**16 - 100, 2**16 + 100])
def test_on_both_sides_of_a_zips_count_of_records(count):
    saved, loaded = (nn.ParameterList(torch.randn(1) for _ in range(count)) for _ in range(2))
    kit.save_model_checkpoint(saved, "model.pt", note=slice(1))
    kit.load_weights(loaded, "model.pt")
    assert_identical(torch.cat([*loaded]), torch.cat([*saved]))
