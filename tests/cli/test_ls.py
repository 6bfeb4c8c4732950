import argparse
import functools
import json
import os
import shutil
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from omegaconf import OmegaConf
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_kit import EMACallback, ExactResume, HparamLogger, TrainableOnlyCheckpoint
from tests.cli.folders import Scripted, mark_nonfinite, rows, run, run_json, save, scores
from tests.helpers import ROOT, fit
from tests.servers import SERVERS, shown
from tests.versions import WeightAveraging

FIXTURES = ROOT / "tests/fixtures/format1"
OURS = pytest.mark.parametrize("ours", [[], [TrainableOnlyCheckpoint]], ids=["plain", "ours"])


def train(*callbacks, ours=(), scores=(3.0, 1.0, 2.0), **options):
    fit(Scripted(scores, **options), *callbacks, *(each() for each in ours), max_epochs=len(scores))


def best(folder=".", **options):
    return ModelCheckpoint(folder, "best", monitor="loss", **options)


def last(folder="."):
    return ModelCheckpoint(folder, save_last=True, save_top_k=0, every_n_train_steps=4)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "sweep"
    for job, (lr, score) in enumerate([(0.1, 2.0), (0.2, 1.0)]):
        home = folder / str(job)
        config = {
            "lr": lr,
            "width": 8,
            "logs": f"{home}/logs",
            "export": f"sweep/{job}/m.pt2",
            "data": f"/d/{job}",
        }
        callbacks = best(home / "checkpoints"), HparamLogger(config), EMACallback(), TrainableOnlyCheckpoint()
        train(*callbacks, scores=[score], lr=lr)
    return folder


@pytest.fixture
def moved(sweep):
    return Path(shutil.copytree(sweep, "moved"))


def test_a_sweep_is_listed_best_first_with_the_settings_that_differ_by_more_than_their_folder(moved):
    header, first, second = (line.split() for line in run("ls moved").splitlines())
    size = (moved / "1/checkpoints/best.ckpt").stat().st_size
    assert header == ["checkpoint", "step", "loss", "size", "averages", "base", "lr", "data"]
    assert first == [
        "1/checkpoints/best.ckpt",
        "4",
        "1",
        f"{size / 1e3:.1f}",
        "kB",
        "ema",
        "present",
        "0.2",
        "/d/1",
    ]
    assert second[:3] == ["0/checkpoints/best.ckpt", "4", "2"]


@OURS
def test_a_later_file_does_not_get_the_score_of_an_earlier_one(ours):
    train(best(), last(), ours=ours)
    assert scores() == {"best.ckpt": {"loss": 1.0}, "last.ckpt": {}}
    assert "scores:\n  loss: 1\n" in run("inspect best.ckpt")
    assert run_json("inspect last.ckpt")["scores"] == []


@pytest.mark.parametrize("ours", [[], [ExactResume]], ids=["plain", "ours"])
@pytest.mark.parametrize("kind", [True, "link"])
def test_a_copy_and_a_link_have_the_score_of_their_file(kind, ours):
    train(best(save_last=kind), ours=ours, scores=[2.0, 1.0])
    assert scores() == {"best.ckpt": {"loss": 1.0}, "last.ckpt": {"loss": 1.0}}


@OURS
def test_two_monitors_that_use_one_name_in_two_folders(ours):
    train(best("low"), ModelCheckpoint("high", "best", monitor="epochs", mode="max"), ours=ours)
    assert scores() == {"low/best.ckpt": {"loss": 1.0}, "high/best.ckpt": {"epochs": 3.0}}
    assert [next(iter(rows(".", f"--monitor {name}"))) for name in ("loss", "epochs")] == [
        "low/best.ckpt",
        "high/best.ckpt",
    ]
    assert "Did you mean 'loss'" in run("ls . --monitor los", code=2)


@pytest.mark.parametrize(("mode", "order"), [("min", "2031"), ("max", "3021")])
def test_the_order_follows_the_mode_and_nan_is_last(mode, order):
    ranking = ModelCheckpoint(".", "{epoch}", monitor="loss", mode=mode, save_top_k=-1)
    train(ranking, scores=[2.0, float("nan"), 1.0, 3.0])
    assert list(rows()) == [f"epoch={epoch}.ckpt" for epoch in order]


def test_a_weights_only_file_of_ours_keeps_its_score_under_any_name():
    train(best(save_weights_only=True), EMACallback())
    os.rename("best.ckpt", "final")
    assert (scores(), rows()["final"]["averages"]) == ({"final": {"loss": 1.0}}, ["ema"])


