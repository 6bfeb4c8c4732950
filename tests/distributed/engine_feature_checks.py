"""Exact resumes, executables, watching, the guard and the NaN mark under FSDPStrategy and DeepSpeed."""

import math
import signal
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.utilities.exceptions import SIGTERMException
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from lightning_kit import (
    CheckpointError,
    ConfigError,
    DivergenceGuard,
    EMACallback,
    ExactResume,
    ExecutableMetadataCallback,
    LightningKitError,
    LightningKitWarning,
    TrainableOnlyCheckpoint,
    WatchCallback,
    export_weights,
    load_executable,
    load_weights,
    read_metadata,
)
from lightning_kit.trainer.backends import backend_of
from lightning_kit.watch.statistics import SAMPLE_SIZE, summarize
from tests.averaging import assert_close
from tests.distributed.engine_checks import (
    DECAY,
    InUnits,
    Net,
    Steps,
    assert_rounded,
    averaged,
    fit,
    new_folder,
    same_batch,
    under,
)
from tests.distributed.models import Uneven
from tests.guard.runs import batches, run, without
from tests.helpers import assert_identical, loader
from tests.nonfinite.test_last_finite import mark
from tests.resume_helpers import Rows, every_step, noise, saved_files


@contextmanager
def warnings_of_rank_zero():
    """Every rank gets them as the block ends, so that all fail together."""
    said = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield said
    shared = [[str(each.message) for each in caught if each.category is LightningKitWarning]]
    dist.broadcast_object_list(shared)
    said += shared[0]


class Dropping(Uneven):
    def __init__(self):
        super().__init__()
        self.head[1], self.draws = nn.Dropout(0.3), []

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]).float(), batch[1].float())

    def training_step(self, batch, batch_idx):
        self.draws.append(noise())
        return self.loss(batch) * self.draws[-1] / 8

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.01)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def resumable(make_trainer, engine, *callbacks, length=4, kind=Dropping, path=None, **options):
    """What a run ends with, and what it drew on the way."""
    pl.seed_everything(1, verbose=False)
    torch.manual_seed(1 if path is None else 2)
    trainer = make_trainer(
        ExactResume(), EMACallback(DECAY, warmup="debias"), *callbacks, **engine.options(), **options
    )
    data = DataLoader(loader(2 * length).dataset, 8, shuffle=True)
    trainer.fit(model := kind(), data, same_batch(), ckpt_path=path)
    return [engine.masters(trainer), averaged(engine, trainer), trainer.global_step], model.draws


