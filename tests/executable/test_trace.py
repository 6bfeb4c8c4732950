import random
import threading
from collections import UserDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.export import Dim

from lightning_kit import (
    CheckpointError,
    ConfigError,
    LightningKitWarning,
    export_executable,
    load_executable,
)
from tests.executable.helpers import Function, exported
from tests.helpers import ROOT, Model, assert_identical, fit, weights

Pair = namedtuple("Pair", ["first", "second"])


@dataclass(frozen=True)
class Scores:
    total: torch.Tensor
    pair: Pair


def test_a_conv_net_is_exported_in_eval_mode_from_one_example_and_left_as_it_was():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2))
    net.to(memory_format=torch.channels_last)(torch.randn(6, 3, 8, 8))
    net[0].eval()
    example = torch.randn(1, 3, 8, 8)
    before, rng = weights(net), torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        export_executable(net, "model.pt2", example)
    assert_identical((weights(net), torch.get_rng_state()), (before, rng))
    assert [layer.training for layer in net] == [False, True, True, True, True]
    for program in (load_executable("model.pt2"), torch.export.load("model.pt2").module()):
        for size in (1, 2, 7):
            x = torch.randn(size, 3, 8, 8)
            torch.testing.assert_close(program(x), net.eval()(x))
            assert not program(x).requires_grad


def test_the_file_holds_neither_the_example_nor_source_paths():
    def choose(x):
        with torch.no_grad():
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    example = torch.full((4, 16), 1234.5)
    program = exported(Function(choose), example)
    assert_identical(program(-example), example.cos())
    content = Path("model.pt2").read_bytes()
    for secret in (example[0, :2].numpy().tobytes(), str(ROOT).encode(), b"site-packages", b'.py"', b".py\\"):
        assert secret not in content


def test_keyword_and_nested_inputs_and_outputs_travel_as_builtin_containers():
    class Batch(UserDict):
        image = property(lambda self: self["image"])

    class Net(nn.Module):
        def forward(self, batch, pair, third, *, weights, scale=1.0):
            total = (batch.image + batch["extra"][0] + pair.second + third) * weights * scale
            return Scores(total, Pair(pair.first, None))

    def arguments(size):
        x = torch.randn(size, 3)
        return {"image": x, "extra": [x + 1]}, (x, x + 2), x + 3

    batch, pair, third = arguments(3)
    # The weights have the size of the example's batch by chance.
    example = {
        "batch": Batch(batch),
        "third": third,
        "pair": Pair(*pair),
        "weights": torch.ones(3),
        "scale": 2.0,
    }
    program = exported(Net(), example)
    batch, pair, third = arguments(5)
    expected = Net()(Batch(batch), Pair(*pair), third, weights=torch.arange(3.0), scale=2.0)
    shuffled = dict(reversed(batch.items()))
    actual = program(shuffled, list(pair), third, scale=2.0, weights=torch.arange(3.0))
    assert_identical(actual, {"total": expected.total, "pair": (pair[0], None)})


def test_a_mapping_of_the_users_own_is_left_as_it_was():
    class Batch(MutableMapping):
        def __init__(self, **parts):
            self.parts = parts

        def __getitem__(self, key):
            return self.parts[key]

        def __setitem__(self, key, value):
            self.parts[key] = value

        def __delitem__(self, key):
            del self.parts[key]

        def __iter__(self):
            return iter(self.parts)

        def __len__(self):
            return len(self.parts)

    x = torch.randn(5, 2)
    batch = Batch(x=x)
    program = exported(Function(lambda batch: -batch.parts["x"]), (batch,))
    assert batch["x"] is x
    assert_identical(program(batch), -x)


def test_scripted_and_traced_parts_stay_in_train_mode():
    class TwoGraphs(torch.fx.GraphModule):
        """Has a graph for each mode, as torchvision's feature extractors do."""

        def train(self, mode=True):
            self.graph = torch.fx.symbolic_trace((lambda x: x + 1) if mode else (lambda x: x - 1)).graph
            return super().train(mode)

    net, x = Function(TwoGraphs(nn.Module(), torch.fx.Graph())), torch.ones(2)
    net.augmentation = torch.jit.script(nn.Dropout())
    program = exported(net.train(), x)
    assert net.augmentation.training
    assert_identical((net(x), program(x)), (x + 1, x - 1))


