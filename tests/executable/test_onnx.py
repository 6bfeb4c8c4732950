"""ONNX wherever a `.pt2` file works. `nox -s serving` has the packages."""

import json
import os
import shutil
import stat
from pathlib import Path

import fsspec
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

import lightning_kit as kit
from lightning_kit.executable.tracing import to_onnx
from tests.cli.folders import run
from tests.executable.helpers import Function
from tests.helpers import ROOT, Model, assert_identical, fit, loader, make_trainer, weights
from tests.versions import needs

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = needs("torch", "2.9")

X = torch.randn(5, 128, generator=torch.Generator().manual_seed(2))
LENGTH = {"x": {1: "length"}}


def exported(module, inputs, path="model.onnx", **options):
    kit.export_executable(module, path, inputs, **options)
    return kit.load_executable(path)


def interface(path="model.onnx"):
    session = onnxruntime.InferenceSession(path)
    return {each.name: each.shape for each in (*session.get_inputs(), *session.get_outputs())}


def test_a_fit_exports_the_evaluated_weights_and_trains_as_it_would():
    callback = kit.ExecutableMetadataCallback(export_path="out/model.onnx")
    fit(model := Model(), kit.EMACallback(0.8), kit.TrainableOnlyCheckpoint(), callback)
    program = kit.load_executable("out/model.onnx")
    torch.testing.assert_close(program(x=X), model.eval()(X))
    assert (program.metadata["weights"], program.metadata["step"]) == ("ema", 8)
    assert interface("out/model.onnx") == {"x": ["batch", 128], "output": ["batch", 2]}
    assert os.listdir("out") == ["model.onnx"]
    with pytest.raises(kit.ConfigError, match=r"Input x must be float32\[batch, 128\]"):
        program(X.double())
    fit(alone := Model())
    with kit.use_weights(model, "training"):
        assert_identical(weights(model), weights(alone))

    onnx.checker.check_model("out/model.onnx", full_check=True)
    metadata = onnxruntime.InferenceSession("out/model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["lightning_kit"]) == kit.read_metadata("out/model.onnx") == program.metadata
    content = Path("out/model.onnx").read_bytes()
    for private in (ROOT, Path.cwd(), Path(torch.__file__).parent, "helpers.py", "stack_trace"):
        assert str(private).encode() not in content


def test_the_best_weights_of_a_part_are_exported():
    saver = ModelCheckpoint("run", monitor="val_loss", mode="max")
    options = {"export_path": "model.onnx", "export_best": True, "export_module": "head"}
    fit(Model(), kit.EMACallback(0.8), saver, kit.ExecutableMetadataCallback(**options))
    kit.load_weights(best := Model(), saver.best_model_path)
    program, x = kit.load_executable("model.onnx"), torch.randn(3, 256)
    torch.testing.assert_close(program(x), best.head.eval()(x))
    assert [program.metadata[key] for key in ("step", "weights", "submodule")] == [4, "ema", "head"]


def test_an_operator_that_onnx_lacks_is_named_after_the_first_batch():
    class Unusual(Model):
        def forward(self, x):
            return super().forward(x).cummax(1).values

    trainer = make_trainer(kit.ExecutableMetadataCallback(export_path="model.onnx"))
    with pytest.raises(kit.ConfigError, match=r"ONNX lacks the operator aten\.cummax"):
        trainer.fit(Unusual(), loader())
    assert (trainer.global_step, os.listdir()) == (1, [])


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.output = nn.Linear(3, 3)  # Its tensors have the names that two results get.

    def forward(self, x, extra, caption, scale, *, mask):
        y = scale * self.output(x) + extra["ids"][0][..., None] * mask[..., None]
        return {"weight": y, "bias": y.sum(1), "again": [y, x], "nothing": None}


def nested_call(batch, length):
    ids = torch.randint(5, (batch, length))
    x = torch.randn(batch, length, 3)
    return {"x": x, "extra": {"ids": [ids]}, "caption": "private words", "scale": 2.0, "mask": ids > 1}


@pytest.mark.parametrize("through_pt2", [False, True])
def test_containers_keep_their_form_and_tensors_their_names(through_pt2):
    free = {name: {1: "length"} for name in ("x", "extra.ids.0", "mask")}
    model, path = Nested(), "model.pt2" if through_pt2 else "model.onnx"
    kit.export_executable(model, path, nested_call(2, 5), dynamic_shapes=free)
    if through_pt2:
        run("export model.pt2 model.onnx")
        assert "--weights needs a checkpoint" in run("export model.pt2 model.onnx --weights ema", code=2)
    program = kit.load_executable("model.onnx")
    for sizes in (1, 1), (7, 11):
        call = nested_call(*sizes) | {"caption": "others"}
        torch.testing.assert_close(program(**call), model(**call))
    sequence = ["batch", "length", 3]
    assert interface() == {
        **dict.fromkeys(["x", "output.weight", "output.again.0", "output.again.1"], sequence),
        **dict.fromkeys(["extra.ids.0", "mask"], sequence[:2]),
        "output.bias": ["batch", 3],
    }
    assert b"private words" not in Path("model.onnx").read_bytes()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_keeps_its_free_length(kind):
    model = nn.Sequential(kind(4, 6, batch_first=True))
    program = exported(model, torch.randn(2, 5, 4), dynamic_shapes={"input": {1: "length"}})
    x = torch.randn(3, 11, 4)
    torch.testing.assert_close(program(x), model(x))
    assert interface()["output.0"] == ["batch", "length", 6]


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: x + torch.randn_like(x), kit.CheckpointError, "random numbers"),
        (lambda x: 2 * x if x.shape[1] % 16 else x, kit.CheckpointError, "Where length is 16"),
        (lambda x: (x, x.shape[0]), kit.ConfigError, r"only tensors, and output\.1"),
        (torch.fft.rfft, kit.ConfigError, "no complex tensors, such as output"),
        (lambda x: x.bfloat16() @ x.bfloat16().T, kit.ConfigError, "ONNX Runtime cannot open"),
    ],
)
def test_what_would_be_wrong_replaces_nothing(function, kind, message):
    Path("model.onnx").write_text("earlier")
    with pytest.raises(kind, match=message):
        exported(Function(function), torch.randn(4, 6), dynamic_shapes=LENGTH)
    assert (os.listdir(), Path("model.onnx").read_text()) == (["model.onnx"], "earlier")


