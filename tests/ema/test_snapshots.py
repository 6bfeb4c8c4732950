"""Many snapshots: what they cost, counted, and their sum against one least squares over all of them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_kit import CheckpointError, LightningKitWarning, PostHocEMACallback, reconstruct_ema
from lightning_kit.ema import snapshots
from lightning_kit.ema.posthoc import Profile, Width, exponent_of
from lightning_kit.ema.schedule import Progress
from lightning_kit.ema.snapshots import Snapshots, write_snapshot
from tests.helpers import Model, assert_identical, fit

EXPONENTS = [exponent_of("sigma_rel", width) for width in (0.05, 0.1)]


def write(folder, steps, exponents=lambda step: EXPONENTS):
    """Random values, so that a wrong share shows. Returns them by their profiles."""
    generator = torch.Generator().manual_seed(0)
    progress = Progress(run="abc")
    stored = {}
    for progress.averaged_steps in steps:
        step = progress.averaged_steps
        averages = {each: {"w": torch.randn(4, generator=generator).double()} for each in exponents(step)}
        stored |= {Profile(step, each): tensors["w"] for each, tensors in averages.items()}
        progress.snapshots = write_snapshot(folder, progress, averages)
    return stored


def assert_least_squares(folder, stored, width, step):
    wanted = width.at(step)
    gram = np.array([[a.overlap(b) for b in stored] for a in stored])
    target = np.array([wanted.overlap(each) for each in stored])
    shares = np.linalg.solve(gram, target)
    shares /= shares.sum()
    residual = wanted.norm - 2 * shares @ target + shares @ gram @ shares
    average, error = Snapshots(folder).average(width, step)
    torch.testing.assert_close(average["w"], torch.tensor(shares) @ torch.stack([*stored.values()]))
    assert error == pytest.approx((residual / wanted.norm) ** 0.5, rel=1e-5)


@pytest.mark.parametrize("step", [3, 90, 137, 205])
@pytest.mark.parametrize("width", [Width("sigma_rel", 0.07), Width("decay", 0.95)], ids=str)
def test_the_sum_is_the_least_squares_over_all_snapshots(width, step):
    assert_least_squares("run", write("run", [*range(30, 200, 20), 205]), width, step)


def test_a_resume_may_have_dropped_a_width_or_rounded_the_exponents_in_another_way():
    def exponents(step):
        return [each * (1 + 1e-15 * step) for each in EXPONENTS[: 1 if step > 60 else 2]]

    assert_least_squares("run", write("run", range(10, 101, 10), exponents), Width("sigma_rel", 0.07), 100)


@pytest.mark.parametrize("sigma_rel", [0.05, 0.001])
def test_a_step_long_before_the_first_snapshot_is_finite_and_warns(sigma_rel):
    progress = Progress(run="abc")
    for progress.averaged_steps in (10**7, 2 * 10**7):
        averages = {1000.0 if sigma_rel < 0.01 else 7.0: {"w": torch.tensor([progress.averaged_steps / 1e7])}}
        progress.snapshots = write_snapshot("run", progress, averages)
    with pytest.warns(LightningKitWarning, match="cannot represent"):
        assert reconstruct_ema("run", sigma_rel, step=1)["w"].item() == pytest.approx(1)


def test_deleted_snapshots_are_left_out_and_no_other_takes_their_place():
    stored = write("run", range(10, 101, 10))
    for step in (10, 40, 50, 90):
        next(Path("run").glob(f"*-step-{step}.pt")).unlink()
    for stranger in ("def-00004-step-40.pt", "abc-00005-step-40.pt", "abc-00004-step-50.pt"):
        shutil.copy("run/abc-00002-step-20.pt", f"run/{stranger}")
    kept = {profile: value for profile, value in stored.items() if profile.step not in (10, 40, 50, 90)}
    assert_least_squares("run/abc-00010-step-100.pt", kept, Width("sigma_rel", 0.07), 100)


def test_a_late_snapshot_is_no_larger_than_an_early_one():
    write("run", [*range(1, 100), 150])
    sizes = [path.stat().st_size for path in Path("run").iterdir()]
    assert max(sizes) <= min(sizes) + 64  # torch aligns its records.


def test_each_snapshot_is_read_once_and_the_work_is_linear(monkeypatch):
    reads = []
    overlaps = []
    load_file = snapshots.load_file
    overlap = Profile.overlap
    monkeypatch.setattr(snapshots, "load_file", lambda *a, **k: reads.append(a) or load_file(*a, **k))
    monkeypatch.setattr(Profile, "overlap", lambda *a: overlaps.append(a) or overlap(*a))
    work = {}
    for count in (10, 100):
        write(str(count), range(1, count + 1))
        reads.clear()
        overlaps.clear()
        reconstruct_ema(str(count), 0.07)
        assert len(reads) == count + 1  # The newest tells which are the others.
        work[count] = len(overlaps)
    assert work[100] < 11 * work[10]


def test_a_damaged_lineage_is_refused():
    write("run", range(10, 101, 10))
    newest = Path("run/abc-00010-step-100.pt")
    data = bytearray(newest.read_bytes())
    data[data.index(b"K\n", data.index(b"length")) + 1] -= 1
    newest.write_bytes(data)
    with pytest.raises(CheckpointError, match="fails its checksum"):
        reconstruct_ema("run", 0.07)


def test_a_run_goes_on_in_a_folder_of_format_1():
    def callback(dirpath):
        return PostHocEMACallback(snapshot_every_n_steps=2, dirpath=dirpath)

    fit(Model(), callback("old"), max_epochs=1).save_checkpoint("first.ckpt")
    paths = sorted(Path("old").iterdir())
    for count, path in enumerate(paths, 1):
        averages = torch.load(path)["lightning_kit"]["snapshot"]["averages"]
        snapshot = {"lineage": [each.name for each in paths[:count]], "averages": averages}
        torch.save({"lightning_kit": {"format": 1, "snapshot": snapshot}}, path)
    fit(Model(), callback("old"), ckpt_path="first.ckpt")
    fit(Model(), callback("whole"))
    assert Snapshots("old").steps == [2, 4, 6, 8]
    assert_identical(reconstruct_ema("old", 0.07), reconstruct_ema("whole", 0.07))
