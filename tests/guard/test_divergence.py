"""A loss that rises and stays: the warning, the stop, and the checkpoint from before."""

import copy
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader

import lightning_kit as kit
from lightning_kit import DivergenceError, DivergenceGuard, LightningKitWarning
from lightning_kit.cli import main
from tests.fixtures.diverged import Level
from tests.guard.runs import NOTICED, RISE, WINDOW, batches, dying, rolling_back, run, state
from tests.helpers import Model, assert_identical, weights
from tests.versions import needs, resumes_after_its_batch


class Logs(Model):
    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch))
        return loss


class TwoOptimizers(Model):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.head[index].parameters(), lr=0.001) for index in (0, 3)]


def saver(every=10):
    """Each save replaces the one before."""
    return ModelCheckpoint("run", "{step}", every_n_train_steps=every)


def files():
    return sorted(path.name for path in Path("run").glob("*.ckpt"))


def killed_at(step, data, *callbacks):
    def kill(trainer, *_):
        if trainer.global_step == step:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        run(
            Model(),
            data,
            DivergenceGuard(window=WINDOW),
            LambdaCallback(on_train_batch_start=kill),
            *callbacks,
        )


def test_it_warns_once_with_the_facts_and_leaves_training_alone():
    data = dying(110, range(RISE, 110))
    guard = DivergenceGuard(window=WINDOW)
    trainer, (message,) = run(Logs(), data, guard, saver(), logger=CSVLogger("logs"), log_every_n_steps=5)
    assert_identical(state(trainer), state(run(Logs(), data)[0]))
    facts = re.search(rf"rise at step {RISE}, from (\S+), and stands at (\S+) at step {NOTICED}\.", message)
    assert 0.2 < float(facts[1]) < 0.7
    assert 700 < float(facts[2]) < 1000
    assert (guard.skipped, guard.rollbacks) == (0, 0)

    good = Path("run/before-divergence.ckpt").resolve()
    assert f"The last good checkpoint is {good.as_posix()}." in message
    assert "take an earlier one" in message
    run(before := Logs(), data[:RISE])
    assert_identical(torch.load(good)["state_dict"], weights(before))
    kit.export_weights(good, "good.safetensors")
    with pytest.warns(LightningKitWarning, match=f"after a divergence.* step {RISE}. Export {good.name}"):
        kit.export_weights("run/step=110.ckpt", "bad.ckpt")
    with pytest.warns(LightningKitWarning, match="after a divergence"):
        kit.export_weights("bad.ckpt", "bad.safetensors")

    report = json.loads(CliRunner().invoke(main, ["plot", "logs", "--json"]).stdout)
    assert report["divergences"] == [{"began": RISE, "noticed": NOTICED, "rolled_back": False}]


@needs("torch", "2.7")
def test_an_executable_says_that_it_is_from_after_a_divergence():
    export = kit.ExecutableMetadataCallback(export_path="model.pt2")
    _, messages = run(Model(), dying(44, range(20, 44)), export, DivergenceGuard(window=WINDOW))
    assert "model.pt2 are from after a divergence, which began at step 20." in messages[1]
    assert kit.read_metadata("model.pt2")["diverged_at"] == 20


@resumes_after_its_batch
def test_raise_stops_and_a_resume_within_the_rise_knows_the_normal_level():
    data = dying(60, range(20, 60))
    facts = "began to rise at step 20, .* at step 43.* last good checkpoint is .*/before-divergence.ckpt"
    with pytest.raises(DivergenceError, match=facts) as caught:
        run(Model(), data, DivergenceGuard(window=WINDOW, on_divergence="raise"), saver())
    assert files() == ["before-divergence.ckpt", "step=40.ckpt"]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)

    Path("run").rename("moved")
    with pytest.raises(DivergenceError, match=f"(?=.*nothing to roll back to){facts}"):
        run(Model(), data[40:] * 3, rolling_back(), ckpt_path="moved/step=40.ckpt")


def test_a_save_in_the_first_step_of_a_rise_keeps_the_good_file_and_a_rise_that_passes_leaves_none():
    data = dying(30, [20])
    killed_at(21, data, saver(1))
    assert torch.load("run/before-divergence.ckpt")["global_step"] == 20
    Path("run").rename("cut short")
    run(Model(), data, DivergenceGuard(window=WINDOW), saver(3))
    assert files() == ["step=30.ckpt"]


