import itertools

import pytest
import torch

from lightning_kit.core.content import CHUNK, checksums, multipliers, weighted_sums

# The sums of an accelerator run on the CPU too, so that every machine tests them.
WAYS = [(checksums, "cpu"), (weighted_sums, "cpu"), pytest.param(checksums, "cuda", marks=pytest.mark.gpu)]


def test_the_multipliers_are_odd_and_differ_in_their_low_48_bits():
    assert (multipliers() & 1).all()
    assert len((multipliers() & (2**48 - 1)).unique()) == CHUNK


@pytest.mark.parametrize(("checksums", "device"), WAYS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_no_flipped_bit_and_no_swap_keeps_the_checksum(dtype, checksums, device):
    part = torch.tensor([9, 0, 1, -1, 2, 64]).to(device, dtype)[1:]
    variants = [part]
    for byte, bit in itertools.product(range(part.nbytes), range(8)):
        variants.append(part.clone())
        variants[-1].view(torch.uint8)[byte] ^= 1 << bit
    for i, j in itertools.combinations(range(len(part)), 2):
        variants.append(part.clone())
        variants[-1][[i, j]] = part[[j, i]]
    assert len(set(checksums(variants))) == len(variants)
    assert checksums([part]) == checksums([part.clone()])


@pytest.mark.parametrize(("checksums", "device"), WAYS)
def test_a_swap_between_chunks_changes_the_checksum(checksums, device):
    part = torch.zeros(CHUNK + 3, dtype=torch.bfloat16, device=device)
    part[1] = 1
    assert checksums([part]) != checksums([part.roll(CHUNK)])


@pytest.mark.parametrize(("checksums", "device"), WAYS)
def test_a_checksum_depends_on_neither_the_strides_nor_the_other_tensors(checksums, device):
    matrix = torch.arange(12.0, device=device).view(3, 4)
    tensors = [matrix.t(), matrix[1, 2], matrix[:, 1], matrix > 4, (matrix * 1j).conj()]
    alone = [checksums([each.resolve_conj().contiguous().clone()])[0] for each in tensors]
    assert checksums(tensors) == alone
    assert len(set(alone)) == len(alone)


def test_on_a_cpu_nothing_is_allocated():
    part = torch.ones(CHUNK + 3, dtype=torch.bfloat16)
    with torch.profiler.profile(profile_memory=True) as profile:
        checksums([part])
    assert not [event.name for event in profile.events() if event.cpu_memory_usage > 0]


def test_the_sums_take_the_scratch_memory_of_one_chunk():
    part = torch.ones(4 * CHUNK, dtype=torch.bfloat16)
    with torch.profiler.profile(profile_memory=True) as profile:
        weighted_sums([part])
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 8 * CHUNK
