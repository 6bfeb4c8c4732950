import pytest
import torch

from lightning_kit.core.norms import squared_norm

CPU = torch.device("cpu")


def assorted():
    generator = torch.Generator().manual_seed(0)
    shapes = [(), (), (0,), (0, 3), (0, 3), (5,), (5,), (3, 4), (3, 4), (70, 70), (70, 70)]
    kinds = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    return [2000 * torch.randn(shape, generator=generator).to(kind) for shape in shapes for kind in kinds]


def test_it_matches_a_sum_in_float64():
    tensors = [*assorted(), assorted()[-3].T, assorted()[-3].to_sparse()]
    expected = sum(each.to_dense().to(torch.complex128).abs().square().sum() for each in tensors)
    assert float(squared_norm(tensors, CPU)) == pytest.approx(float(expected), rel=2e-3)
    assert squared_norm([], CPU) == 0


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_element_anywhere_shows(value):
    for index, tensor in enumerate(assorted()):
        if tensor.numel():
            tensors = assorted()
            tensors[index].view(-1)[-1] = value
            assert str(float(squared_norm(tensors, CPU))) == str(abs(value))