def test_a_translation_that_holds_only_at_the_examples_length_is_refused():
    with pytest.raises(kit.CheckpointError, match="Where length is"):
        exported(
            nn.RNN(4, 6, batch_first=True), torch.randn(2, 3, 4), dynamic_shapes={"input": {1: "length"}}
        )


def test_a_limit_that_only_the_kit_checks_is_told():
    model = Function(lambda x: 2 * x if x.shape[1] > 4 else x)
    with pytest.warns(kit.LightningKitWarning, match="holds only if length >= 5. ONNX Runtime does not"):
        program = exported(model, torch.randn(4, 6), dynamic_shapes=LENGTH)
    with pytest.raises(kit.ConfigError, match="length must be at least 5"):
        program(torch.randn(4, 3))


@pytest.mark.filterwarnings("default::lightning_kit.errors.LightningKitWarning")
def test_the_conditions_of_a_pt2_file_are_told():
    model = Function(lambda x: 2 * x if x.shape[1] % 16 else x)
    kit.export_executable(model, "model.pt2", torch.randn(4, 6), dynamic_shapes=LENGTH)
    assert "holds only if x.size()[1] % 16 != 0" in run("export model.pt2 model.onnx")


def test_a_released_file_runs_on_the_cpu_alone():
    path = ROOT / "tests/fixtures/onnx1/model.onnx"
    assert kit.load_executable(path, on_mismatch="ignore")(torch.ones(1, 64)).tolist() == [[33.0, 33.0]]
    with pytest.raises(kit.ConfigError, match="runs ONNX on the CPU"):
        kit.load_executable(path, device="meta")


def test_the_command_replaces_only_an_export_that_is_as_it_was_written():
    kit.export_executable(nn.Linear(2, 2), "model.pt2", torch.ones(1, 2))
    run("export model.pt2 model.onnx")
    run("export model.pt2 model.onnx")
    theirs = onnx.load("model.onnx")
    theirs.metadata_props.add(key="quantised", value="yes")
    onnx.save(theirs, "model.onnx")
    assert "another tool has changed it" in run("verify model.onnx", code=1)
    assert "--overwrite" in run("export model.pt2 model.onnx", code=2)


def constant(value):
    layer = nn.Linear(128, 2, bias=False)
    nn.init.constant_(layer.weight, value / 128)
    return layer


