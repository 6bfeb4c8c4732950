"""Every callback at once, on both sides of each size at which the code takes another path.

tests/distributed/ has the pipe of a spawned run, tests/io/test_limits.py the limits, and tests/real/ 2 GiB.
"""

import csv
import gc
import zipfile
from pathlib import Path

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import nn

import lightning_kit as kit
from lightning_kit.core.norms import SMALL
from lightning_kit.ema import kernels
from lightning_kit.frozen.base import SMALLEST_OMITTED
from lightning_kit.io import zips
from lightning_kit.watch.statistics import SAMPLE_SIZE
from tests.averaging import ratio
from tests.helpers import make_trainer

STEPS = 3
# In elements of four bytes.
EDGES = {
    "a stacked tensor": SMALL,
    "an omitted tensor": SMALLEST_OMITTED // 4,
    "a histogram's sample": SAMPLE_SIZE,
    "a record that is verified at once": zips._CHUNK // 4,
    "a block of an update and of a norm": kernels._CPU_BLOCK,
    "a file's copy": 2**22,
}


def pattern(size, dtype):
    """Small whole numbers, exact in any dtype. The last differs from all, so a lost tail shows."""
    values = torch.arange(7, dtype=dtype).repeat(size // 7 + 1)[:size].clone()
    values[-1] = 9
    return values


class Vectors(pl.LightningModule):
    """Each step takes exactly 1 from every trained element."""

    def __init__(self, size, dtype=torch.float32, is_blank=False):
        super().__init__()
        self.trained = nn.Parameter(pattern(size, dtype))
        self.frozen = nn.Parameter(pattern(size, dtype).neg_(), requires_grad=False)
        for each in self.parameters() if is_blank else ():
            each.data.zero_()

    def training_step(self, batch):
        return self.trained.sum()

    def validation_step(self, batch):
        self.seen = self.trained[[0, -1]].float()

    def configure_optimizers(self):
        return torch.optim.SGD([self.trained], lr=1)


def assert_shifted(tensor, shift, sign=1):
    """Piece by piece, as it may have gigabytes."""
    tolerance = 8 * torch.finfo(tensor.dtype).eps if shift % 1 else 0
    *pieces, last = (*tensor.detach()[:-1].split(7 * 2**20), tensor.detach()[-1])
    for piece in pieces:
        for value in range(min(7, len(piece))):
            for extreme in torch.aminmax(piece[value::7]):
                assert abs(extreme.item() - (sign * value - shift)) <= 10 * tolerance
    assert abs(last.item() - (sign * 9 - shift)) <= 10 * tolerance


def check_a_life(size, dtype):
    def callbacks():
        watch = kit.WatchCallback("all", log_freq=1, modules="trained")
        return kit.EMACallback(), kit.TrainableOnlyCheckpoint(), watch, kit.DivergenceGuard()

    def fit(model, steps, path=None):
        logger = CSVLogger("logs", name="", version="")
        trainer = make_trainer(*callbacks(), logger=logger, max_epochs=steps, log_every_n_steps=1)
        trainer.fit(model, [0], [0], ckpt_path=path)
        trainer.save_checkpoint("run/one.ckpt")

    shift = 0
    for n in range(1, STEPS + 1):
        shift = ratio(n) * shift + (1 - ratio(n)) * n
    fit(Vectors(size, dtype), STEPS - 1)
    forget_runs()
    fit(model := Vectors(size, dtype, is_blank=True), STEPS, "run/one.ckpt")
    assert_shifted(model.trained, shift)
    assert_shifted(model.frozen, 0, sign=-1)
    assert torch.equal(model.seen, model.trained[[0, -1]].float())
    with kit.use_weights(model, "training"):
        assert_shifted(model.trained, STEPS)
    is_omitted = model.frozen.nbytes >= 64 * 1024
    del model
    forget_runs()

    with open("logs/metrics.csv") as file:
        (row,) = (each for each in csv.DictReader(file) if each["grad_norm/trained"])
    assert float(row["grad_norm/trained"]) == pytest.approx(size**0.5, rel=1e-5)
    assert bool(kit.read_metadata("run/one.ckpt")["omitted"]) == is_omitted
    kit.export_weights("run/one.ckpt", "model.safetensors")
    exported = safetensors.torch.load_file("model.safetensors")
    assert_shifted(exported.pop("trained"), shift)
    assert_shifted(exported.pop("frozen"), 0, sign=-1)

    flip_the_last_bit_of_a_weight("run/one.ckpt")
    with pytest.raises(kit.CheckpointError, match="fails its checksum"):
        kit.load_weights(Vectors(1), "run/one.ckpt")


def forget_runs():
    if Path("run/one.ckpt").stat().st_size > 2**30:  # A Trainer and its module hold each other.
        gc.collect()


def flip_the_last_bit_of_a_weight(path):
    with zipfile.ZipFile(path) as records:
        name = max(records.infolist(), key=lambda each: each.file_size * ("/data/" in each.filename))
    offset = torch.PyTorchFileReader(path).get_record_offset(name.filename.partition("/")[2])
    with open(path, "r+b") as file:
        file.seek(offset + name.file_size - 1)
        (byte,) = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("edge", EDGES)
def test_on_both_sides(edge, offset):
    check_a_life(EDGES[edge] + offset, torch.float32)


@pytest.mark.parametrize("size", [SMALL + 1, SMALLEST_OMITTED // 2 - 1, kernels._CPU_BLOCK + 1, 2**24 + 1])
def test_through_a_cast(size):
    """A bf16 model's average goes through a scratch block. fp32 stops counting at 2**24."""
    check_a_life(size, torch.bfloat16)
