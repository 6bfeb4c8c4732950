"""Reading other libraries' averages: the right tensors, or a refusal."""

import json
import shutil

import ema_pytorch
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch_ema import ExponentialMovingAverage

from lightning_kit import (
    CheckpointError,
    ConfigError,
    LightningKitWarning,
    export_weights,
    import_checkpoint,
    load_weights,
    read_metadata,
)
from lightning_kit.cli import main
from tests.averaging import averaged
from tests.helpers import assert_identical, weights
from tests.others import Plain, floats, holding, source_file, train
from tests.versions import EMAWeightAveraging


def with_ema_pytorch():
    return holding(
        lambda m: ema_pytorch.EMA(m.net, update_after_step=0, update_every=1), lambda e, _: e.update()
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("run"))
        train(old := with_ema_pytorch(), epochs=1)
    return folder / "epoch=0.ckpt", old


@pytest.mark.parametrize("build", [Plain, with_ema_pytorch])
def test_either_set_loads_into_a_module_with_or_without_the_old_code(run, build):
    path, old = run
    for name, expected in (("ema", old.ema.ema_model), ("training", old.net)):
        load_weights(module := build(), path, weights=name)
        assert_identical(weights(module.net), weights(expected))
        load_weights(net := Plain().net, path, weights=name, submodule="net")
        assert_identical(weights(net), weights(expected))
    with pytest.raises(ConfigError, match="It has: training, ema"):
        load_weights(build(), path, weights="slow")


def test_without_weights_the_file_loads_as_it_is(run):
    path, old = run
    load_weights(module := with_ema_pytorch(), path)
    assert_identical(weights(module), weights(old))
    load_weights(module.net, path, weights="training", submodule="ema.ema_model")
    assert_identical(weights(module.net), weights(old.ema.ema_model))
    with pytest.raises(CheckpointError, match="not in the module"):
        load_weights(Plain(), path)


def test_the_commands_name_the_layout_and_export_the_average(run):
    path, old = run
    text = CliRunner().invoke(main, ["inspect", str(path)]).output
    assert "layout: ema-pytorch" in text
    assert "ema: 4 updates" in text
    CliRunner().invoke(main, ["export", str(path), "ema.safetensors", "--weights", "ema"])
    expected = {f"net.{key}": tensor for key, tensor in weights(old.ema.ema_model).items()}
    assert_identical(safetensors.torch.load_file("ema.safetensors"), expected)


def test_the_average_comes_along_also_from_safetensors(run):
    path, old = run
    export_weights(path, "all.safetensors")
    for source in (path, "all.safetensors"):
        load_weights(module := Plain(), source, averages=True)
        assert_identical(weights(module.net), weights(old.net))
        assert_identical(averaged(module)["net.2.weight"], old.ema.ema_model[2].weight)


def test_a_file_with_the_average_alone(run):
    ema = ema_pytorch.EMA(run[1].net, include_online_model=False)
    safetensors.torch.save_file(ema.state_dict(), "alone.safetensors")
    with pytest.raises(CheckpointError, match="counts no update"):
        load_weights(Plain().net, "alone.safetensors", weights="ema")
    ema.update()
    safetensors.torch.save_file(ema.state_dict(), "alone.safetensors")
    load_weights(net := Plain().net, "alone.safetensors", weights="ema")
    assert_identical(weights(net), weights(ema.ema_model))
    with pytest.raises(ConfigError, match="an average alone"):
        load_weights(net, "alone.safetensors", weights="training")


@pytest.mark.parametrize("build", [AveragedModel, ema_pytorch.EMA])
def test_an_average_that_was_never_updated_is_refused(build):
    train(old := holding(lambda module: build(module.net), lambda *_: None), epochs=1)
    for attempt in (
        lambda: load_weights(Plain(), "epoch=0.ckpt", weights="ema"),
        lambda: load_weights(Plain(), "epoch=0.ckpt", averages=True),
        lambda: import_checkpoint("epoch=0.ckpt", "ours.ckpt"),
    ):
        with pytest.raises(CheckpointError, match="counts no update"):
            attempt()
    load_weights(new := Plain(), "epoch=0.ckpt", weights="training")
    assert_identical(weights(new.net), weights(old.net))
    copy = "ema.module" if build is AveragedModel else "ema.ema_model"
    load_weights(new.net, "epoch=0.ckpt", submodule=copy)
    assert_identical(weights(new.net), weights(Plain().net))


@pytest.mark.parametrize("asked", [None, "ema", "training"])
def test_lightnings_average_before_its_start_is_not_the_initial_weights(asked):
    train(Plain(), EMAWeightAveraging(update_starting_at_step=100), epochs=1)
    export_weights("epoch=0.ckpt", "out.safetensors", weights=asked)
    expected = torch.load("epoch=0.ckpt")["current_model_state"]
    assert not torch.equal(expected["net.0.weight"], Plain().net[0].weight)
    assert_identical(safetensors.torch.load_file("out.safetensors"), dict(expected))