@under(
    *("fsdp-accumulate", "fsdp-sharded-fp16-accumulate"),
    *("zero1-accumulate", "zero2-fp16-accumulate", "zero3-bf16-accumulate"),
)
def check_a_resume_is_exact(make_trainer, engine):
    class Sender(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if (trainer.global_rank, trainer.current_epoch, batch_idx) == (1, 1, 0):
                signal.raise_signal(signal.SIGTERM)

    whole, draws = resumable(make_trainer, engine, every_step(folder := new_folder()))
    last = ModelCheckpoint(new_folder(), save_last=True, save_top_k=0)
    with pytest.raises(SIGTERMException):
        resumable(make_trainer, engine, last, Sender())
    for path, trained in ((saved_files(folder)[0], 2), (last.last_model_path, 6)):
        resumed, later_draws = resumable(make_trainer, engine, path=path)
        assert_identical(resumed, whole)
        assert later_draws == draws[trained:]


@under("zero2-accumulate")
def check_a_step_that_spans_two_epochs_is_not_cut_by_a_save(make_trainer, engine):
    options, folder = {"length": 3, "max_epochs": 3}, new_folder()
    by_epoch = ModelCheckpoint(folder / "epochs", "{epoch}", save_top_k=-1)
    last = ModelCheckpoint(folder / "end", save_last=True, save_top_k=0, every_n_train_steps=100)
    whole, _ = resumable(make_trainer, engine, every_step(folder), by_epoch, last, **options)
    assert read_metadata(last.last_model_path)["step"] == whole[-1]
    for path in saved_files(folder)[1:]:
        assert_identical(resumable(make_trainer, engine, path=path, **options)[0], whole)
    with warnings_of_rank_zero() as said:
        resumable(make_trainer, engine, path=folder / "epochs/epoch=0.ckpt", **options)
    assert ["in the middle of gradient accumulation" in each for each in said] == [True]


@under("fsdp", "zero2")
def check_running_statistics_resume_on_each_rank_or_the_resume_warns(make_trainer, engine):
    def build():
        (model := Net()).draws = []
        return model

    whole, _ = resumable(make_trainer, engine, every_step(folder := new_folder()), kind=build, max_epochs=1)
    with warnings_of_rank_zero() as said:
        resumed, _ = resumable(make_trainer, engine, kind=build, path=saved_files(folder)[1], max_epochs=1)
    if engine.writes_folders:
        assert_identical(resumed, whole)
    assert ["differed in norm.running_mean" in each for each in said] == [True] * (not engine.writes_folders)


@under("fsdp", "fsdp-sharded-bf16", "zero1", "zero2-bf16", "zero3", "zero3-bf16")
def check_the_executable_holds_the_average(make_trainer, engine):
    path, steps = new_folder() / "model.pt2", Steps(engine)
    fit(make_trainer, engine, Net(), steps, max_epochs=1)
    exporter = ExecutableMetadataCallback(export_path=path)
    trainer = fit(make_trainer, engine, Net(), EMACallback(DECAY, warmup="debias"), exporter, max_epochs=1)
    assert_identical(engine.masters(trainer), steps.states[-1])
    if dist.get_rank() == 0:
        (oracle := Net().eval()).load_state_dict(steps.average())
        x = loader(1, 5).dataset.tensors[0]
        dtype = torch.float32 if "fsdp" in engine else engine.dtype
        tolerance = max(1e-5, 4 * torch.finfo(engine.dtype).eps)
        found = load_executable(path)(x.to(dtype)).float()
        torch.testing.assert_close(found, oracle(x), rtol=tolerance, atol=tolerance)


@under("fsdp", "zero2", "zero3")
def check_the_best_files_part_is_exported_and_the_module_left_alone(make_trainer, engine):
    folder, steps = new_folder(), Steps(engine)
    exporter = ExecutableMetadataCallback(
        export_path=folder / "head.pt2", export_module="head", export_best=True
    )
    worst = ModelCheckpoint(folder, monitor="step", mode="min")
    kit = [
        EMACallback(DECAY, warmup="debias"),
        *([] if engine.writes_folders else [TrainableOnlyCheckpoint()]),
    ]
    trainer = fit(make_trainer, engine, InUnits(), *kit, exporter, worst, steps)
    assert_identical(engine.masters(trainer), steps.states[-1])
    assert_rounded(engine.computed_with(trainer), steps.average())
    if dist.get_rank() == 0:
        del steps.states[5:]
        (oracle := InUnits()).load_state_dict(steps.average())
        x = torch.randn(5, 131)
        torch.testing.assert_close(load_executable(folder / "head.pt2")(x), oracle.head(x))
        assert read_metadata(folder / "head.pt2")["step"] == 4


@under("zero1", "zero3")
def check_a_folder_without_its_frozen_parameters_exports_only_what_is_whole(make_trainer, engine):
    path, steps, settings = new_folder() / "one.ckpt", Steps(engine), {"exclude_frozen_parameters": True}
    options = {"settings": settings, "max_epochs": 1}
    fit(make_trainer, engine, Net(), EMACallback(DECAY, warmup="debias"), steps, **options).save_checkpoint(
        path
    )
    if dist.get_rank() == 0:
        for kind in ("safetensors", "lightning"):
            with pytest.raises(CheckpointError, match=r"exclude_frozen_parameters, and lacks base.0.weight"):
                export_weights(path, path.with_name("out"), format=kind)
        with pytest.raises(CheckpointError, match="4 not in the file"):
            load_weights(Net(), path)
        export_weights(path, path.with_name("out"), submodule="head")
        assert_close(load_file(path.with_name("out"))["0.weight"], steps.average()["head.0.weight"])
    if engine.stage > 1:
        fit(make_trainer, engine, Net(), **options).save_checkpoint(path := path.with_name("plain.ckpt"))
        if dist.get_rank() == 0:
            with pytest.warns(LightningKitWarning, match="exclude_frozen_parameters"):
                export_weights(path, path.with_name("out"))


class Plain(Uneven):
    """Without running statistics, two ranks' step is that of one process on both their batches."""

    overflows = ()
    loss = Dropping.loss
    training_step = Net.training_step

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1, momentum=0.5)