def test_a_trained_module_that_logs_in_forward_is_exported():
    class Logs(Model):
        def forward(self, x):
            self.log("mean", x.mean(), batch_size=1)
            return super().forward(x)

    model, x = Logs(), torch.randn(3, 128)
    fit(model, max_steps=1)
    torch.testing.assert_close(exported(model, x)(x), Model.forward(model.eval(), x))


def test_variadic_arguments_are_exported():
    class Sum(nn.Module):
        def forward(self, *terms):
            return sum(terms)

    class Product(nn.Module):
        def forward(self, **factors):
            return factors["a"] * factors["b"]

    x, y = torch.randn(2, 2), torch.randn(5, 2)
    assert_identical(exported(Sum(), (x, x))(y, y + 1), y + (y + 1))
    assert_identical(exported(Product(), {"a": x, "b": x})(b=y, a=y + 1), y * (y + 1))


def test_a_hugging_face_causal_lm_takes_any_batch_and_length():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=32, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    example = {"input_ids": torch.randint(50, (1, 6)), "attention_mask": torch.ones(1, 6, dtype=torch.long)}
    shapes = {name: {1: "length"} for name in example}
    with pytest.raises(ConfigError, match=r"Output .* is a DynamicCache.*use_cache = False"):
        export_executable(model, "model.pt2", example, dynamic_shapes=shapes)
    model.config.use_cache = False
    program = exported(model, example, dynamic_shapes=shapes)
    for shape in [(1, 1), (4, 20)]:
        # The example had no padding, which must not have been built in.
        call = {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape, dtype=torch.long)}
        call["attention_mask"][1:, 3:9] = 0
        output = program(**call)
        assert type(output) is dict
        torch.testing.assert_close(output["logits"], model.eval()(**call).logits)
    assert b"site-packages" not in Path("model.pt2").read_bytes()


def test_attention_with_padding_and_a_recurrent_layer_are_exported():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
            self.lstm = nn.LSTM(8, 4, batch_first=True)

        def forward(self, x, padding):
            return self.lstm(self.encoder(x, src_key_padding_mask=padding))[0]

    net, x, padding = Net(), torch.randn(4, 3, 8), torch.tensor([[False, False, True]] * 4)
    program = exported(net, (x[:2], padding[:2]))
    torch.testing.assert_close(program(x, padding), net.eval()(x, padding))


def test_hooks_closures_and_state_of_the_model_act_on_the_copy_alone():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()
            self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
            self.norm = nn.BatchNorm1d(3)
            self.features = []
            self.register_buffer("calls", torch.zeros(()))
            self.layer.register_forward_hook(
                lambda _, args, output: self.features.append(output) or 2 * output
            )
            self.run = lambda x: self.norm(self.layer(x))

        def forward(self, x):
            self.calls += 1
            return self.run(x) + self.calls

    net, x = Net(), torch.randn(4, 3)
    net(x)
    before = weights(net)
    program = exported(net, x)
    assert_identical(weights(net), before)
    assert len(net.features) == 1
    torch.testing.assert_close(program(x), net.eval()(x))


@pytest.mark.parametrize(
    "shapes",
    [
        OmegaConf.create({"x": {"-1": "width"}}),
        [[Dim.AUTO, "width"]],
        ({1: Dim("width")},),
    ],
)
def test_dynamic_shapes_add_to_the_batch(shapes):
    program = exported(Function(lambda x: x.cumsum(1)), torch.ones(2, 1), dynamic_shapes=shapes)
    assert program.metadata["inputs"]["x"]["shape"][1] == "width"
    x = torch.randn(5, 9)
    assert_identical(program(x), x.cumsum(1))


def test_limits_and_rules_on_sizes_are_enforced():
    limited = exported(nn.Tanh(), torch.ones(6, 4), dynamic_shapes=[{0: Dim("rows", min=4, max=8)}])
    for size, message in [(3, "rows must be at least 4"), (9, "rows must be at most 8")]:
        with pytest.raises(ConfigError, match=message):
            limited(torch.ones(size, 4))
    even = exported(
        Function(lambda x: -x if x.shape[1] % 2 else x), torch.ones(2, 4), dynamic_shapes=[{1: 2 * Dim("n")}]
    )
    assert_identical(even(torch.ones(3, 8)), torch.ones(3, 8))
    with pytest.raises(ConfigError, match=r"not exported for inputs of these sizes.*x.size"):
        even(torch.ones(3, 5))


