import pytest
import torch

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
