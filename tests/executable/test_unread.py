"""An executable holds nothing that its program does not read."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_kit import ConfigError, ExecutableMetadataCallback, load_executable
from tests.executable.helpers import Function, exported, unpacked
from tests.helpers import Model, assert_identical, fit, make_trainer

X = torch.randn(8, 128, generator=torch.Generator().manual_seed(3))
TEXT, NUMBER = "Jane Roe's scan", 730418265


def is_stored(tensor):
    return tensor.detach().numpy().tobytes() in unpacked()


def test_tensors_on_which_no_result_depends_are_left_out():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.unused, self.discarded = (nn.Linear(4, 4) for _ in range(3))
            self.tied = nn.Linear(4, 4)
            self.tied.weight = self.layer.weight
            for name in ("queue", "replay", "bank"):
                self.register_buffer(name, torch.randn(6, 4), persistent=name != "replay")
            self.samples = torch.randn(6, 4)

        def forward(self, x):
            features = self.tied(x).to(self.queue)
            with torch.no_grad():
                self.replay[0] = features.mean(0)
                self.bank.mul_(0.9).add_(features.mean(0))
            self.discarded(features @ self.samples.float().T[:, :4])
            return features

    net, x = Net(), torch.randn(3, 4)
    program = exported(net, x)
    private = [net.queue, net.replay[1:], net.bank, net.samples, net.unused.weight, net.discarded.weight]
    assert [is_stored(each) for each in private] == [False] * 6
    assert_identical(program(x), net(x))
    assert_identical(torch.export.load("model.pt2").module()(x), net(x))


def test_a_tensor_that_reaches_a_result_through_a_write_stays():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("offset", "step", "total"):
                self.register_buffer(name, torch.randn(4))

        def forward(self, x):
            result = x + self.total
            result[:, :2].add_(self.offset[:2])
            self.total.add_(self.step)  # Only the next call shows it.
            return result

    net, x = Net(), torch.randn(3, 4)
    program = exported(net, x)
    assert_identical([program(x) for _ in range(3)], [net(x) for _ in range(3)])


def test_a_constant_is_stored_without_the_data_that_it_is_a_view_of():
    shared = SimpleNamespace(reference=X[0])
    assert_identical(exported(Function(lambda x: x - shared.reference), X)(X), X - X[0])
    assert (is_stored(X[0]), is_stored(X[1])) == (True, False)


def test_plain_inputs_are_stored_only_where_they_are_read():
    class Net(nn.Module):
        def forward(self, batch, author, scale):
            return batch["x"] * scale if isinstance(author, str) else -batch["x"]

    batch = {"x": X, "captions": [TEXT] * 8, "meta": {"id": NUMBER}}
    program = exported(Net(), (batch, TEXT, 2.5))
    assert TEXT[:8].encode() not in unpacked()
    assert str(NUMBER).encode() not in unpacked()
    assert repr(program).endswith("captions: any list, meta: any dict}, author: any str, scale: 2.5)")
    other = {"x": X[:2], "captions": ("a", "b"), "meta": {}}
    assert_identical(program(other, "anyone", 2.5), X[:2] * 2.5)
    with pytest.raises(ConfigError, match="author must be any str, but it is of type NoneType"):
        program(other, None, 2.5)
    plain = torch.export.load("model.pt2").module()
    assert_identical(plain({"x": X, "captions": None, "meta": None}, None, 2.5), X * 2.5)


def length_if_any(value):
    with suppress(TypeError):
        return len(value) > 9
    return False


@pytest.mark.parametrize(
    "use",
    [
        lambda mode: mode == "fast",
        lambda mode: mode != "slow",
        lambda mode: mode in {"fast"},
        lambda mode: not mode,
        lambda mode: f"{mode}" == "fast",
        lambda mode: mode.startswith("f"),
        lambda mode: mode < "g",
        length_if_any,
    ],
)
def test_a_value_that_could_change_the_result_is_built_in(use):
    net = Function(lambda batch: -batch["x"] if use(batch["mode"]) else batch["x"] + 1)
    program = exported(net, ({"x": X, "mode": "slow"},))
    with pytest.raises(ConfigError, match="must be 'slow'"):
        program({"x": X, "mode": "fast"})


class Captioned(Model):
    def forward(self, x, captions):
        return super().forward(x)

    def loss(self, batch):
        return self(batch["x"], batch["caption"]).square().mean()


class ReadsCaptions(Captioned):
    def forward(self, x, captions):
        return super().forward(x * len(captions[0]), captions)


class ReadsOneCaption(ReadsCaptions):
    def loss(self, batch):
        return self(batch["x"], batch["caption"][0].upper()).square().mean()


def fit_on_captions(model):
    samples = DataLoader([{"x": x, "caption": TEXT} for x in X], batch_size=4)
    make_trainer(ExecutableMetadataCallback(export_path="model.pt2"), max_epochs=1).fit(model, samples)


def test_the_first_batchs_text_stays_out():
    fit_on_captions(model := Captioned())
    assert TEXT[:8].encode() not in unpacked()
    torch.testing.assert_close(load_executable("model.pt2")(X, ["other"] * 8), model.eval()(X, None))


@pytest.mark.parametrize("kind", [ReadsCaptions, ReadsOneCaption])
def test_a_batchs_text_that_is_read_is_refused_until_the_user_chooses_it(kind):
    with pytest.raises(ConfigError, match=r"reads the input captions.*example_input_array"):
        fit_on_captions(kind())
    model = kind()
    model.example_input_array = (X, ["chosen"])
    fit_on_captions(model)
    torch.testing.assert_close(load_executable("model.pt2")(X, ["chosen"]), model.eval()(X, ["chosen"]))


def test_a_setting_beside_a_batch_of_tensors_is_built_in():
    class Scaled(Model):
        def forward(self, x, scale):
            return super().forward(x) * scale

        def loss(self, batch):
            return self(batch, scale=0.5).square().mean()

    model = Scaled()
    make_trainer(ExecutableMetadataCallback(export_path="model.pt2")).fit(model, DataLoader(X, batch_size=4))
    torch.testing.assert_close(load_executable("model.pt2")(X, 0.5), model.eval()(X, 0.5))


def test_a_value_whose_type_alone_is_looked_at_is_built_in():
    class Net(nn.Module):
        def forward(self, x, scale):
            return x * scale if type(scale) is float else x.clone()

    program = exported(Net(), (X, 1.0))
    with pytest.raises(ConfigError, match="an export fixes plain values"):
        program(X, 3.0)


def test_a_tuple_beside_a_batch_of_tensors_is_a_setting():
    class Shaped(Model):
        def forward(self, x, size):
            return super().forward(x).view(-1, *size)

        def loss(self, batch):
            return self(batch[0], size=(1, 2)).square().mean()

    fit(Shaped(), ExecutableMetadataCallback(export_path="model.pt2"))
    assert load_executable("model.pt2")(X, size=(1, 2)).shape == (8, 1, 2)