def twins():
    torch.manual_seed(0)
    return nn.ModuleDict({"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)})


def moved(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.01)
    return model


@pytest.mark.parametrize("layout", ["by position", "by name"])
def test_twin_networks_need_the_model(layout):
    model = twins()
    ema = (
        ExponentialMovingAverage(model.b.parameters(), 0.9)
        if layout == "by position"
        else AveragedModel(model.b)
    )
    if layout == "by name":
        ema.update_parameters(model.b)
    expected = weights(model.b)
    torch.save({"state_dict": moved(model).state_dict(), "ema": ema.state_dict()}, "one.ckpt")
    for attempt in (
        lambda: export_weights("one.ckpt", "out", weights="ema"),
        lambda: import_checkpoint("one.ckpt", "out"),
        lambda: load_weights(twins(), "one.ckpt", weights="ema"),
        lambda: load_weights(twins().a, "one.ckpt", weights="ema", submodule="a"),
    ):
        with pytest.raises(ConfigError, match=r"could belong to a.weight or b.weight.*model="):
            attempt()
    assert read_metadata("one.ckpt")["layout"]
    load_weights(twins(), "one.ckpt", weights="training")

    (right := twins()).a.requires_grad_(False)
    load_weights(right, "one.ckpt", weights="ema")
    assert_identical((weights(right.a), weights(right.b)), (weights(model.a), expected))
    (wrong := twins()).b.requires_grad_(False)
    with pytest.raises(CheckpointError, match=r"a\.weight looks like b\.weight"):
        load_weights(wrong, "one.ckpt", weights="ema")


def test_a_list_in_another_order_than_the_models_is_refused():
    model = twins()
    ema = ExponentialMovingAverage([*model.b.parameters(), *model.a.parameters()], 0.9)
    torch.save({"state_dict": moved(model).state_dict(), "ema": ema.state_dict()}, "one.ckpt")
    with pytest.raises(CheckpointError, match="not in the model's order"):
        load_weights(twins(), "one.ckpt", weights="ema")


def test_a_tied_tensor_gets_its_average_under_each_name():
    model = twins()
    model.b.weight = model.a.weight
    ema, expected = ExponentialMovingAverage(model.parameters(), 0.9), weights(model)
    torch.save({"state_dict": moved(model).state_dict(), "ema": ema.state_dict()}, "one.ckpt")
    export_weights("one.ckpt", "out", weights="ema")
    assert_identical(safetensors.torch.load_file("out"), expected)


def test_a_list_with_tensors_that_the_file_left_out_needs_the_model():
    model = twins()
    model.a.requires_grad_(False)
    ema, expected = ExponentialMovingAverage(model.parameters(), 0.9), weights(model)
    moved(model.b)
    torch.save({"state_dict": model.b.state_dict(prefix="b."), "ema": ema.state_dict()}, "one.ckpt")
    with pytest.raises(ConfigError, match="fits no part"):
        export_weights("one.ckpt", "out", weights="ema")
    model.strict_loading = False
    load_weights(model, "one.ckpt", weights="ema")
    assert_identical(weights(model), expected)


def test_a_compiled_network_and_a_wrapped_one_that_is_no_average():
    model = nn.ModuleDict({"net": torch.compile(Plain().net), "schema": nn.DataParallel(Plain().net)})
    torch.save({"state_dict": model.state_dict()}, "one.ckpt")
    assert read_metadata("one.ckpt")["layout"] is None
    model["ema"] = ema_pytorch.EMA(model.net)
    model["ema"].update()
    expected = weights(Plain().net)
    moved(model.net)
    torch.save({"state_dict": model.state_dict()}, "one.ckpt")
    load_weights(net := moved(Plain().net), "one.ckpt", weights="ema", submodule="net")
    assert_identical(weights(net), expected)


def test_timms_own_file_is_imported_for_a_new_fit(capsys):
    """As its CheckpointSaver writes it, which cannot be imported without torchvision."""
    net = Plain().net
    expected = weights(net)
    torch.save(
        {"epoch": 3, "state_dict": moved(net).state_dict(), "state_dict_ema": expected}, "last.pth.tar"
    )
    assert json.loads(CliRunner().invoke(main, "inspect last.pth.tar --json").output)["layout"] == "timm"
    import_checkpoint("last.pth.tar", "ours.ckpt")
    assert "averages=True" in capsys.readouterr().out
    load_weights(new := Plain().net, "ours.ckpt", weights="training", averages=True)
    assert_identical((weights(new), floats(averaged(new))), (weights(net), floats(expected)))


def test_a_file_beside_it_is_its_average_only_if_it_is_from_the_same_save(run):
    def save(path, moment, step=4):
        optimizer = {"state": {0: {"exp_avg": torch.tensor([moment])}}}
        state = weights(moved(twins()) if "EMA" in path else twins())
        torch.save({"state_dict": state, "global_step": step, "optimizer_states": [optimizer]}, path)

    save("a.ckpt", 1.0)
    save("a-EMA.ckpt", 1.0)
    load_weights(model := twins(), "a.ckpt", weights="ema")
    assert_identical(weights(model), weights(moved(twins())))
    for moment, step in ((2.0, 4), (1.0, 8)):
        save("a-EMA.ckpt", moment, step)
        with pytest.warns(LightningKitWarning, match="another run or step"), pytest.raises(ConfigError):
            load_weights(model, "a.ckpt", weights="ema")
    assert read_metadata(shutil.copy(run[0], "with-EMA.ckpt"))["layout"] == "ema-pytorch"


def test_names_that_lit_ema_collapses_need_the_model():
    def build():
        torch.manual_seed(0)
        inner = {"a": nn.ModuleDict({"bc": nn.Linear(4, 4)}), "ab": nn.ModuleDict({"c": nn.Linear(4, 4)})}
        model = nn.ModuleDict({"model": nn.ModuleDict(inner)})
        model.model.a.requires_grad_(False)
        return model

    model, expected = build(), weights(build())
    model["model_ema"] = source_file("ldm", "modules/ema.py").LitEma(model.model)
    moved(model.model.ab)
    torch.save({"state_dict": model.state_dict()}, "one.ckpt")
    with pytest.raises(ConfigError, match=r"model.a.bc.weight or model.ab.c.weight.*model="):
        import_checkpoint("one.ckpt", "out")
    load_weights(new := build(), "one.ckpt", weights="ema")
    assert_identical(weights(new), expected)
