import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from lightning_kit import EMA
from lightning_kit.ema.kernels import Pairs


class Copies(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.are_blocking = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch._foreach_copy_:
            return self.are_blocking.append(not (kwargs or {}).get("non_blocking"))
        return function(*args, **(kwargs or {}))


def test_a_copy_from_mps_blocks_and_asks_for_no_stream():
    """The tensors only claim their device, so this shows the calls and no values."""
    with FakeTensorMode(), Copies() as copies:
        Pairs([(torch.empty(4), torch.empty_like(torch.empty(4), device="mps"))]).lerp(0.5)
    assert copies.are_blocking == [True]


def float64_average(model, steps, decay=0.9):
    """Move the model at random, and yield what its average should then become."""
    expected = {name: p.detach().double().clone() for name, p in model.named_parameters()}
    for _ in range(steps):
        for name, p in model.named_parameters():
            p.data.add_(torch.randn_like(p))
            expected[name] = expected[name].lerp(p.detach().double(), 1 - decay)
        yield expected


def small_layers(dtype=torch.float32):
    model = nn.Sequential(*(nn.Linear(3 + n, 5) for n in range(4)), nn.Conv2d(3, 4, 2)).to(dtype)
    model[4].to(memory_format=torch.channels_last)
    model.scalar = nn.Parameter(torch.ones((), dtype=dtype))
    return model


def move_averages(ema, model):
    for tensor in ema.shadow.values():
        tensor.share_memory_()


def swap_in_and_out(ema, model):
    ema.apply_shadow()
    ema.restore()


DISTURBANCES = {
    "nothing": lambda ema, model: None,
    "averages move": move_averages,
    "weights move": lambda ema, model: model.share_memory(),
    "a weight is replaced": lambda ema, model: setattr(model[1].weight, "data", model[1].weight.data + 0),
    "a swap": swap_in_and_out,
    "one layer is cast": lambda ema, model: model[2].double(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("disturb", DISTURBANCES.values(), ids=DISTURBANCES)
def test_the_average_follows_weights_that_move_in_memory(dtype, disturb):
    ema = EMA(model := small_layers(dtype), 0.9, warmup="none")
    for expected in float64_average(model, 4):
        ema.update()
        torch.testing.assert_close(ema.shadow, expected, check_dtype=False, atol=1e-6, rtol=1e-6)
        disturb(ema, model)


def test_a_small_average_is_saved_without_its_neighbours():
    (ema := EMA(small_layers(), 0.9)).update()
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in ema.shadow.values())


def test_an_update_in_blocks_equals_one_of_the_whole_tensor():
    weight = torch.randn(2**21 + 12_345, generator=torch.Generator().manual_seed(0)).bfloat16()
    average, expected = torch.ones(len(weight)), torch.ones(len(weight))
    pairs = Pairs([(average, weight)])
    for share in [0.3, 0.7] * 4:
        pairs.lerp(share)
        assert average.equal(expected.lerp_(weight.float(), share))


def test_who_holds_the_averages_memory_goes_on_seeing_it():
    (model := small_layers())[0].requires_grad_(False)
    (ema := EMA(model, 0.9)).update()
    aliases = {name: tensor.detach() for name, tensor in ema.shadow.items()}
    ema.shadow["1.bias"].share_memory_()
    for _ in float64_average(model, 2):
        ema.update()
        model[0].requires_grad_(True)
    assert ema.shadow["1.bias"].is_shared()
    assert all(alias.equal(ema.shadow[name]) for name, alias in aliases.items())


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_swap_waits_for_the_gpu_before_it_writes_pinned_weights(is_pinned, monkeypatch):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    ema = EMA(model, 0.5, warmup="none")
    nn.init.ones_(model.weight)
    ema.update()
    at_waits = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: at_waits.append(model.weight.item()))
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: is_pinned)
    with ema.applied():
        assert model.weight.item() == 0.5
    assert at_waits == ([1.0, 0.5] if is_pinned else [])
