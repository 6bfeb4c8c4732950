import argparse
import collections
import dataclasses
import enum
import functools
import io
import json
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf

from lightning_kit import LightningKitWarning
from lightning_kit.core.plain import (
    CUT,
    MAX_DEPTH,
    MAX_ITEMS,
    MAX_TEXT,
    MAX_VALUES,
    flatten,
    to_plain,
)


class Mode(enum.StrEnum):
    FAST = "f"


@dataclasses.dataclass
class Node:
    child: object = None


class Login(pydantic.BaseModel):
    word: pydantic.SecretStr


class Talkative:
    def __repr__(self):
        return "hunter2"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Node(argparse.Namespace(at=Path("a/é"))), {"child": {"at": "a/é"}}),
        (Mode.FAST, "FAST"),
        ([np.float64(0.5), np.int8(3), np.bool_(True), np.str_("a")], [0.5, 3, True, "a"]),
        ([np.eye(2), torch.tensor(0.5, dtype=torch.bfloat16)], [[[1.0, 0.0], [0.0, 1.0]], 0.5]),
        (torch.zeros(20, 30), "<Tensor of shape [20, 30], torch.float32>"),
        ({1: "a", "1": "b", None: 2, (1, 2): 3}, {"1": "a", "1 (str)": "b", "None": 2, "[1, 2]": 3}),
        (({"b", "a"}, torch.Size([2]), torch.float16), [["a", "b"], [2], "torch.float16"]),
        (collections.namedtuple("Pair", "x y")(1, 2), {"x": 1, "y": 2}),
        (functools.partial(torch.optim.SGD, lr=1), {"_target_": "torch.optim.sgd.SGD", "lr": 1}),
        (Login(word="hunter2"), {"word": "<pydantic.types.SecretStr>"}),
        (Talkative(), f"<{__name__}.Talkative>"),
        ([b"abc", 2**64, "caf\udce9"], ["<3 bytes>", "0x10000000000000000", "caf\\udce9"]),
        (torch.__version__, str(torch.__version__)),
    ],
)
def test_values_become_data_that_json_and_a_safe_load_accept(value, expected):
    plain = to_plain(value)
    assert json.dumps(plain) == json.dumps(expected)
    torch.save(plain, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == expected


def test_each_leaf_resolves_alone():
    written = {"a": 1, "b": "${a}", "c": "${nope}", "d": "???", "e": ["${a}", "${no:1}", "???"], "f": "${f}"}
    config = OmegaConf.create({**written, "g": "${h}", "h": {"i": "${..a}"}})
    resolved = {"b": 1, "e": [1, "${no:1}", "???"], "g": {"i": 1}, "h": {"i": 1}}
    assert to_plain(config) == {**written, **resolved}
    assert OmegaConf.is_interpolation(config, "b")


def test_a_cycle_is_cut_but_a_shared_value_is_not():
    shared, node = [1], Node()
    node.child = {"back": node, "twice": [shared, shared]}
    with pytest.warns(LightningKitWarning, match=r"child.back \(it contains itself\)"):
        assert to_plain(node) == {"child": {"back": CUT, "twice": [[1], [1]]}}


def test_a_long_entry_is_cut_and_spares_what_follows():
    with pytest.warns(LightningKitWarning, match="table .*entries.*text .*characters"):
        plain = to_plain({"table": [0] * 10**6, "text": "x" * 10**6, "lr": 0.1})
    assert plain == {"table": [0] * MAX_ITEMS + [CUT], "text": "x" * MAX_TEXT + CUT, "lr": 0.1}


def test_depth_and_exponential_size_are_cut():
    deep = wide = 0
    for _ in range(5000):
        deep = {"a": deep}
    for _ in range(15):
        wide = dict.fromkeys("abcdefghij", wide)
    with pytest.warns(LightningKitWarning, match="levels deep"):
        assert flatten(to_plain(deep)) == {".".join("a" * MAX_DEPTH): CUT}
    with pytest.warns(LightningKitWarning, match="values in all"):
        assert len(flatten(to_plain(wide))) <= MAX_VALUES
