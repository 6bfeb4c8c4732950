"""`lightning-kit export CHECKPOINT model.pt2 --model ...`."""

import functools
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_kit as kit
from tests.cli.folders import mark_nonfinite, run
from tests.executable.helpers import unpacked
from tests.helpers import Model, fit
from tests.versions import needs

pytestmark = needs("torch", "2.9")

X = torch.randn(5, 128, generator=torch.Generator().manual_seed(2))


class Scaled(Model):
    """Its output depends on a hyperparameter, which no weight holds."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.save_hyperparameters()

    def forward(self, x):
        return self.hparams.scale * super().forward(x)


class Unsaved(Scaled):
    def __init__(self, width, scale=1.0, offset=0.0):
        super().__init__(scale)
        self.head.example_input_array = torch.zeros(1, width)


class Configured(Model):
    def __init__(self, optimizer):
        super().__init__()
        self.save_hyperparameters()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)
        self.example_input_array = {"ids": torch.tensor([[1, 2, 3]])}

    def forward(self, ids):
        return self.table(ids)


def export(path="last.ckpt", options="", model="Scaled", code=0):
    return run(f"export {path} model.pt2 --model {__name__}:{model} {options}", code)


def assert_exported(model, weights, x=X):
    program = kit.load_executable("model.pt2")
    torch.testing.assert_close(program(x), model.eval()(x))
    assert (program.metadata["weights"], program.metadata["purpose"]) == (weights, "inference")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("trained"), Scaled(3.0)
    posthoc = kit.PostHocEMACallback(snapshot_every_n_steps=1, dirpath=folder / "posthoc")
    callbacks = kit.EMACallback(0.8), kit.TrainableOnlyCheckpoint(), kit.ExecutableMetadataCallback(), posthoc
    fit(model, *callbacks, max_epochs=1).save_checkpoint(folder / "first.ckpt")
    fit(model, *callbacks, ckpt_path=folder / "first.ckpt").save_checkpoint(folder / "last.ckpt")
    return folder, model


@pytest.fixture(autouse=True)
def model(trained, isolated):
    shutil.copytree(trained[0], ".", dirs_exist_ok=True)
    return trained[1]


def test_the_chosen_weights_are_exported_with_the_recorded_inputs(model):
    for options, weights in ("", "ema"), ("--weights training", "training"):  # One replaces the other.
        export(options=options)
        with kit.use_weights(model, weights):
            assert_exported(model, weights)
    record = kit.read_metadata("model.pt2")
    assert (record["step"], record["inputs"]["x"]["shape"], record["machine"]) == (8, ["batch", 128], {})
    assert str(Path.cwd()).encode() not in unpacked()
    assert f'"{socket.gethostname()}"'.encode() not in unpacked()


def test_a_mean_a_selection_and_a_posthoc_average_are_named_in_the_record():
    run("average first.ckpt last.ckpt --out mean.ckpt")
    run("posthoc posthoc wide.ckpt --sigma-rel 0.08")
    selected = torch.load("mean.ckpt")
    selected["lightning_kit"]["averages"]["evaluated"] = "selected"
    selected["lightning_kit"]["selected"] = {"name": "mean of the last 2", "score": 0.5}
    torch.save(selected, "selected.ckpt")
    for path, weights in {
        "mean.ckpt": "mean of 2 checkpoints: ema",
        "wide.ckpt": "posthoc, sigma_rel=0.08",
        "selected.ckpt": "selected: mean of the last 2",
    }.items():
        export(path)
        assert_exported(kit.load_from_checkpoint(Scaled, path), weights)
    assert kit.read_metadata("wide.ckpt")["machine"] == {}


def test_a_pickled_argument_points_to_the_flag_that_builds_it():
    model = Configured(functools.partial(torch.optim.SGD, lr=0.1))
    fit(model, kit.ExecutableMetadataCallback(), max_epochs=1).save_checkpoint("objects.ckpt")
    assert "--trusted builds" in export("objects.ckpt", model="Configured", code=2)
    export("objects.ckpt", "--trusted", model="Configured")
    assert_exported(model, "training")


def test_what_is_missing_is_asked_for_by_name(model):
    printed = export(model="Unsaved", code=2)
    assert "cannot supply width" in printed
    assert "--init-args" in printed
    assert "--trusted" not in printed
    assert "Set self.head.example_input_array" in export(options="--submodule head", code=2)
    fit(Scaled(), max_epochs=1).save_checkpoint("plain.ckpt")
    assert "records no inputs" in export("plain.ckpt", code=2)
    assert not Path("model.pt2").exists()


@pytest.mark.filterwarnings("default::lightning_kit.errors.LightningKitWarning")
def test_a_submodule_has_its_own_example_and_a_default_that_is_used_is_named(model):
    printed = export(model="Unsaved", options="""--submodule head --init-args '{"width": 256}'""")
    assert "does not record offset, so" in printed
    assert_exported(model.head, "ema", torch.randn(3, 256))
    assert kit.read_metadata("model.pt2")["submodule"] == "head"


def test_the_inputs_of_a_part_are_not_taken_for_those_of_the_whole():
    callback = kit.ExecutableMetadataCallback(export_module="head")
    fit(model := Scaled(), callback, max_epochs=1).save_checkpoint("part.ckpt")
    assert "pass --submodule head" in export("part.ckpt", code=2)
    export("part.ckpt", "--submodule head")
    assert_exported(model.head, "training", torch.randn(3, 256))


def test_a_run_in_true_half_precision_is_exported_as_its_class_builds_it():
    callback = kit.ExecutableMetadataCallback()
    fit(model := Scaled(), callback, max_epochs=1, precision="bf16-true").save_checkpoint("half.ckpt")
    export("half.ckpt")
    assert_exported(model.float(), "training")


def test_a_plain_loops_file_with_a_free_length():
    kit.save_model_checkpoint(model := Tagger(), "tagger.pt")
    export("tagger.pt", """--dynamic-shapes '{"ids": {"1": "length"}}'""", "Tagger")
    assert_exported(model, "training", torch.randint(9, (2, 7)))


def test_a_class_that_only_the_file_names_is_imported_only_when_trusted(model):
    Path("from_the_file.py").write_text(f"from {__name__} import Scaled\nopen('ran', 'w').close()")
    checkpoint = torch.load("last.ckpt")
    checkpoint["lightning_kit"]["metadata"]["model"] = "from_the_file.Scaled"
    torch.save(checkpoint, "last.ckpt")
    search_path = list(sys.path)
    assert "It was saved from from_the_file:Scaled" in run("export last.ckpt model.pt2", code=2)
    export()
    assert not Path("ran").exists()
    run("export last.ckpt model.pt2 --trusted")
    del sys.modules["from_the_file"]
    assert Path("ran").exists()
    assert sys.path == search_path
    assert_exported(model, "ema")


def test_another_file_is_replaced_only_on_request(model):
    Path("model.pt2").write_text("somebody's")
    assert "--overwrite" in export(code=2)
    assert Path("model.pt2").read_text() == "somebody's"
    export(options="--overwrite")
    assert_exported(model, "ema")


def test_weights_that_are_not_finite_are_refused():
    fit(Scaled(), kit.ExecutableMetadataCallback(), max_epochs=1).save_checkpoint("bad.ckpt")
    mark_nonfinite("bad.ckpt")
    assert "--allow-nonfinite" in export("bad.ckpt", code=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("last.ckpt model.pt2 --model nowhere:Net", "nowhere:Net cannot be imported"),
        ("last.ckpt model.pt2 --model os:getcwd", "no subclass of nn.Module"),
        ("last.ckpt model.pt2 --init-args [1]", "no JSON object"),
        ("last.ckpt model.safetensors --model a:B", "--model is only for"),
        (f"last.ckpt model.pt2 --model {__name__}:Scaled --submodule haed", "--submodule='haed' is no part"),
        ("other.pt2 model.pt2", "only to .onnx"),
        (f"last.ckpt model.pt2 --model {__name__}:Scaled --weights slow", "no weights called 'slow'"),
    ],
)
def test_wrong_arguments(arguments, message):
    assert message in run(f"export {arguments}", code=2)
    assert not list(Path().glob("model*"))


class Lenient(Scaled):
    def __init__(self, scale, trains):
        super().__init__(scale)
        self.strict_loading = False
        self.tied = self.head
        self.added = nn.Linear(2, 2).requires_grad_(trains)
        self.head.example_input_array = torch.zeros(2, 256)


def test_a_lenient_class_exports_no_untrained_weights(model):
    printed = export(model="Lenient", options="""--init-args '{"trains": true}'""", code=1)
    assert "lacks the trainable added.weight, added.bias, which" in printed
    assert not Path("model.pt2").exists()


@pytest.mark.filterwarnings("default::lightning_kit.errors.LightningKitWarning")
def test_what_else_a_lenient_class_lacks_is_named_if_it_is_exported(model):
    printed = export(model="Lenient", options="""--init-args '{"trains": false}'""")
    assert "lacks added.weight, added.bias, so" in printed
    assert_exported(model, "ema")
    assert "lacks" not in export(
        model="Lenient", options="""--submodule head --init-args '{"trains": true}'"""
    )
    assert_exported(model.head, "ema", torch.randn(3, 256))


class Child(Unsaved):
    def __init__(self, **kwargs):
        super().__init__(256, **kwargs)


@pytest.mark.filterwarnings("default::lightning_kit.errors.LightningKitWarning")
def test_a_default_behind_kwargs_is_named(model):
    assert "does not record offset, so" in export(model="Child")
    assert_exported(model, "ema")


class Late(Scaled):
    def setup(self, stage):
        self.late = nn.Linear(2, 2)


def test_layers_of_setup_are_asked_for_in_configure_model():
    fit(Late(), max_epochs=1).save_checkpoint("late.ckpt")
    printed = export("late.ckpt", model="Late", code=1)
    assert "configure_model" in printed
    assert "strict_loading" not in printed
    with pytest.raises(kit.CheckpointError, match=r"lacks late\.weight.*configure_model"):
        kit.load_from_checkpoint(Late, "late.ckpt")
    assert "setup" not in export("late.ckpt", code=1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise RuntimeError('no data')", "its module raised RuntimeError: no data"),
        ("raise SystemExit(2)", "its module raised SystemExit: 2"),
        ("int('a')", "cannot be imported: ValueError"),
        ("class Net(torch.nn.Module):\n    def __init__(self): 1 / 0", "cannot be built: ZeroDivisionError"),
    ],
)
def test_an_error_in_the_users_code_is_told_with_its_line(source, message):
    Path("failing.py").write_text(f"import torch\n{source}")
    printed = run("export last.ckpt model.pt2 --model failing:Net", code=2)
    sys.modules.pop("failing", None)
    assert message in printed
    assert f"failing.py:{1 + len(source.splitlines())}" in printed


def test_the_working_folder_is_first_only_while_the_class_is_built(monkeypatch):
    places = []
    for method in ("__init__", "on_load_checkpoint"):
        original = getattr(Scaled, method)

        @functools.wraps(original)
        def noting(*args, original=original, **kwargs):
            places.append([at for at in (0, -1) if sys.path[at] == str(Path.cwd())])
            original(*args, **kwargs)

        monkeypatch.setattr(Scaled, method, noting)
    export()
    assert places == [[0, -1], [-1]]