def test_a_save_on_an_exception_does_not_take_the_score_with_the_name():
    class Failing(Scripted):
        def training_step(self, batch, batch_idx):
            assert self.global_step < 6
            return super().training_step(batch, batch_idx)

    with pytest.raises(AssertionError):
        fit(Failing(), best(save_on_exception=True), EMACallback())
    assert (rows()["best.ckpt"]["step"], scores()) == (6, {"best.ckpt": {}})


def test_a_file_with_weights_that_are_not_finite_is_never_first(moved):
    mark_nonfinite(moved / "1/checkpoints/best.ckpt")
    assert run("ls moved").splitlines()[2].endswith("weights not finite")


def test_the_released_files_without_snapshots_and_executables():
    found = rows(shutil.copytree(FIXTURES, "files", ignore=shutil.ignore_patterns("pickles")))
    assert found.keys() == {"model.pt", *(path.name for path in FIXTURES.glob("*.ckpt"))}
    sharded = found["sharded.ckpt"]
    assert (sharded["step"], sharded["averages"], sharded["base"]) == (4, ["ema"], "present")
    assert sharded["size"] == sum(path.stat().st_size for path in (FIXTURES / "sharded.ckpt").iterdir())
    assert found["model.pt"]["base"] == "not saved"
    Path("files/sharded.ckpt/meta.pt").unlink()
    assert "no whole sharded checkpoint" in rows("files")["sharded.ckpt"]["problem"]


@pytest.mark.parametrize("rank", ["", "zero_pp_rank_0_"])
def test_a_folder_laid_out_as_deepspeeds_is_one_row(rank):
    Path("last.ckpt/checkpoint").mkdir(parents=True)
    state = {"module": {}, "global_step": 3, "pytorch-lightning_version": "2"}
    torch.save(state, f"last.ckpt/checkpoint/{rank}mp_rank_00_model_states.pt")
    assert "no whole sharded checkpoint" in rows()["last.ckpt"]["problem"]
    Path("last.ckpt/latest").write_text("checkpoint")
    assert {name: row["step"] for name, row in rows().items()} == {"last.ckpt": 3}


def test_lightnings_own_average_and_other_formats():
    fit(Scripted(), WeightAveraging(), last(), max_epochs=1)
    safetensors.torch.save_file({"w": torch.ones(9)}, "whole.safetensors")
    Path("cut.safetensors").write_bytes(Path("whole.safetensors").read_bytes()[:-1])
    torch.save({"state_dict": {}, "global_step": 7}, "old.ckpt", _use_new_zipfile_serialization=False)
    shutil.make_archive("sources", "zip", ROOT / "configs/logger")
    found = rows()
    assert (found["last.ckpt"]["averages"], found["old.ckpt"]["step"]) == (["ema"], 7)
    assert [name for name in found if found[name]["problem"]] == ["cut.safetensors"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_pickled_settings_are_read_without_running_them_and_without_their_secrets():
    for name, n in ("a", 1), ("b", 2):
        settings = {
            "cfg": OmegaConf.create({"net": {"width": n, "same": [1]}}),
            "args": argparse.Namespace(data=Path("/d", name)),
            "optimizer": functools.partial(torch.optim.Adam, lr=n),
            "api_key": f"hunter{n}",
            "trap": Trap(),
            "activation": [torch.nn.ReLU, torch.nn.Tanh][n - 1],
        }
        save(f"{name}.ckpt", {}, hyper_parameters=settings)
    expected = {"cfg.net.width": 2, "args.data": "/d/b", "optimizer.lr": 2, "api_key": "***"}
    assert rows()["b.ckpt"]["config"] == {**expected, "activation": "torch.nn.modules.activation.Tanh"}
    assert not Path("unpickled").exists()


def test_no_control_character_is_printed():
    for n in (1, 2):
        save(f"{n}\x1b[2J\n.ckpt", {}, hyper_parameters={"\x1b]0;": f"\x9b{n}\r"})
    Path("\x07.ckpt").touch()
    for options in ("", "--json"):
        assert run(f"ls . {options}").replace("\n", "").isprintable()
    assert len(run("ls .").splitlines()) == 4


def unused(folder="moved"):
    return [each["path"] for each in run_json(f"ls {folder}")["unused_bases"]]


def test_a_base_is_present_damaged_missing_or_unused(moved):
    first, second = sorted(moved.glob("*/checkpoints/base-*"))
    assert unused() == []
    (moved / "0/checkpoints/best.ckpt").unlink()
    assert unused() == [first.as_posix()]
    assert first.name in run("ls moved").partition("none of these checkpoints uses")[2]
    for spoil, state in (lambda: os.truncate(second, 999), "damaged"), (second.unlink, "missing"):
        spoil()
        assert (rows("moved")["1/checkpoints/best.ckpt"]["base"], unused()) == (
            state,
            [],
        )  # The copy is needed.


def test_a_base_in_a_folder_of_its_own_is_used_also_through_links():
    train(best("runs/a"), TrainableOnlyCheckpoint(save_base="runs/bases"), scores=[1.0])
    Path("runs/latest").symlink_to("a")
    Path("runs/a/up").symlink_to("..")
    assert ({name: row["base"] for name, row in rows("runs").items()}, unused("runs")) == (
        {"a/best.ckpt": "present"},
        [],
    )


def flipped(data):
    at = data.index(b"base-") + 8
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def edit(path, change):
    checkpoint = torch.load(path)
    change(checkpoint["lightning_kit"])
    torch.save(checkpoint, path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 5000),
        lambda path: path.write_bytes(flipped(path.read_bytes())),
        lambda path: path.write_bytes(b"data.pkm".join(path.read_bytes().rsplit(b"data.pkl", 1))),
        lambda path: path.write_text("version https://git-lfs"),
        lambda path: (path.unlink(), path.symlink_to("/unmounted/best.ckpt")),
        lambda path: torch.save({"state_dict": {}, "lightning_kit": 3}, path),
        lambda path: edit(path, lambda ours: ours.update(format=99)),
        lambda path: edit(path, lambda ours: ours["base"].update(file="\0")),
    ],
)
def test_an_unreadable_file_is_a_row_and_no_base_is_called_unused(moved, spoil):
    spoil(moved / "1/checkpoints/best.ckpt")
    assert [bool(row["problem"]) for row in rows("moved").values()] == [False, True]
    assert unused() == []
    assert "may need it" in run("ls moved")


