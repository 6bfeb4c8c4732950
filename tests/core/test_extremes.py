import math

import pytest
import torch

from lightning_kit.core.extremes import nonfinite_values
from lightning_kit.nonfinite.check import entries_of

FORMS = {
    "float32": lambda x: x,
    "float64": torch.Tensor.double,
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "fp8": lambda x: x.to(torch.float8_e5m2),
    "complex": lambda x: torch.complex(torch.ones_like(x), x),
    "conjugate": lambda x: torch.complex(x, torch.ones_like(x)).conj(),
    "transposed": torch.Tensor.t,
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "nested": lambda x: torch.nested.nested_tensor([x, x[:1]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_value_is_found_in_any_kind_of_tensor(form):
    entries = {"other": torch.ones(2, dtype=torch.float16)}
    for value in (1e4, math.nan, math.inf, -math.inf):
        (tensor := torch.ones(33, 65))[17, 3] = value
        entries[str(value)] = FORMS[form](tensor)
    assert nonfinite_values(entries) == {name: {name} for name in ("nan", "inf", "-inf")}


def test_what_holds_no_floats_is_passed_over():
    entries = {
        "quantised": torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8),
        "fp4": torch.full((4,), 255, dtype=torch.uint8).view(getattr(torch, "float4_e2m1fn_x2", torch.uint8)),
        "integers": torch.arange(3),
        "empty": torch.ones(0),
        "meta": torch.ones(3, device="meta"),
        "lazy": torch.nn.UninitializedParameter(),
        "extra state": {"best": math.inf},
        "tied": (tied := torch.tensor([-math.inf, math.inf])),
        "again": tied.detach(),
    }
    assert nonfinite_values(entries) == {"tied": {"inf", "-inf"}, "again": {"inf", "-inf"}}


def test_codes_that_are_packed_into_floats_are_no_nan():
    codes = torch.full((4,), 255, dtype=torch.uint8).view(torch.bfloat16)
    state = {"a.weight": codes, "a.weight.absmax": torch.ones(1), "b.weight": codes}
    assert list(nonfinite_values(entries_of(state))) == [("training", "b.weight")]


def test_half_tensors_are_read_under_another_dtypes_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert nonfinite_values({"a": torch.tensor([1, torch.inf]).half()}) == {"a": {"inf"}}
