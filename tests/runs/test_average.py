import gc
import math
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import torchmetrics
from peft import LoraConfig, PeftModel, get_peft_model
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch_ema import ExponentialMovingAverage

from lightning_kit import (
    BaseMismatchError,
    CheckpointError,
    ConfigError,
    EMACallback,
    HparamLogger,
    LightningKitWarning,
    TrainableOnlyCheckpoint,
    average_checkpoints,
    export_weights,
    load_from_checkpoint,
    load_weights,
    read_metadata,
)
from lightning_kit.core.nested import tensors_in
from lightning_kit.runs.file_weights import FileWeights
from tests.cli.folders import KEY, Scripted, mark_nonfinite, rows, run, run_json, save
from tests.fixtures.make import Fixture
from tests.helpers import ROOT, assert_identical, fit, loader, make_trainer, weights

FILES = [f"run/epoch={epoch}.ckpt" for epoch in range(3)]


def mean_of(*states):
    """The last state is the newest."""
    return {
        key: torch.stack([state[key].double() for state in states]).mean(0).to(last.dtype)
        if last.is_floating_point()
        else last
        for key, last in states[-1].items()
    }


def every_epoch(folder="run", **options):
    return ModelCheckpoint(folder, "{epoch}", monitor="loss", save_top_k=-1, **options)


def loaded(path, model=None, **options):
    load_weights(model := model or Scripted(seed=9), path, **options)
    return weights(model)


