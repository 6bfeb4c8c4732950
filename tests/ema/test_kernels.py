import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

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