@pytest.mark.parametrize(("model", "policy"), [(Model, "ignore"), (TwoOptimizers, "warn")])
def test_what_is_not_judged_gives_no_alarm(model, policy):
    guard = DivergenceGuard(window=WINDOW, on_divergence=policy)
    assert run(model(), dying(44, range(20, 44)), guard)[1] == []


def test_a_request_to_stop_that_cannot_be_met_warns():
    class PlainBackward(Model):
        automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.loss(batch).backward()
            self.optimizers().step()

    guard = DivergenceGuard(window=WINDOW, on_divergence="raise")
    assert "several optimizers" in run(TwoOptimizers(), batches(2), guard)[1][0]
    assert "no manual_backward" in run(PlainBackward(), batches(WINDOW), guard)[1][0]


def test_a_state_and_a_pickle_without_divergences_load():
    guard = DivergenceGuard()
    guard.load_state_dict({"skipped": 2, "in_a_row": 0, "windows": {}})
    earlier = DivergenceGuard.__new__(DivergenceGuard)
    new = ("_on_divergence", "_max_rollbacks", "_pickled_divergences")
    earlier.__setstate__({name: value for name, value in guard.__getstate__().items() if name not in new})
    assert (earlier.skipped, earlier.rollbacks) == (2, 0)
    run(Model(), batches(2), earlier)
    assert len(copy.deepcopy(earlier).state_dict()["divergences"]["curve"]["recent"]) == 2


def cli(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(("policy", "last"), [("rollback", [10, 20, 50]), ("warn", [10, 20])])
def test_files_from_a_bad_stretch_say_so_and_are_not_averaged(policy, last):
    every = ModelCheckpoint("run", "{step}", every_n_train_steps=10, save_top_k=-1)
    # The loss of step 25 is high by chance. The last save is in the batch that shows the divergence.
    run(Model(), dying(50, range(26, 50)), DivergenceGuard(window=WINDOW, on_divergence=policy), every)
    with pytest.warns(LightningKitWarning, match="within a rise .* step 25 and may have passed"):
        kit.export_weights("run/step=30.ckpt", "bad.ckpt")
    assert kit.read_metadata("bad.ckpt")["suspect_from"] == 25
    assert "suspect_from: 25" in cli("inspect", "run/step=30.ckpt")
    listing = cli("ls", "run")
    assert re.findall(r"step=(\d+).*loss rising from step 25", listing) == ["40", "30"]
    assert re.findall(r"step=(\d+).*diverged at step 25", listing) == ([] if 50 in last else ["50"])

    cli("average", "run", "--last", str(len(last)), "--out", "mean.ckpt")
    used = torch.load("mean.ckpt")["lightning_kit"]["averaged_from"]
    assert sorted(torch.load(path)["global_step"] for path in used) == last
    kit.average_checkpoints(["run/step=30.ckpt", "run/step=50.ckpt"], "named.ckpt")
    assert kit.read_metadata("named.ckpt")["suspect_from"] == 25


def levels(*stretches):
    """Batches for `Level`, from pairs of a loss and its number of steps."""
    return [torch.tensor(float(loss)) for loss, count in stretches for _ in range(count)]


@pytest.mark.parametrize(("every", "copied"), [(10, 80), (18, 18)])
def test_a_run_that_recovers_twice_warns_once_and_keeps_one_copy_of_its_own(every, copied):
    Path("run").mkdir()
    Path("run/before-divergence.ckpt").write_text("the user's")
    data = levels((1, 20), (9, 24), (1, 40), (9, 24), (1, 42))
    saves = saver(every)
    _, messages = run(Level(), data, DivergenceGuard(window=WINDOW), saves)
    assert len(messages) == 1
    assert files()[:-1] == ["before-divergence-v1.ckpt", "before-divergence.ckpt"]
    assert Path("run/before-divergence.ckpt").read_text() == "the user's"
    # The file of step 72 is from within the first rise, and so replaces no good one.
    assert torch.load("run/before-divergence-v1.ckpt")["global_step"] == copied
    assert not {"diverged_at", "suspect_from"} & kit.read_metadata(saves.best_model_path).keys()


def test_an_unconfirmed_copy_goes_when_training_ends():
    saves = ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer, _ = run(Model(), dying(21, [20]), DivergenceGuard(window=WINDOW), saves)
    trainer.save_checkpoint("run/final.ckpt")
    assert torch.load("run/step=21.ckpt")["lightning_kit"]["divergence"]["good_step"] == 20
    assert not [name for name in files() if "before" in name]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_unconfirmed_copy_goes_after_a_resume_unless_it_is_anothers_by_now(is_replaced):
    killed_at(21, dying(30, [20]), saver(1))
    if is_replaced:
        torch.save({**torch.load("run/before-divergence.ckpt"), "epoch": 7}, "run/before-divergence.ckpt")
    run(Model(), batches(30), DivergenceGuard(window=WINDOW), saver(1), ckpt_path="run/step=21.ckpt")
    assert ("before-divergence.ckpt" in files()) == is_replaced


def test_a_slow_rise_keeps_the_file_from_before_it_stood_out():
    # The margin is a thousandth, so the first steps are high, but not far.
    data = levels((1, 18), (1.0005, 6), (9, 24))
    with pytest.raises(
        DivergenceError, match=r"step 18,.*is left, but \S*before-divergence.ckpt is from before it"
    ):
        run(Level(), data, DivergenceGuard(window=WINDOW, on_divergence="raise"), saver(2))
    assert torch.load("run/before-divergence.ckpt")["global_step"] == 20


def test_a_second_fit_finds_its_own_level():
    guard = DivergenceGuard(window=WINDOW, on_divergence="raise")
    trainer, _ = run(model := Level(), levels((1, 20)), guard)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, DataLoader(levels((9, 30)), None))
    assert trainer.global_step == 50
    assert guard.state_dict()["divergences"]["curve"]["normal"]["median"] == 9


