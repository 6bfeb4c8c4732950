"""Tensors of 2 GiB, files of 4 GiB, 65,535 records, 1,024 file descriptors. It needs 20 GiB of memory."""

from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_kit as kit
from tests.helpers import assert_identical, run_python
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


SPAWNED = """
import resource
from torch import nn
import lightning_kit as kit
from tests.helpers import Model, fit, loader

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    model = Model()
    model.head.extend(nn.Sequential(nn.Linear(2, 2100), nn.Linear(2100, 2)) for _ in range(125))
    trainer = fit(model, kit.EMACallback(), strategy="ddp_spawn", devices=2, max_epochs=1)
    trainer.test(model, loader(2))
"""


def test_a_spawned_run_has_as_many_file_descriptors_as_without_the_kit():
    """Lightning takes one for each tensor, of a usual 1,024. The average and its backup must take none."""
    Path("job.py").write_text(SPAWNED)
    run_python("job.py")