def test_an_empty_and_a_missing_folder():
    assert run("ls .") == ". holds no checkpoint.\n"
    assert run("ls nothing", code=1) == "Error: nothing does not exist.\n"


@pytest.mark.parametrize("server", SERVERS)
def test_a_url_gives_what_the_folder_gives(server, moved, tmp_path_factory):
    shutil.copytree(FIXTURES / "sharded.ckpt", "moved/sharded.ckpt")
    Path("moved/cut.ckpt").write_bytes(b"PK\x03\x04")
    with server(tmp_path_factory.mktemp("served")) as root:
        filesystem, inner = fsspec.url_to_fs(url := f"{root}/runs")
        for path in filter(Path.is_file, moved.rglob("*")):
            place = f"{inner}/{path.relative_to(moved).as_posix()}"
            filesystem.makedirs(place.rpartition("/")[0], exist_ok=True)
            filesystem.put_file(str(path), place)
        assert json.dumps(rows(url)).replace(shown(url), "moved") == json.dumps(rows("moved"))
        filesystem.rm_file(f"{inner}/cut.ckpt")
        run(f"average {url} --best 2 --out {root}/out/mean.ckpt")
        assert run_json(f"verify {root}/out/mean.ckpt")["base"] == "verified"
        assert run_json(f"diff {url}/0/checkpoints/best.ckpt {root}/out/mean.ckpt")["moved"]


def test_a_remote_file_is_not_downloaded(tmp_path_factory, monkeypatch):
    class Counted(MemoryFile):
        def read(self, *size):
            fetched.append(len(data := super().read(*size)))
            return data

        def readinto(self, buffer):
            fetched.append(len(buffer))
            return super().readinto(buffer)

    data, fetched = Path(save("a.ckpt", {"w": torch.ones(10**6)}, step=5)).read_bytes(), []
    with SERVERS[0](None) as url:
        fsspec.filesystem("memory").pipe(f"{url}/a.ckpt", data)
        monkeypatch.setattr(MemoryFileSystem, "_open", lambda self, path, **_: Counted(self, path, data))
        monkeypatch.setattr(MemoryFileSystem, "get_file", None)
        assert rows(url)["a.ckpt"]["step"] == 5
    assert 0 < sum(fetched) < len(data) / 100
