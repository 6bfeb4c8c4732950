"""What ExactResume relies on in Lightning's loops and torch's loaders."""

import inspect
import signal

import pytest
import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.trainer.connectors.logger_connector import result
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_kit.core.versions import NEEDS
from lightning_kit.resume.fit import NEEDED
from lightning_kit.trainer.lightning import private
from tests.helpers import Model, fit, loader, make_trainer
from tests.resume_helpers import Noisy, shuffled
from tests.versions import needs

pytestmark = needs(*NEEDS["ExactResume"])


@pytest.mark.parametrize("path", NEEDED)
def test_attribute_exists_before_a_fit(path):
    private(make_trainer(), path)


def test_loops_call_their_methods_through_the_instance_and_in_this_order():
    trainer, calls = make_trainer(max_epochs=1), []
    epoch_loop = trainer.fit_loop.epoch_loop

    def record(label, loop, names):
        for name in names.split():

            def method(*arguments, name=name, stock=getattr(loop, name)):  # noqa: B008
                calls.append(f"{label}.{name}")
                return stock(*arguments)

            setattr(loop, name, method)

    record("fit", trainer.fit_loop, "run setup_data _load_combined_loader_states on_run_start on_run_end")
    record("fit", trainer.fit_loop, "on_advance_start on_advance_end")
    record("epoch", epoch_loop, "reset on_run_start advance _on_after_fetch on_advance_end")
    record("val", epoch_loop.val_loop, "run setup_data reset _on_after_fetch _evaluation_step")
    record("val", epoch_loop.val_loop, "_on_evaluation_end")
    trainer.fit(Model(), loader(1), loader(1))
    expected = """
        fit.run fit.setup_data fit._load_combined_loader_states fit.on_run_start val.setup_data
        fit.on_advance_start fit.setup_data
        epoch.reset epoch.on_run_start epoch.advance epoch._on_after_fetch epoch.on_advance_end
        val.run val.setup_data val.reset val._on_after_fetch val._evaluation_step val._on_evaluation_end
        fit.on_advance_end fit.on_run_end
    """
    assert calls == expected.split()


def test_restart_stage_leaves_out_the_epochs_start_hooks():
    class Restart(pl.Callback):
        def on_train_start(self, trainer, _):
            trainer.fit_loop._restart_stage = "restarted_mid_epoch"

        def on_train_epoch_start(self, trainer, _):
            epochs.append(trainer.current_epoch)

    epochs = []
    fit(Model(), Restart())
    assert epochs == [1]


def test_sigterm_notifier_is_looked_up_when_the_run_begins():
    class Send(pl.Callback):
        def on_train_start(self, *_):
            signal.raise_signal(signal.SIGTERM)

    trainer, seen = make_trainer(Send(), max_steps=2), []
    trainer._signal_connector._sigterm_notifier_fn = lambda number, frame: seen.append(number)
    trainer.fit(Model(), loader())
    assert (seen, trainer.global_step) == ([signal.SIGTERM], 2)


def test_slurm_handler_takes_a_signal_and_a_frame():
    handler = type(make_trainer()._signal_connector)._slurm_sigusr_handler_fn
    assert len(inspect.signature(handler).parameters) == 3


def test_model_checkpoint_writes_last_on_request(tmp_path):
    saver = ModelCheckpoint("saved", save_last=True, save_top_k=0)
    trainer = fit(Model(), saver, max_steps=1)
    (tmp_path / "saved/last.ckpt").unlink()
    saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["last.ckpt"]


def test_combined_loaders_iterator_keeps_the_list_that_it_began_with():
    combined = CombinedLoader([range(3), range(2)], "max_size_cycle")
    originals, combined._flattened = combined._flattened, ["abc", "x"]
    iter(combined)
    combined._flattened = originals
    assert [next(combined)[0] for _ in range(3)] == [["a", "x"], ["b", "x"], ["c", "x"]]


def test_logged_values_are_metrics_that_checkpoints_leave_out():
    class Look(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            logged = trainer.fit_loop.epoch_loop._results["training_step.loss"]
            assert isinstance(logged, result._ResultMetric)
            assert isinstance(logged.meta, result._Metadata)
            assert set(logged.metric_state) == {"value", "cumulated_batch_size"}
            assert (logged._update_count, logged._forward_cache.shape) == (1, ())
            assert "cumulated_batch_size" not in str(trainer.fit_loop.state_dict())

    make_trainer(Look(), max_steps=1).fit(Noisy(), shuffled())
    assert {"fn", "_should", "rank_zero_only"} <= set(inspect.signature(result._Sync).parameters)


def test_torchmetrics_keep_their_state_in_plain_attributes():
    metric = Noisy().mean
    metric.update(1.0)
    assert metric.update_called
    assert {*metric.metric_state, "_update_count"} <= set(vars(metric))


def test_persistent_workers_keep_their_first_sampler():
    persistent = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert persistent._iterator is None
    first = persistent._index_sampler
    assert first is persistent.batch_sampler
    list(persistent)
    vars(persistent)["batch_sampler"] = [[1]]
    assert [batch.item() for batch in persistent] == [0, 1]
    assert persistent._iterator._index_sampler is first


class Counting(IterableDataset):
    place = 0

    def __iter__(self):
        for _ in range(99):
            self.place += 1
            yield self.place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_stateful_loader_knows_what_its_workers_reported_and_have_been_asked_for():
    stateful = StatefulDataLoader(Counting(), None, num_workers=1, persistent_workers=True)
    batches = iter(stateful)
    assert next(batches) == 1
    assert batches._worker_snapshots["worker_0"].get_state()["dataset_state"] == {"place": 1}
    assert ([task[0] for task in batches._task_info.values()], batches._workers_status) == ([0, 0], [True])
    assert next(iter(stateful)) == 4
