"""Real signals, sent to runs in processes of their own. One launcher forks them, to import Lightning once."""

import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.environments import SLURMEnvironment

import lightning_kit
from lightning_kit import ExactResume
from tests.helpers import assert_identical, make_trainer, run_python
from tests.resume_helpers import Noisy, outcome, shuffled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and signals process groups")


class Sender(pl.Callback):
    """Signals this run's process group, workers included, at the given call of a hook."""

    def __init__(self, hook, call, *numbers):
        self.calls_left, self.numbers = call, numbers
        setattr(self, hook, self.send)

    def send(self, *_):
        self.calls_left -= 1
        for number in self.numbers if self.calls_left == 0 else ():
            assert os.getpgrp() == os.getpid()
            # From outside, as a scheduler would: workers do obey a SIGTERM from the training process.
            command = f"kill -s {number.name.removeprefix('SIG')} -- -{os.getpid()}"
            subprocess.run(["sh", "-c", command], start_new_session=True, check=True)
            time.sleep(0.1)  # Time for the workers to die, if they are going to.


def job(folder, callbacks, workers=0, every=1000, **options):
    os.setpgrp()
    pl.seed_everything(0)
    best = ModelCheckpoint(folder, "best", monitor="val_loss", enable_version_counter=False)
    last = ModelCheckpoint(
        folder, save_last=True, save_top_k=0, every_n_train_steps=every, enable_version_counter=False
    )
    options = {"max_epochs": 3, "accumulate_grad_batches": 3, **options}
    trainer = make_trainer(ExactResume(), best, last, *callbacks, **options)
    trainer.fit(Noisy(), shuffled(20, num_workers=workers), shuffled(6), ckpt_path="last")
    best_weights = torch.load(best.best_model_path)["state_dict"]
    torch.save({**outcome(trainer), "best": [best.best_model_score, best_weights]}, Path(folder, "result.pt"))


def start(folder, *callbacks, **options):
    process = multiprocessing.get_context("fork").Process(
        target=job, args=(folder, callbacks), kwargs=options
    )
    process.start()
    return process


def finish(folder, *callbacks, **options):
    process = start(folder, *callbacks, **options)
    process.join(60)
    process.kill()
    return process.exitcode


def result(folder):
    return torch.load(Path(folder, "result.pt"))


def saved_position(folder):
    position = torch.load(Path(folder, "last.ckpt"))["lightning_kit"]["resume"]["position"]
    return position["epoch"], position["batch"], position["next"]


def check_signals():
    assert finish("whole") == 0
    assert saved_position("whole") == (3, 0, "epoch_start")
    for number, exit_code in ((signal.SIGTERM, 0), (signal.SIGINT, 1)):
        folder = number.name
        # Each run resumes the one before it. An epoch has 10 batches, and steps after 3, 6, 9 and 10.
        for hook, call, workers, position in (
            ("on_after_backward", 4, 2, (0, 6, "validation")),
            ("on_validation_batch_start", 2, 0, (0, 10, "validation")),
            ("on_train_epoch_end", 2, 0, (2, 3, "validation")),
        ):
            assert finish(folder, Sender(hook, call, number), workers=workers) == exit_code
            assert saved_position(folder) == position
            assert not Path(folder, "result.pt").exists()
        assert finish(folder) == 0
        assert_identical(result(folder), result("whole"))

    assert finish("twice", Sender("on_after_backward", 4, signal.SIGINT, signal.SIGINT)) == 1
    assert not Path("twice/last.ckpt").exists()

    assert finish("late", Sender("on_train_epoch_end", 3, signal.SIGTERM)) == 0
    assert not Path("late/result.pt").exists()
    assert finish("late") == 0
    assert_identical(result("late"), result("whole"))


def check_kills():
    callback, settings = lightning_kit.TrainableOnlyCheckpoint(), {"every": 1, "max_epochs": 12}
    assert finish("long", callback, **settings) == 0
    moments, positions, last = random.Random(0), set(), Path("killed/last.ckpt")
    for _ in range(6):
        before = last.exists() and last.stat().st_mtime_ns
        process = start("killed", callback, **settings)
        while process.is_alive() and (last.exists() and last.stat().st_mtime_ns) == before:
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.05))
        process.kill()
        process.join()
        positions.add(saved_position("killed"))
    assert len(positions) > 3
    assert finish("killed", callback, **settings) == 0
    assert_identical(result("killed"), result("long"))