def averaged(*states):
    average_checkpoints([save(f"{i}.ckpt", state, step=i) for i, state in enumerate(states)], "mean.ckpt")
    return torch.load("mean.ckpt")["state_dict"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("trained"), Scripted()
    callbacks = EMACallback(0.5), TrainableOnlyCheckpoint(), HparamLogger({"lr": 0.01})
    fit(model, every_epoch(folder, save_last=True), *callbacks, max_epochs=3)
    return folder, model.scored


@pytest.fixture
def scored(trained):
    """The weights of the three files in `run`, whose scores are 3, 1 and 2."""
    shutil.copytree(trained[0], "run")
    return trained[1]


def test_the_mean_is_a_small_checkpoint_with_its_base_that_every_loader_reads(scored):
    newest = torch.load(FILES[2])
    newest[KEY]["unknown"] = {"kept": 1}
    torch.save(newest, FILES[2])
    average_checkpoints(map(Path, FILES[::-1]), "out/mean.ckpt")
    size = Path(FILES[0]).stat().st_size
    shutil.rmtree("run")
    expected, facts = mean_of(*scored), read_metadata("out/mean.ckpt")
    assert Path("out/mean.ckpt").stat().st_size < size / 2
    assert (facts["step"], facts["evaluated"], facts["config"]) == (12, "ema", {"lr": 0.01})
    assert torch.load("out/mean.ckpt")[KEY]["unknown"] == {"kept": 1}
    assert rows("out")["mean.ckpt"]["scores"] == []
    assert_identical(loaded("out/mean.ckpt"), expected)
    assert_identical(weights(load_from_checkpoint(Scripted, "out/mean.ckpt")), expected)
    model = Scripted(seed=9)
    make_trainer(EMACallback(), TrainableOnlyCheckpoint()).validate(model, loader(1), "out/mean.ckpt", False)
    assert_identical(model.scored[0], expected)
    export_weights("out/mean.ckpt", "plain.ckpt", format="lightning")
    assert_identical(weights(Scripted.load_from_checkpoint("plain.ckpt")), expected)
    with pytest.raises(KeyError, match="contains only the model"):
        fit(Scripted(), TrainableOnlyCheckpoint(), ckpt_path="out/mean.ckpt")


def test_the_training_weights_and_files_that_evaluated_different_sets(scored):
    fit(plain := Scripted(), every_epoch("plain"), max_epochs=3)
    average_checkpoints(FILES, "mean.ckpt", weights="training")
    assert_identical(loaded("mean.ckpt"), mean_of(*plain.scored))
    with pytest.raises(ConfigError, match="no weights called 'ema'"):
        loaded("mean.ckpt", weights="ema")
    for mixed in ([FILES[0], "plain/epoch=1.ckpt"], ["plain/epoch=0.ckpt", FILES[1]]):
        with pytest.raises(ConfigError, match="Choose one set for all"):
            average_checkpoints(mixed, "mean.ckpt")
        average_checkpoints(mixed, "mean.ckpt", weights="training")
        assert_identical(loaded("mean.ckpt"), mean_of(*plain.scored[:2]))


@pytest.mark.parametrize("link", [False, True])
def test_best_and_last_count_no_file_twice_and_no_earlier_mean(scored, link):
    if link:
        os.remove("run/last.ckpt")
        os.symlink("epoch=2.ckpt", "run/last.ckpt")
    for option, epochs in ("--best 2", [1, 2]), ("--last 2", [2, 1]), ("--best 3", [1, 2, 0]):
        assert run_json(f"average run {option} --out run/mean.ckpt")["averaged"] == [FILES[e] for e in epochs]
        assert_identical(loaded("run/mean.ckpt"), mean_of(*(scored[e] for e in sorted(epochs))))
    assert "qualify: 3, and 4 are needed" in run("average run --last 4 --out mean.ckpt", code=2)
    with pytest.warns(LightningKitWarning, match="count once"):
        average_checkpoints([*FILES, "run/last.ckpt"], "mean.ckpt")
    assert_identical(loaded("mean.ckpt"), mean_of(*scored))


@pytest.mark.filterwarnings("default::lightning_kit.errors.LightningKitWarning")
def test_marked_and_damaged_files_are_passed_over_in_a_folder_and_refused_by_name(scored):
    mark_nonfinite(FILES[1])
    os.truncate("run/last.ckpt", 99)
    for option in ("--best", "--last"):
        assert run_json(f"average run {option} 2 --out mean.ckpt")["averaged"] == [FILES[2], FILES[0]]
    assert "Passing over what cannot be read: run/last.ckpt" in run("average run --last 1 --out mean.ckpt")
    assert "not finite" in run(f"average {FILES[0]} {FILES[1]} --out mean.ckpt", code=1)
    data = bytearray(Path(FILES[2]).read_bytes())
    data[data.index(scored[2]["head.0.bias"].numpy().tobytes())] ^= 1
    Path(FILES[2]).write_bytes(data)
    assert "fails its checksum" in run(f"average {FILES[0]} {FILES[2]} --out mean.ckpt", code=1)


def test_best_needs_one_monitor():
    fit(Scripted(), every_epoch(), ModelCheckpoint("run", "most", monitor="epochs", mode="max"), max_epochs=3)
    assert "epochs (max), loss (min)" in run("average run --best 1 --out m.ckpt", code=2)
    assert run_json("average run --best 1 --monitor loss --out m.ckpt")["averaged"] == [FILES[1]]
    assert "No checkpoint has a score" in run("average m.ckpt --best 1 --out n.ckpt", code=2)


def test_nemos_file_with_the_average_is_no_checkpoint_of_its_own():
    for step, name in (1, "a"), (1, "a-EMA"), (2, "b"), (2, "b-EMA"):
        save(f"{name}.ckpt", {"w": torch.rand(2)}, step)
    assert rows()["a.ckpt"]["averages"] == ["ema"]
    assert run_json("average . --last 2 --out mean.ckpt")["averaged"] == ["./b.ckpt", "./a.ckpt"]


def test_safetensors_and_other_libraries_averages():
    for i in (1, 3):
        one = torch.ones(2)
        save(f"{i}.ckpt", {"w": i * one}, i, state_dict_ema={"w": 10 * i * one})
        export_weights(f"{i}.ckpt", f"{i}.safetensors")
    assert rows()["1.ckpt"]["averages"] == ["ema"]
    assert run_json("diff 1.safetensors 3.ckpt")["moved"][0]["relative"] == pytest.approx(2)
    model = nn.ParameterDict({"w": torch.zeros(2)})
    for arguments, mean in ("1.safetensors 3.safetensors", 2), ("1.ckpt 3.ckpt --weights ema", 20):
        run(f"average {arguments} --out mean.ckpt")
        assert loaded("mean.ckpt", model)["w"].tolist() == [mean, mean]


def test_an_average_that_a_hook_stored_is_pointed_out_as_no_mean():
    for i in (1, 3):
        save(
            f"{i}.ckpt",
            {"w": i * torch.ones(2)},
            i,
            ema=ExponentialMovingAverage([torch.ones(2)], 0.5).state_dict(),
        )
    with pytest.warns(LightningKitWarning, match="under ema is that of 3.ckpt alone"):
        average_checkpoints(["1.ckpt", "3.ckpt"], "mean.ckpt")


def test_the_checksums_of_nemos_file_with_the_average_are_checked():
    for name in ("a", "a-EMA"):
        save(f"{name}.ckpt", {"w": (value := torch.rand(4))})
    data = bytearray(Path("a-EMA.ckpt").read_bytes())
    data[data.index(value.numpy().tobytes())] ^= 1
    Path("a-EMA.ckpt").write_bytes(data)
    assert "fails its checksum" in run("average a.ckpt --weights ema --out mean.ckpt", code=1)


def test_no_input_is_overwritten(scored):
    Path("alias").symlink_to("run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    for arguments in (
        f"{FILES[0]} {FILES[1]} --out alias/epoch=1.ckpt",
        f"run --best 1 --out {FILES[0]}",
        f"run --best 1 --out {next(Path('run').glob('base-*'))}",
        "run --best 1 --out run",
        "run --out mean.ckpt",
    ):
        run(f"average {arguments}", code=2)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


@pytest.mark.parametrize("callbacks", [[], [TrainableOnlyCheckpoint]], ids=["plain", "ours"])
def test_another_base_is_refused(scored, callbacks):
    fit(Scripted(seed=1), *(each() for each in callbacks), max_epochs=1).save_checkpoint("other.ckpt")
    for paths in ([FILES[0], "other.ckpt"], ["other.ckpt", FILES[0]]):
        with pytest.raises(BaseMismatchError, match=r"different frozen weights: base\.weight"):
            average_checkpoints(paths, "mean.ckpt", weights="training")


def test_a_missing_base_is_reported(scored):
    next(Path("run").glob("base-*")).unlink()
    with pytest.warns(LightningKitWarning, match="is missing or damaged"):
        average_checkpoints(FILES, "mean.ckpt")
    assert_identical(loaded("mean.ckpt", Scripted()), mean_of(*scored))


def test_a_tensor_that_was_omitted_and_then_unfrozen():
    class Unfreezing(Scripted):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_train_epoch_start(self):
            self.base.requires_grad_(self.current_epoch == 2)

    fit(model := Unfreezing(), every_epoch(), TrainableOnlyCheckpoint(), max_epochs=3)
    assert [list(read_metadata(path)["omitted"]) for path in FILES] == [["base.weight"], ["base.weight"], []]
    for paths in (FILES, FILES[::-1]):
        average_checkpoints(paths, "mean.ckpt")
        assert_identical(loaded("mean.ckpt"), mean_of(*model.scored))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"w": torch.ones(3)}, "different architectures"),
        ({"w": torch.ones(2), "b": torch.ones(1)}, "different architectures"),
        ({"w": torch.ones(2, dtype=torch.int8)}, "different architectures"),
        ({"w": torch.tensor([1, math.nan])}, "NaN or unequal infinities"),
        ({"w": torch.tensor([1, math.inf])}, "NaN or unequal infinities"),
    ],
)
def test_what_has_no_mean_is_refused(other, message):
    for states in ([{"w": torch.ones(2)}, other], [other, {"w": torch.ones(2)}]):
        with pytest.raises(CheckpointError, match=message):
            averaged(*states)
    assert not Path("mean.ckpt").exists()


