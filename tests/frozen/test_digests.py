import itertools

import pytest
import torch

from lightning_kit.frozen.digests import CHUNK, checksum, multipliers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_the_multipliers_are_odd_and_differ_in_their_low_48_bits():
    assert (multipliers() & 1).all()
    assert len((multipliers() & (2**48 - 1)).unique()) == CHUNK


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_no_flipped_bit_and_no_swap_keeps_the_checksum(dtype, device):
    part = torch.tensor([9, 0, 1, -1, 2, 64]).to(device, dtype)[1:]
    variants = [part]
    for byte, bit in itertools.product(range(part.nbytes), range(8)):
        variants.append(part.clone())
        variants[-1].view(torch.uint8)[byte] ^= 1 << bit
    for i, j in itertools.combinations(range(len(part)), 2):
        variants.append(part.clone())
        variants[-1][[i, j]] = part[[j, i]]
    assert len(set(map(checksum, variants))) == len(variants)
    assert checksum(part) == checksum(part.to("cpu", copy=True))


@pytest.mark.parametrize("device", DEVICES)
def test_a_swap_between_chunks_changes_the_checksum(device):
    part = torch.zeros(CHUNK + 3, dtype=torch.bfloat16, device=device)
    part[1] = 1
    assert checksum(part) != checksum(part.roll(CHUNK))