def test_signals_save_an_exact_step_and_kills_lose_nothing():
    done = run_python("-W", "error:The run continues", "-m", __name__)
    assert "Received SIGTERM: finishing this step first." in done.stderr
    assert "Saved step 2 to" in done.stderr


def test_slurm_requeue_saves_at_the_end_of_the_step(tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" >> requeued\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "7")

    class Send(pl.Callback):
        def on_train_start(self, *_):
            signal.raise_signal(signal.SIGUSR1)

    def fit(*callbacks, path=None, **options):
        trainer = make_trainer(ExactResume(0), *callbacks, accumulate_grad_batches=2, **options)
        trainer.fit(Noisy(), shuffled(), shuffled(2), ckpt_path=path)
        return outcome(trainer)

    whole = fit(Send(), plugins=[SLURMEnvironment()])
    assert Path("requeued").read_text() == "requeue 7\n"
    assert torch.load("hpc_ckpt_1.ckpt")["global_step"] == 1
    assert_identical(fit(path="hpc"), whole)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("signalled", [0, 2])
def test_a_signal_ends_a_validation_after_its_batch_wherever_the_average_stands(signalled, order):
    def signal_once(trainer, module, batch, batch_idx):
        seen.append(batch_idx)
        if batch_idx == signalled:
            signal.raise_signal(signal.SIGTERM)

    def fit(*callbacks, path=None):
        trainer = make_trainer(*[ExactResume(0), lightning_kit.EMACallback(0.5)][::order], *callbacks)
        trainer.fit(Noisy(), shuffled(), shuffled(6), ckpt_path=path)
        return outcome(trainer)

    seen, saver = [], ModelCheckpoint("run", save_last=True, save_top_k=0)
    with pytest.raises(pl.utilities.exceptions.SIGTERMException):
        fit(pl.callbacks.LambdaCallback(on_validation_batch_start=signal_once), saver)
    assert seen == list(range(signalled + 1))
    assert saved_position("run") == (0, 5, "validation")
    assert_identical(fit(path="run/last.ckpt"), fit())


def test_a_signal_in_a_validation_waits_for_the_hook_that_gives_the_weights_back():
    class Rounded(Noisy):
        def on_validation_batch_start(self, *_):
            self.exact = [each.detach().clone() for each in self.parameters()]
            for each in self.parameters():
                each.data.round_(decimals=1)

        def on_validation_batch_end(self, *_):
            for each, exact in zip(self.parameters(), self.exact, strict=True):
                each.data.copy_(exact)

    def fit(*callbacks, path=None):
        trainer = make_trainer(ExactResume(0), *callbacks)
        trainer.fit(Rounded(), shuffled(), shuffled(6), ckpt_path=path)
        return outcome(trainer)

    sender = pl.callbacks.LambdaCallback(on_validation_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(pl.utilities.exceptions.SIGTERMException):
        fit(sender, ModelCheckpoint("run", save_last=True, save_top_k=0))
    assert_identical(fit(path="run/last.ckpt"), fit())


def test_worker_obeys_sigterm_from_its_own_process():
    class Terminate(pl.Callback):
        def on_train_epoch_end(self, trainer, _):
            (worker,) = trainer.train_dataloader._iterator._workers
            worker.terminate()
            worker.join(20)
            exit_codes.append(worker.exitcode)

    exit_codes = []
    trainer = make_trainer(ExactResume(), Terminate(), max_epochs=1)
    trainer.fit(Noisy(), shuffled(2, num_workers=1, persistent_workers=True))
    assert exit_codes == [0]


def test_handlers_of_the_user_are_respected_and_put_back():
    class Check(pl.Callback):
        def on_train_start(self, *_):
            assert signal.getsignal(signal.SIGINT) is handler
            signal.raise_signal(signal.SIGTERM)

    def handler(number, _):
        seen.append(number)

    seen, before = [], {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    trainer = make_trainer(ExactResume(), Check())
    try:
        with pytest.raises(pl.utilities.exceptions.SIGTERMException):
            trainer.fit(Noisy(), shuffled())
        assert [signal.getsignal(number) for number in before] == [handler, handler]
    finally:
        for number, original in before.items():
            signal.signal(number, original)
    assert (seen, trainer.global_step, trainer.received_sigterm) == ([signal.SIGTERM], 1, True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    torch.optim.Adam([torch.zeros(1)]).step()  # Imports the compiler once, and not in each fork.
    gc.freeze()  # Or each fork's collector walks, and so copies, all that was imported.
    check_signals()
    check_kills()