@pytest.mark.parametrize(("policy", "allowed"), [("warn", 0), ("raise", 0), ("rollback", 0), ("rollback", 1)])
def test_each_message_names_the_remedy_for_a_rise_by_design(policy, allowed):
    guard = DivergenceGuard(window=WINDOW, on_divergence=policy, max_rollbacks=allowed)
    try:
        _, (message,) = run(Level(), levels((1, 20), (9, 24)), guard)
    except DivergenceError as error:
        message = str(error)
    assert "If it rises by design, pass on_divergence='ignore'." in message


def test_a_fit_that_ends_high_in_a_rise_warns_and_keeps_the_good_file():
    data = dying(40, range(22, 40))
    _, (message,) = run(Model(), data, DivergenceGuard(window=WINDOW), saver())
    good = Path("run/before-divergence.ckpt").resolve()
    assert "may have been diverging as it ended: its loss began to rise at step 22," in message
    assert f"The last good checkpoint is {good.as_posix()}." in message
    assert "learning rate rose" not in message
    run(before := Model(), data[:20])
    assert_identical(torch.load(good)["state_dict"], weights(before))


@pytest.mark.parametrize(("high", "warnings"), [(11, 0), (12, 1)])
def test_a_few_high_steps_at_the_end_are_no_alarm(high, warnings):
    _, messages = run(Level(), levels((1, 20), (9, high)), DivergenceGuard(window=WINDOW), saver())
    assert len(messages) == warnings
    assert files().count("before-divergence.ckpt") == warnings


class Scheduled(Model):
    """Its rate is multiplied by `gamma` after 40 steps."""

    def __init__(self, gamma):
        super().__init__()
        self.gamma = gamma

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.head.parameters(), lr=0.001)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [40], self.gamma)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_a_typo_in_the_schedule_is_named_and_the_remedy_works():
    def fit(model, **options):
        return run(model, batches(70), DivergenceGuard(window=WINDOW), saver(), **options)

    _, (message,) = fit(Scheduled(gamma=1e5))
    assert "The learning rate rose from 0.001 to 100." in message
    assert "A resume restores the old learning rate and schedule" in message
    assert "with load_weights and start a new fit" in message
    assert "last-finite.ckpt" in files()  # The weights have exploded, so it holds the same step.
    good = re.search(r"last good checkpoint is (\S+/before-divergence\.ckpt)", message)[1]

    _, messages = fit(Scheduled(gamma=0.1), ckpt_path=good, max_epochs=2)
    assert "The learning rate rose from 0.001 to 100." in messages[-1]

    kit.load_weights(model := Scheduled(gamma=0.1), good, weights="training")
    trainer, messages = fit(model)
    assert messages == []
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-4)


def test_a_stop_after_bad_steps_gives_the_rate_too():
    with pytest.raises(DivergenceError, match=r"bad steps in a row.*rate rose from 0.001 to 1e\+30\."):
        run(Scheduled(gamma=1e33), batches(50), DivergenceGuard(window=WINDOW, max_skips=2))
