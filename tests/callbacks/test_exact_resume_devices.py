import random

import pytest
import torch

from lightning_kit.resume.seeding import Seeding
from tests.resume_helpers import Noisy, assert_same_run, every_step, run, saved_files, shuffled


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dropout_on_the_device_is_exact(device):
    masks = []

    class OnDevice(Noisy):
        def training_step(self, batch, batch_idx):
            assert batch.device.type == device
            masks.append(tuple(torch.nn.functional.dropout(batch.new_ones(64)).tolist()))
            return super().training_step(batch, batch_idx)

    def train():
        return shuffled(num_workers=1, pin_memory=device == "cuda")

    options = {"model": OnDevice, "train": train, "accelerator": device}
    whole = run(every_step(), **options)
    drawn = list(masks)
    assert len(set(drawn)) == 10
    for step in (2, 5, 7):
        masks.clear()
        assert_same_run(run(path=saved_files()[step - 1], **options), whole)
        assert masks == drawn[step:]


class CudnnLike:
    """A device whose dropout has a state of its own, drawn anew after each seeding, as cuDNN's is."""

    def __init__(self):
        self.generator = torch.Generator()
        self.dropout_state = None

    def manual_seed(self, seed):
        self.set_rng_state(torch.Generator().manual_seed(seed).get_state(), None)

    def get_rng_state(self, device):
        return self.generator.get_state()

    def set_rng_state(self, state, device):
        self.generator.set_state(state)
        self.dropout_state = None

    def dropout(self):
        if self.dropout_state is None:
            self.dropout_state = random.Random(torch.rand((), generator=self.generator).item())
        return self.dropout_state.random()


def test_a_dropout_state_that_no_checkpoint_holds_is_exact(monkeypatch):
    accelerator = CudnnLike()
    monkeypatch.setattr(Seeding, "_device", torch.device("cuda"))
    monkeypatch.setattr(torch, "get_device_module", lambda _: accelerator)
    masks = []

    class Recurrent(Noisy):
        def training_step(self, batch, batch_idx):
            masks.append(accelerator.dropout())
            return super().training_step(batch, batch_idx)

    run(every_step(), model=Recurrent)
    drawn = list(masks)
    assert len(set(drawn)) == 10
    masks.clear()
    run(path=saved_files()[2], model=Recurrent)
    assert masks == drawn[3:]