QUANTISED = {
    "bitsandbytes' codes in floats": lambda x: {"a.weight": x.bfloat16(), "a.weight.absmax": torch.ones(1)},
    "its 8-bit scales": lambda x: {"a.weight": torch.ones(2, 2, dtype=torch.int8), "a.SCB": x},
    "integer codes": lambda x: {"a.qweight": x.int()},
    "float8": lambda x: {"a.weight": x.to(torch.float8_e4m3fn)},
    "torch's": lambda x: {"a._packed_params": (torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), None)},
}


@pytest.mark.parametrize("entries", QUANTISED.values(), ids=QUANTISED)
def test_quantised_entries_must_be_equal(entries):
    one = torch.ones(2)
    mean = averaged({**entries(one), "w": one}, {**entries(one), "w": 3 * one})
    assert (mean.keys(), mean["w"].tolist()) == ({*entries(one), "w"}, [2, 2])
    with pytest.raises(CheckpointError, match="differ in quantised"):
        averaged(entries(one), entries(2 * one))


def test_precision_infinities_ties_and_what_is_no_tensor():
    def state(i, x):
        tied = torch.tensor([float(i)])
        return {
            "half": torch.tensor(
                [256.0 if i == 0 else 1.0], dtype=torch.bfloat16
            ),  # In bf16, 256 + 1 is 256.
            "cancels": torch.tensor([x]),
            "mask": torch.tensor([-math.inf, i]),
            "constant": torch.tensor([0.1], dtype=torch.float64),
            "complex": torch.tensor([i * 1j]),
            "embedding": tied,
            "head": tied,
            "_extra_state": {"i": i},
        }

    mean = averaged(*(state(i, x) for i, x in enumerate([1e8, 1.0, -1e8, 0.0, 4.0])))
    assert mean.pop("_extra_state") == {"i": 4}
    assert (mean["half"].dtype, mean["head"].data_ptr()) == (torch.bfloat16, mean["embedding"].data_ptr())
    assert {key: value.tolist() for key, value in mean.items()} == {
        "half": [52],
        "cancels": [1],
        "mask": [-math.inf, 2],
        "constant": [0.1],
        "complex": [2j],
        "embedding": [2],
        "head": [2],
    }