@pytest.mark.parametrize(
    ("function", "wrong_size"),
    [(lambda x: -x if x.shape[0] == 1 else x, 1), (lambda x: -x if x.shape[0] % 3 else x, 4)],
)
def test_a_branch_on_the_batch_size_is_never_silently_wrong(function, wrong_size):
    with pytest.warns(LightningKitWarning, match="refuse calls in which batch is 1"):
        program = exported(Function(function), torch.ones(6, 2))
    assert_identical(program(torch.ones(9, 2)), torch.ones(9, 2))
    with pytest.raises(ConfigError):
        program(torch.ones(wrong_size, 2))


def test_a_fixed_batch_is_refused_until_it_is_asked_for():
    module, x = Function(lambda x: x / len(x)), torch.ones(4, 2)
    with pytest.raises(ConfigError, match=r"Dimension 0 of input x cannot vary.*\{'x': \{0: None\}\}"):
        export_executable(module, "model.pt2", x)
    assert_identical(exported(module, x, dynamic_shapes={"x": {0: None}})(x), x / 4)


def test_an_example_that_cannot_be_cut_is_checked_whole():
    class Graph(nn.Module):
        def forward(self, nodes, edges):
            return nodes[edges[0]] - nodes[edges[1]]

    nodes, edges = torch.randn(9, 2), torch.tensor([[8, 1, 2], [0, 7, 3]])
    with pytest.warns(LightningKitWarning, match="batch is 1"):
        program = exported(Graph(), (nodes, edges))
    assert_identical(program(nodes.repeat(2, 1), edges), Graph()(nodes, edges))


@pytest.mark.parametrize(
    ("function", "inputs", "shapes", "error", "message"),
    [
        (lambda x: x + random.random(), torch.ones(2), None, CheckpointError, "differs from"),
        (lambda x: x if x.sum() else -x, torch.ones(2), None, ConfigError, "cannot trace"),
        (
            lambda x: torch.distributions.Normal(x, 1, False),
            torch.ones(2),
            None,
            ConfigError,
            "Output is a Normal",
        ),
        (abs, torch.ones(2).numpy(), None, ConfigError, "Input x is a ndarray"),
        (abs, "text", None, ConfigError, "no tensor"),
        (abs, torch.ones(0, 2), None, ConfigError, "Input x is empty"),
        (abs, {"y": torch.ones(2)}, None, ConfigError, "cannot trace"),
        (abs, torch.ones(2), {"xx": {0: "n"}}, ConfigError, "Did you mean 'x'"),
        (abs, torch.ones(2), {"x": {1: "n"}}, ConfigError, r"dimensions of shape \[2\]"),
        (abs, torch.ones(2), "auto", ConfigError, "must be a mapping or a list"),
    ],
)
def test_a_failed_export_says_why_and_replaces_nothing(function, inputs, shapes, error, message):
    Path("model.pt2").write_text("old")
    with pytest.raises(error, match=message):
        export_executable(Function(function), "model.pt2", inputs, dynamic_shapes=shapes)
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_a_layer_that_is_reached_past_the_copy_is_refused_and_not_run():
    holder = SimpleNamespace(norm=nn.BatchNorm1d(2))
    net = Function(lambda x: holder.norm(x))
    net.norm = holder.norm
    with pytest.raises(ConfigError, match="calls norm through a global or an object"):
        export_executable(net, "model.pt2", torch.randn(4, 2))
    assert net.norm.num_batches_tracked == 0
    assert net(torch.randn(4, 2)).shape == (4, 2)


def test_a_url_is_written_and_read():
    export_executable(nn.Tanh(), "memory://exports/model.pt2", torch.ones(2))
    assert_identical(load_executable("memory://exports/model.pt2")(torch.ones(3)), torch.ones(3).tanh())
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        export_executable(nn.Tanh(), "missing/model.pt2", torch.ones(2))


@pytest.mark.gpu
def test_a_module_on_a_gpu_gives_a_file_for_any_device():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.arange(2, device=x.device)

    net, x = Net(3, 2).cuda(), torch.randn(4, 3, device="cuda")
    on_cpu = exported(net, x)
    assert net.weight.is_cuda
    torch.testing.assert_close(on_cpu(x.cpu()), net(x).cpu())
    torch.testing.assert_close(load_executable("model.pt2", device="cuda")(x), net(x))
