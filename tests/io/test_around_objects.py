"""Any file's tensors come out while its objects stay unbuilt. The oracle is torch's own load."""

import collections
import dataclasses
import functools
import io
import os
import pickle
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from lightning_kit import CheckpointError
from lightning_kit.checkpoint.hyperparameters.plain_values import opened
from lightning_kit.io.torch_file import load_file, write_file
from lightning_kit.io.unbuilt import holds_unbuilt
from tests.helpers import assert_identical


class Rows(list):
    pass


class Table(dict):
    def __init__(self, **entries):
        super().__init__(**entries)
        self.note = "kept"


@dataclasses.dataclass(slots=True)
class Outer:
    inner: object

    @dataclasses.dataclass
    class Inner:
        size: int = 3


def objects():
    loop = Outer(None)
    loop.inner = [loop]
    return [
        *(Rows([1, Rows([2])]), Table(a=Table(b=torch.ones(2))), Outer(Outer.Inner()), Outer.Inner, loop),
        *(collections.deque([1]), collections.defaultdict(list, a=[1]), {Path("a"): {Path("b")}}, 2**3000),
        *(functools.partial(torch.optim.Adam, lr=0.1), os.getcwd, "a".upper, type(None), np.ma.ones(2)),
        *(nn.Sequential(nn.Linear(2, 2)), OmegaConf.create({"a": {"b": "${c}"}, "c": [1]}).a),
    ]


def tensors():
    base = torch.arange(6.0)
    state = collections.OrderedDict(
        view=base[2:].view(2, 2).T,
        tied=base,
        parameter=nn.Parameter(torch.ones(2)),
        half=torch.ones(2, dtype=torch.bfloat16),
        tiny=torch.ones(2, dtype=torch.float8_e4m3fn),
        unsigned=torch.ones(2, dtype=torch.uint16),
        sparse=torch.eye(2).to_sparse(),
        quantized=torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
        empty=torch.empty(0, 2),
    )
    state._metadata = {"": {"version": 2}}
    return state


def load(path="one.pt", **options):
    return load_file(Path(path), path, trusted=False, verify=True, **options)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("mapped", [False, True])
def test_tensors_are_those_of_torchs_own_load(mapped, protocol):
    plain = {"size": torch.Size([2]), "dtype": torch.int8, "set": {1}, "counter": collections.Counter("aa")}
    torch.save({"state": tensors(), "plain": plain, "objects": objects()}, "one.pt", pickle_protocol=protocol)
    loaded = load(mapped=mapped)
    assert_identical(loaded["state"], tensors())
    assert (loaded["plain"], loaded["state"]._metadata) == (plain, tensors()._metadata)
    assert type(loaded["state"]["parameter"]) is nn.Parameter
    assert loaded["state"]["view"].data_ptr() == loaded["state"]["tied"][2:].data_ptr()
    assert holds_unbuilt(loaded["objects"])


def test_objects_are_written_again_as_they_were():
    torch.save({"objects": objects()}, "one.pt")
    write_file(load(), "two.pt")
    first, second = (torch.load(path, weights_only=False)["objects"] for path in ("one.pt", "two.pt"))
    assert list(map(type, second)) == list(map(type, first))
    assert [repr(each).partition(" at 0x")[0] for each in second] == [
        repr(each).partition(" at 0x")[0] for each in first
    ]
    assert (second[1].note, second[4].inner[0] is second[4], second[-1].b) == ("kept", True, [1])
    assert_identical(second[-2].state_dict(), first[-2].state_dict())


def test_a_class_that_the_user_has_allowed_is_built_beside_the_others():
    torch.save([Outer(2), Rows([1])], "one.pt")
    before = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([Outer]):
        allowed, other = load()
    assert (allowed, holds_unbuilt(other)) == (Outer(2), True)
    assert set(torch.serialization.get_safe_globals()) == set(before)


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


RUNS = Reduced(os.mkdir, ("ran",))
REBUILD = torch._tensor._rebuild_from_type_v2


@pytest.mark.parametrize(
    "value",
    [
        RUNS,
        Namespace(a=[RUNS]),
        Reduced(REBUILD, (os.mkdir, torch.Tensor, ("ran",), {})),
        Reduced(REBUILD, (DictConfig, torch.Tensor, ({"as_subclass": "${make:ran}"},), {})),
        Reduced(collections.defaultdict, (functools.partial(os.mkdir, "ran"),)),
        Reduced(torch.Size, ((1,),), {"a": RUNS}),
        Reduced(
            np.zeros(1).__reduce__()[0],
            (np.ndarray, (0,), b"b"),
            (1, (1,), np.dtype(object), False, b"A" * 8),
        ),
    ],
)
def test_nothing_that_a_file_names_runs(value):
    torch.save({"value": value}, "one.pt")
    OmegaConf.register_new_resolver("make", os.mkdir, replace=True)
    try:
        assert opened(load())[1]
    finally:
        OmegaConf.clear_resolver("make")
    assert not Path("ran").exists()


def test_a_pickle_cannot_change_what_torch_allows():
    torch.save(
        [Reduced(torch.device, ("cpu",), {"a": 1}), Reduced(set, ([1],), None, iter([1])), RUNS], "one.pt"
    )
    with pytest.raises(CheckpointError, match="damaged, or holds pickled objects"):
        load()


def test_torchscript_is_not_loaded():
    torch.jit.script(nn.Linear(2, 2)).save("one.pt")
    with pytest.raises(CheckpointError, match="not a checkpoint"):
        load()


def test_a_value_that_holds_itself_is_opened():
    values = [Path("a")]
    values.append(values)
    torch.save(values, buffer := io.BytesIO(), pickle)
    Path("one.pt").write_bytes(buffer.getvalue())
    found, lacking = opened(load())
    assert (found[0], found[1] is found, lacking) == (Path("a"), True, [])