class Stateful(Scripted):
    def __init__(self):
        super().__init__()
        self.head[0] = nn.utils.parametrizations.spectral_norm(self.head[0])
        self.head[3] = nn.utils.spectral_norm(self.head[3])
        self.head.append(nn.utils.weight_norm(nn.Linear(2, 2)))
        self.head.append(torch.ao.quantization.FakeQuantize())
        self.register_buffer("queue", torch.zeros(2))
        self.seen = torchmetrics.SumMetric()
        self.seen.persistent(True)

    def on_train_batch_end(self, *_):
        self.queue += 1
        self.seen.update(1.0)

    def on_validation_end(self):
        self.scored[-1] = weights(self)


@pytest.mark.parametrize("ours", [False, True])
def test_state_that_is_no_weight_comes_from_the_newest_file(ours):
    fit(model := Stateful(), every_epoch(), *[TrainableOnlyCheckpoint()][:ours], max_epochs=3)
    kept = run_json(f"average {' '.join(FILES)} --out mean.ckpt")["from_newest"]
    state = ("0._u", "0._v", "3.weight_u", "3.weight_v", "scale", "min_val", "max_val")
    state += ("queue", "sum_value") if ours else ()
    newest = {key: value for key, value in model.scored[-1].items() if key.endswith(state)}
    assert len(newest) == len(state)
    assert "head.3.weight_v" in kept
    assert_identical(loaded("mean.ckpt", Stateful()), mean_of(*model.scored) | newest)


def test_a_sharded_folder_with_a_file():
    shutil.copytree(ROOT / "tests/fixtures/format1", "run")
    expected = torch.load("run/expected.pt")["ema"]
    other = torch.load("run/full.ckpt")
    name = next(key for key in expected if key.endswith("bias"))
    other["state_dict"][f"head.{name}"] += 2
    torch.save(other, "run/other.ckpt")
    average_checkpoints(["run/other.ckpt", "run/sharded.ckpt"], "mean.ckpt")
    model = load_from_checkpoint(Fixture, "mean.ckpt")
    torch.testing.assert_close(weights(model.head), expected | {name: expected[name] + 1})
    assert model.hparams.folder == Path("data")


