import itertools

import pytest
import torch

from lightning_kit.core.content import CHUNK, checksums, multipliers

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
    assert len(set(checksums(variants))) == len(variants)
    assert checksums([part]) == checksums([part.to("cpu", copy=True)])


@pytest.mark.parametrize("device", DEVICES)
def test_a_swap_between_chunks_changes_the_checksum(device):
    part = torch.zeros(CHUNK + 3, dtype=torch.bfloat16, device=device)
    part[1] = 1
    assert checksums([part]) != checksums([part.roll(CHUNK)])


@pytest.mark.parametrize("device", DEVICES)
def test_a_checksum_depends_on_neither_the_strides_nor_the_other_tensors(device):
    matrix = torch.arange(12.0, device=device).view(3, 4)
    tensors = [matrix.t(), matrix[1, 2], matrix[:, 1], matrix > 4, (matrix * 1j).conj()]
    alone = [checksums([each.resolve_conj().contiguous().clone()])[0] for each in tensors]
    assert checksums(tensors) == alone
    assert len(set(alone)) == len(alone)


@pytest.mark.parametrize("device", DEVICES)
def test_zeros_have_the_checksum_zero(device):
    assert checksums([torch.zeros(size, device=device) for size in (0, 1, CHUNK + 1)]) == [0, 0, 0]