def own_batches(count=4):
    return batches(2 * count)[dist.get_rank() :: 2]


def on(engine, make_trainer, model, data, *callbacks, **options):
    """The Trainer, and rank zero's warnings."""
    trainer, said = run(model, data, *callbacks, build=make_trainer, **engine.options(), **options)
    dist.broadcast_object_list(shared := [said])
    return trainer, shared[0]


@under(
    *("fsdp", "fsdp-fp16-accumulate", "fsdp-whole", "zero1", "zero2-accumulate", "zero3-accumulate"),
    *("zero2-fp16", "zero3-bf16", "zero1-bf16-wide", "zero2-offload"),
    *("zero1-overlap-accumulate", "zero2-overlap-accumulate"),
)
def check_the_watched_numbers_are_those_of_one_process(make_trainer, engine):
    def watching():
        return WatchCallback(["all", "activations"], log_freq=1, on_nonfinite="raise")

    plain, _ = on(engine, make_trainer, Plain(), own_batches())
    trainer, said = on(engine, make_trainer, Plain(), own_batches(), watching(), logger=Rows())
    assert_identical(engine.masters(trainer), engine.masters(plain))
    assert not said
    if dist.get_rank():
        return
    # Lightning and DeepSpeed each divide the loss by the number of accumulated batches.
    count, alone = trainer.accumulate_grad_batches, Plain()
    alone.training_step = lambda batch: alone.loss(batch) / (1 if "fsdp" in engine else count)
    options = {"logger": Rows(), "accumulate_grad_batches": 2 * count}
    expected = run(alone, batches(8), watching(), **options)[0].logger.rows
    assert [step for step, _ in trainer.logger.rows] == [step for step, _ in expected] == [*range(4 // count)]
    tolerance = max(1e-4, 16 * torch.finfo(engine.dtype).eps)
    for (_, found), (_, wanted) in zip(trainer.logger.rows, expected, strict=True):
        assert found.keys() == wanted.keys()
        for key in [key for key in wanted if not key.startswith("activation")]:  # Those are rank zero's.
            assert found[key] == pytest.approx(wanted[key], rel=tolerance, abs=tolerance / 100), key


@under("fsdp-fp16", "zero2-fp16-accumulate", "zero3-fp16")
def check_an_overflow_is_no_alarm(make_trainer, engine):
    def overflowing():
        (model := Plain()).overflows = (1,)
        return model

    plain, _ = on(engine, make_trainer, overflowing(), own_batches(6))
    callbacks = guard, _ = DivergenceGuard(on_nonfinite="raise"), WatchCallback(log_freq=1)
    trainer, said = on(engine, make_trainer, overflowing(), own_batches(6), *callbacks, logger=Rows())
    assert_identical(engine.masters(trainer), engine.masters(plain))
    assert (guard.skipped, said) == (0, [])
    if dist.get_rank() == 0:
        norms = [row["grad_norm/total"] for _, row in trainer.logger.rows if "guard/skipped" not in row]
        assert len(norms) == 6 // trainer.accumulate_grad_batches - 1
        assert all(map(math.isfinite, norms))


@under("fsdp-fp16", "zero2-fp16", "zero3")
def check_watching_names_a_nan_of_one_rank_on_all(make_trainer, engine):
    data = own_batches()
    if dist.get_rank() == 1:
        data[1][0][3, 5] = torch.nan
    _, said = on(engine, make_trainer, Plain(), data, WatchCallback("all", 1), logger=Rows())
    assert ["NaN or inf at step 1, in the gradients of head.0.weight" in each for each in said] == [True]
    with pytest.raises(LightningKitError, match=r"at step 1, in the gradients of head.0.weight"):
        on(engine, make_trainer, Plain(), data, WatchCallback(on_nonfinite="raise"), logger=Rows())


@under(
    *("fsdp", "fsdp-fp16-accumulate", "fsdp-bf16-kept"),
    *(
        "zero1-accumulate",
        "zero1-bf16-wide",
        "zero2-fp16",
        "zero2-bf16-accumulate",
        "zero2-offload-accumulate",
    ),
    *("zero3", "zero3-fp16-accumulate", "zero3-bf16-offload-accumulate"),
    *("zero1-overlap-accumulate", "zero2-overlap-accumulate"),
)
def check_a_guarded_run_equals_one_without_the_bad_batch(make_trainer, engine):
    def ending(data, *callbacks):
        trainer, said = on(
            engine, make_trainer, Net(), data, ema := EMACallback(DECAY, warmup="debias"), *callbacks
        )
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale = scaler.get_scale() if scaler else getattr(trainer.optimizers[0], "loss_scale", 1)
        return [engine.masters(trainer), averaged(engine, trainer), ema.num_updates, scale], said

    data, guard = own_batches(8), DivergenceGuard()
    if dist.get_rank() == 1:
        data[2][0][3, 5] = torch.nan
    guarded, said = ending(data, guard)
    assert_identical(guarded, ending(without(data, *((2, 3) if "accumulate" in engine else (2,))))[0])
    assert (guard.skipped, len(said)) == (1, 1)
    assert "Rank 1: The cause is in the input: batch.0 has NaN in sample 3 of 8" in said[0]


@under("fsdp", "zero2-bf16", "zero3")
def check_a_rollback_is_refused(make_trainer, engine):
    with pytest.raises(ConfigError, match=r"cannot roll this run back: \w+ keeps the weights"):
        on(engine, make_trainer, Net(), own_batches(2), DivergenceGuard(on_divergence="rollback"))


@under("fsdp", "zero2-bf16", "zero3")
def check_a_spike_is_skipped_and_a_bad_layer_is_named(make_trainer, engine):
    class Root(nn.Module):
        def forward(self, x):
            return x + (x * 0).sqrt() if self.is_bad else x

    class Rooted(Plain):
        def __init__(self):
            super().__init__()
            self.head[1] = self.__dict__["root"] = Root()

        def training_step(self, batch, batch_idx):
            self.root.is_bad = bool(batch[1][0, 0] == 0)
            return self.loss(batch)

    data, guard = own_batches(20), DivergenceGuard(spike_sigmas=6, window=16)
    data[2][1][0, 0] = 0
    data[18][1] += 50 * dist.get_rank()
    guarded, said = on(engine, make_trainer, Rooted(), data, guard)
    clean, _ = on(engine, make_trainer, Rooted(), without(data, 2, 18))
    assert_identical(engine.masters(guarded), engine.masters(clean))
    assert guard.skipped == 2
    assert "arose in the backward of head.1 (Root), in SqrtBackward" in said[0], said
    assert said[1].endswith("batch=18-rank=1.pt.")


@under("fsdp", "fsdp-sharded", "zero1", "zero2-bf16", "zero3")
def check_weights_that_go_to_nan_on_one_rank_leave_a_finite_checkpoint(make_trainer, engine):
    def spoil(trainer, module, *_):
        if trainer.global_step == 3:
            backend, weight = backend_of(module), module.head[3].bias  # Rank one holds its last element.
            part = backend.master(weight).clone()
            backend.write(weight, part.fill_(math.nan) if dist.get_rank() == 1 else part)
            backend.publish(module, [weight])

    folder, steps = new_folder(), Steps(engine)
    saver = partial(ModelCheckpoint, folder, save_last=True, save_top_k=0, every_n_train_steps=1)
    kit = partial(EMACallback, DECAY)
    spoiler = LambdaCallback(on_train_batch_end=spoil)
    _, said = on(engine, make_trainer, Plain(), own_batches(3), kit(), steps, spoiler, saver())
    assert ["no longer finite" in each and "last-finite.ckpt" in each for each in said] == [True]
    dist.barrier()
    assert mark(folder / "last.ckpt")["tensors"]["training"] == ["head.3.bias"]
    load_weights(loaded := Plain(), folder / "last-finite.ckpt", weights="training")
    assert_identical(loaded.head[0].weight.detach(), steps.states[2]["head.0.weight"])
    with pytest.raises(CheckpointError, match=r"Export last-finite.ckpt instead"):
        export_weights(folder / "last.ckpt", folder / "out", weights="training")

    with pytest.raises(CheckpointError, match=r"is marked.*last-finite\.ckpt,"):
        on(engine, make_trainer, Plain(), own_batches(3), kit(), ckpt_path=folder / "last.ckpt")
    options = {"ckpt_path": folder / "last-finite.ckpt"}
    trainer, said = on(engine, make_trainer, Plain(), own_batches(3)[2:] * 3, kit(), **options)
    assert_identical(engine.masters(trainer), steps.states[3])


@under("fsdp", "zero2", "zero3")
def check_manual_steps_with_all_of_them_together(make_trainer, engine):
    class Manual(InUnits):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.tail[0] = False, nn.Identity()

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    def ending(data, *callbacks, **options):
        trainer, _ = on(
            engine, make_trainer, Manual(), data, EMACallback(DECAY, warmup="debias"), *callbacks, **options
        )
        return engine.masters(trainer), averaged(engine, trainer)

    def kit():
        return ExactResume(0), DivergenceGuard(), WatchCallback("all", 1)

    data, folder, logger = own_batches(), new_folder(), Rows()
    data[2][0][3, 5] = torch.nan if dist.get_rank() else 0
    whole = ending(data, *kit(), every_step(folder), logger=logger)
    assert_identical(whole, ending(without(data, 2)))
    assert_identical(whole, ending(data, *kit(), logger=Rows(), ckpt_path=saved_files(folder)[0]))
    assert dist.get_rank() or sum("grad_norm/total" in row for _, row in logger.rows) == 3


@under("fsdp", "zero2", "zero3")
def check_a_large_tensors_histogram_is_that_of_the_whole(make_trainer, engine):
    (model := Plain()).base = nn.Sequential(nn.Linear(128, 515), nn.Linear(515, 131))
    trainer, _ = on(engine, make_trainer, model, own_batches(1))
    whole, backend = engine.masters(trainer)["base.1.weight"], backend_of(model)
    assert whole.numel() > SAMPLE_SIZE
    (found,) = summarize([model.base[1].weight], backend, histograms=True)
    (wanted,) = summarize([whole], backend_of(), histograms=True)
    assert found == wanted._replace(norm=pytest.approx(wanted.norm))


@under("fsdp", "fsdp-bf16", "zero1", "zero2-bf16", "zero3")
def check_compare_scores_both_sets_and_leaves_training_alone(make_trainer, engine):
    def run(*callbacks):
        trainer = fit(make_trainer, engine, Net(), *callbacks)
        return engine.masters(trainer), {name: float(each) for name, each in trainer.callback_metrics.items()}

    trained, alone = run()
    _, usual = run(EMACallback(DECAY))
    compared, both = run(EMACallback(DECAY, compare=True))
    assert_identical(compared, trained)
    assert both == {"val_loss": usual["val_loss"], "val_loss_training": alone["val_loss"]}
    assert usual != alone