@pytest.mark.parametrize("trusted", [False, True])
def test_pickled_hyperparameters_come_along(trusted):
    paths = [save(f"{i}.ckpt", {"w": torch.tensor(i / 1)}, hyper_parameters={"p": Path("x")}) for i in (1, 3)]
    average_checkpoints(paths, "mean.ckpt", trusted=trusted)
    mean = torch.load("mean.ckpt", weights_only=False)
    assert (mean["state_dict"]["w"], mean["hyper_parameters"]) == (2, {"p": Path("x")})


def test_a_lora_sweep_gives_an_adapter_unless_its_scaling_differs():
    def job(name, lr, **lora):
        model = Scripted(lr=lr)
        torch.manual_seed(0)
        model.head = get_peft_model(model.head, LoraConfig(r=2, target_modules=["0", "3"], **lora))
        fit(model, every_epoch(f"sweep/{name}"), TrainableOnlyCheckpoint(), max_epochs=1)
        return {key: value for key, value in weights(model.head).items() if "lora_" in key}

    expected = mean_of(job("a", 0.01), job("b", 0.02, lora_dropout=0.1))
    run("average sweep --best 2 --out mean.ckpt")
    run("export mean.ckpt adapter --format peft")
    tuned = weights(PeftModel.from_pretrained(Scripted().head, "adapter"))
    assert_identical({key: tuned[key] for key in expected}, expected)
    job("c", 0.01, lora_alpha=64)
    assert "lora_alpha of the adapter" in run("average sweep --best 3 --out mean.ckpt", code=1)


def test_two_files_are_open_at_most(monkeypatch):
    counts, original = [], FileWeights.__init__

    def counting(self, *args, **kwargs):
        counts.append(sum(type(each) is FileWeights for each in gc.get_objects()))
        original(self, *args, **kwargs)

    monkeypatch.setattr(FileWeights, "__init__", counting)
    gc.collect()
    assert averaged(*({"w": torch.tensor(i / 1)} for i in range(5)))["w"] == 2
    assert counts == [1, 2, 2, 2, 2]


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="reads Linux's peak memory")
def test_memory_is_near_the_results_size():
    def megabytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000

    averaged(*({"w": torch.tensor(i / 1)} for i in range(2)))  # The first call imports and loads code.
    for i in range(4):  # 32 MB of weights, and as much of an optimizer's
        state, moments = ({f"w{n}": torch.full([125_000], i / 1) for n in range(64)} for _ in range(2))
        save(f"{i}.ckpt", state, i, optimizer_states=[{"state": moments}])
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    average_checkpoints([f"{i}.ckpt" for i in range(4)], "mean.ckpt")
    assert megabytes("VmHWM") - before < 1.6 * 32
    assert all((tensor == 1.5).all() for tensor in torch.load("mean.ckpt")["state_dict"].values())


def test_a_sharded_folders_optimizer_state_is_checked_and_not_kept():
    reader = FileWeights(ROOT / "tests/fixtures/format1/sharded.ckpt", None, trusted=False).reader
    assert {tensor.is_meta for tensor in tensors_in(reader.checkpoint["optimizer_states"]).values()} == {True}


@pytest.mark.parametrize("stem", ["pos_bias", "weight"])
def test_weights_that_end_in_u_and_v_are_averaged(stem):
    states = [{f"{stem}_u": torch.rand(2), f"{stem}_v": torch.rand(2), "weight": torch.rand(2)} for _ in "ab"]
    assert_identical(averaged(*states), mean_of(*states))


@pytest.mark.parametrize("normed", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_vectors_are_known_by_their_names(normed):
    states = [weights(normed(nn.Linear(3, 3))) for _ in "ab"]
    vectors = {key: value for key, value in states[1].items() if key.endswith(("_u", "_v"))}
    assert len(vectors) == 2
    assert_identical(averaged(*states), mean_of(*states) | vectors)
