import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_kit.trainer.backends import Backend
from lightning_kit.watch.statistics import _positions, may_be_nonfinite, summarize

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def spoiled(tensor):
    tensor.view(-1)[[0, 5, -1]] = torch.tensor([math.nan, math.inf, -math.inf])
    return tensor


def assert_describes(summary, tensor):
    dense = tensor.cpu().to_dense()
    values = (torch.view_as_real(dense) if dense.is_complex() else dense).double().numpy().ravel()
    finite = values[np.isfinite(values)]
    assert summary.norm == pytest.approx(np.linalg.norm(values), rel=1e-6, abs=0, nan_ok=True)
    assert summary.nonfinite == values.size - finite.size
    assert sum(summary.counts) == finite.size
    if finite.size:
        assert (summary.low, summary.high) == (finite.min(), finite.max())
        expected = np.histogram(finite, summary.edges())[0]
        misplaced = np.abs(expected - summary.counts).sum() / 2
        assert misplaced <= (0.015 * finite.size if values.size > 2**16 else 0)


KINDS = {
    "small": lambda: randn(7, 5),
    "another of that shape": lambda: randn(7, 5) * 3 + 1,
    "scalar": lambda: torch.tensor(-2.5),
    "empty": lambda: torch.empty(0, 3),
    "constant": lambda: torch.full((9,), 1e30),
    "zero": lambda: torch.zeros(70_000),
    "large with a tail": lambda: randn(601, 1003),
    "transposed": lambda: randn(300, 400).T,
    "half, with a norm beyond its range": lambda: (randn(100_000) * 1e4).half(),
    "bfloat16": lambda: randn(999).bfloat16(),
    "double": lambda: 1 + randn(50).double() * 1e-9,
    "integer": lambda: torch.arange(-64, 65, dtype=torch.int8),
    "complex": lambda: torch.complex(randn(20), randn(21)[1:] * 2),
    "squares that overflow": lambda: randn(70_000) * 1e30,
    "squares that vanish": lambda: randn(40) * 1e-30,
    "sparse with repeats": lambda: torch.sparse_coo_tensor([[1, 1, 4]], randn(3, 6).abs(), (50, 6)),
    "sparse without values": lambda: torch.zeros(4, 4).to_sparse(),
    "compressed rows": lambda: randn(6, 6).relu().to_sparse_csr(),
    "some not finite": lambda: spoiled(randn(30)),
    "large, some not finite": lambda: spoiled(randn(300_001)),
    "only inf": lambda: torch.tensor([1.0, math.inf]),
    "all NaN": lambda: torch.full((4,), math.nan),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_summary_matches_numpy_and_leaves_the_tensor_alone(kind, device):
    tensor = KINDS[kind]().to(device)
    assert_describes(*summarize([tensor], Backend(), histograms=True), tensor)
    torch.testing.assert_close(
        tensor.cpu().to_dense(), KINDS[kind]().to_dense(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_of_every_kind_and_device_go_in_one_call(device):
    tensors = [make().to(device) for make in KINDS.values()] + [randn(60_000) + i for i in range(9)]
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(device, torch.float16):
            summaries = summarize(tensors, Backend(), histograms=True)
    finally:
        torch.use_deterministic_algorithms(False)
    for summary, tensor in zip(summaries, tensors, strict=True):
        assert_describes(summary, tensor)


@given(st.lists(st.lists(st.floats(width=32), max_size=4), min_size=1, max_size=5))
def test_any_floats_give_true_norms_and_counts(rows):
    tensors = [torch.tensor(row, dtype=torch.float32) for row in rows]
    for summary, row in zip(summarize(tensors, Backend(), histograms=True), rows, strict=True):
        assert summary.norm == pytest.approx(np.linalg.norm(row), rel=1e-6, abs=0, nan_ok=True)
        assert sum(summary.counts) == len(row) - summary.nonfinite == sum(map(math.isfinite, row))


def test_counts_and_norm_stay_exact_past_the_reach_of_float32():
    size = 2**24 + 2**20 + 1
    tensor = torch.full((size,), 0.1)
    tensor[12345] = 0.2
    (summary,) = summarize([tensor], Backend(), histograms=True)
    assert sum(summary.counts) == size
    assert summary.high == tensor[12345].item()
    assert summary.norm == pytest.approx(tensor[0].item() * math.sqrt(size + 3), rel=2e-6)


def test_sample_is_not_fooled_by_columns_and_leaves_the_generators_alone():
    matrix = torch.zeros(2**16, 16)
    matrix[:, 0] = 1
    _positions.cache_clear()
    before = torch.get_rng_state(), np.random.get_state()[1:3]
    (summary,) = summarize([matrix], Backend(), histograms=True)
    assert summary.counts[-1] / matrix.numel() == pytest.approx(1 / 16, rel=0.05)
    np.testing.assert_equal(
        (torch.get_rng_state().numpy(), np.random.get_state()[1:3]), (before[0].numpy(), before[1])
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_quick_test_misses_no_bad_value(bad, device):
    good = [
        KINDS[kind]().to(device) for kind in ("small", "empty", "bfloat16", "complex", "sparse with repeats")
    ]
    assert not may_be_nonfinite(good, Backend())
    assert not may_be_nonfinite([], Backend())
    assert may_be_nonfinite([*good, torch.tensor([0, bad], device=device)], Backend())


@pytest.mark.gpu
def test_kernels_do_not_grow_with_the_number_of_small_tensors_and_one_copy_reaches_the_host():
    def device_events(count):
        tensors = [torch.randn(16, 16, device="cuda") for _ in range(count)] + [randn(999, 999).cuda()]
        summarize(tensors, Backend(), histograms=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            summarize(tensors, Backend(), histograms=True)
        return [event.name for event in profile.events() if event.device_type.name == "CUDA"]

    few, many = device_events(10), device_events(1000)
    assert sum("DtoH" in name for name in many) == 1
    assert len(many) < len(few) + 100