def value_of(path):
    return kit.load_executable(path)(torch.ones(1, 128))[0, 0].item()


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(to_onnx, "_LARGEST_INSIDE", 0)


def test_a_kill_at_any_moment_leaves_a_pair_that_belongs_together(as_if_large, monkeypatch):
    os.mkdir("out")
    exported(constant(1), X, "out/model.onnx")
    moments = []

    def with_copies(change):
        def call(*args, **kwargs):
            moments.append(shutil.copytree("out", f"before-{len(moments)}"))
            change(*args, **kwargs)
            moments.append(shutil.copytree("out", f"after-{len(moments)}"))

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "remove"):
            patch.setattr(os, name, with_copies(getattr(os, name)))
        kit.export_executable(constant(2), "out/model.onnx", X)
    values = [value_of(f"{folder}/model.onnx") for folder in moments]
    assert (values == sorted(values), set(values)) == (True, {1, 2})

    # The next export clears up after the kill, here the one just before the model's rename.
    killed = moments[values.index(2) - 1]
    assert len(list(Path(killed).glob("*.data"))) == 2
    kit.export_executable(constant(3), f"{killed}/model.onnx", X)
    assert len(os.listdir(killed)) == len(os.listdir("out")) == 2


def test_a_data_file_stays_while_a_model_names_it_and_is_as_private(as_if_large, monkeypatch):
    exported(constant(1), X)
    shutil.copy("model.onnx", "kept.onnx")
    Path("model.onnx.data").write_text("another exporter's")
    os.chmod("model.onnx", 0o640)
    before = set(Path().iterdir())
    exported(constant(2), X)
    (new,) = set(Path().iterdir()) - before
    assert stat.S_IMODE(new.stat().st_mode) == 0o640
    assert (value_of("kept.onnx"), value_of("model.onnx")) == (1, 2)

    with pytest.raises(kit.CheckpointError, match="differs"):
        exported(nn.Sequential(constant(3), Function(torch.rand_like)), X)
    assert set(Path().iterdir()) == {*before, new}
    monkeypatch.setattr(to_onnx, "_LARGEST_INSIDE", 2**30)
    exported(constant(4), X)
    assert set(Path().iterdir()) == before


def test_a_fit_writes_a_pair_to_a_url(as_if_large):
    filesystem = fsspec.filesystem("memory")
    kit.export_executable(constant(1), "memory://pairs/model.onnx", X)
    fit(model := Model(), kit.ExecutableMetadataCallback(export_path="memory://pairs/model.onnx"))
    torch.testing.assert_close(kit.load_executable("memory://pairs/model.onnx")(X), model.eval()(X))
    assert (len(filesystem.ls("pairs")), os.listdir()) == (2, [])


def test_a_copy_of_any_name_keeps_its_weights_and_a_link_finds_them(as_if_large):
    os.makedirs("v1/folder")
    os.mkfifo("v1/pipe")  # To open it would block.
    Path("v1/notes.txt").write_text("no model")
    exported(constant(1), X, "v1/model.onnx")
    shutil.copy("v1/model.onnx", "v1/model.bak")
    for value in (2, 3):
        exported(constant(value), X, "v1/model.onnx")
    assert len(list(Path("v1").glob("*.data"))) == 2
    os.symlink("v1/model.bak", "first.onnx")
    os.symlink("v1/model.onnx", "latest.onnx")
    assert (value_of("first.onnx"), value_of("latest.onnx")) == (1, 3)


class Padded(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.words = nn.Embedding(9, 4, padding_idx=0)
        self.kinds = nn.Embedding(1, 4)  # It takes nothing but zeros.
        self.function = function

    def forward(self, kinds, x):
        return self.function(self.words(x)) + self.kinds(kinds)


def test_an_example_of_padding_hides_no_difference():
    zeros = torch.zeros(2, 1, dtype=torch.long), torch.zeros(2, 6, dtype=torch.long)
    for function, message in (
        (lambda x: x * torch.randn_like(x), "With ones for integers"),
        (lambda x: 2 * x if x.shape[1] % 16 else x, "Where length is 16"),
    ):
        with pytest.raises(kit.CheckpointError, match=message):
            exported(Padded(function), zeros, dynamic_shapes=LENGTH)
    program = exported(model := Padded(torch.sin), zeros, dynamic_shapes=LENGTH)
    call = zeros[0], torch.randint(9, (2, 5))
    torch.testing.assert_close(program(*call), model(*call))
