"""Averages under FSDPStrategy and DeepSpeed. Each check runs on every rank, for each of its set-ups."""

import itertools
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
import torch.distributed as dist
from click.testing import CliRunner
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import FSDPStrategy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import wrap
from torch.utils.data import DataLoader

from lightning_kit import (
    EMA,
    BaseMismatchError,
    CheckpointError,
    ConfigError,
    DivergenceGuard,
    EMACallback,
    ExactResume,
    ExecutableMetadataCallback,
    HparamLogger,
    LightningKitWarning,
    PostHocEMACallback,
    TrainableOnlyCheckpoint,
    WatchCallback,
    export_weights,
    load_weights,
    read_metadata,
    reconstruct_ema,
    use_weights,
)
from lightning_kit.cli import main
from lightning_kit.core.attached import attached
from lightning_kit.ema.averages import Averages
from lightning_kit.trainer.backends import backend_of
from tests import helpers
from tests.averaging import Trajectory, assert_close, debiased, recursive
from tests.distributed.engines import plain_name
from tests.distributed.models import Uneven
from tests.helpers import assert_identical, loader

DECAY = 0.8
FSDP = "fsdp", "fsdp-sharded"
ZERO = "zero1", "zero2-bf16", "zero3-bf16"
_numbers = itertools.count()


def under(*names):
    def mark(check):
        check.engines = names
        return check

    return mark


class Norm(nn.BatchNorm1d):
    """Engines differ in whether they cast buffers, and a CPU takes no mixture."""

    def __init__(self):
        super().__init__(2, affine=False)

    def forward(self, x):
        return super().forward(x.to(self.running_mean.dtype)).to(x.dtype)


class Net(Uneven):
    """With running statistics, tied weights, and layers that no inner unit holds."""

    def __init__(self, seed=0, overflows=()):
        super().__init__(seed=seed)
        self.overflows = overflows
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.norm, self.first, self.second = Norm(), nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(self.norm(super().forward(x))).tanh())

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]).float(), batch[1].float())

    def training_step(self, batch, batch_idx):
        overflows = batch_idx in self.overflows and self.global_rank == 1
        return self.loss(batch) * (1e30 if overflows else 1)


class InUnits(Net):
    """Lightning can run an FSDP model a second time only if it wraps all its layers itself."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.tail = nn.Sequential(self.norm, self.first, nn.Tanh(), self.second)
        del self.norm, self.first, self.second

    def configure_model(self):
        if isinstance(self.trainer.strategy, FSDPStrategy) and not isinstance(
            self.tail, FullyShardedDataParallel
        ):
            for name, layers in list(self.named_children()):
                setattr(self, name, wrap(layers, device_id=self.trainer.strategy.root_device))

    def forward(self, x):
        return self.tail(Uneven.forward(self, x))


class Steps(pl.Callback):
    """The whole weights after each real step, and the module's at each validation."""

    def __init__(self, engine):
        self.engine, self.states, self.validated = engine, [], []

    def on_train_start(self, trainer, module):
        self.states.append(self.engine.masters(trainer))

    def on_train_batch_end(self, trainer, module, *_):
        state = self.engine.masters(trainer)
        if not torch.equal(state["head.0.weight"], self.states[-1]["head.0.weight"]):
            self.states.append(state)

    def average(self):
        last = self.states[-1]
        return {n: debiased(self.states, n, DECAY) if t.is_floating_point() else t for n, t in last.items()}


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_metrics(self, metrics, step):
        self.values.update(metrics)

    def log_hyperparams(self, params):
        self.values.update(params)


def new_folder():
    """A launch after a failed one has the same working folder, and another port."""
    return Path(f"engine-{os.environ['MASTER_PORT']}-{next(_numbers)}")


def fit(make_trainer, engine, model, *callbacks, ckpt_path=None, settings=(), **options):
    trainer = make_trainer(*callbacks, **engine.options(**dict(settings)), **options)
    trainer.fit(model, loader(4 * trainer.world_size), same_batch(), ckpt_path=ckpt_path)
    return trainer


def same_batch():
    """One batch, of which every rank gets a copy."""
    x, y = loader(1).dataset.tensors
    return DataLoader([(x, y)] * dist.get_world_size(), batch_size=None)


def tested(make_trainer, engine, model, *callbacks, **options):
    trainer = make_trainer(*callbacks, **engine.options())
    return trainer.test(model, same_batch(), verbose=False, **options)[0]["test_loss"]


def averaged(engine, trainer, name="ema"):
    with use_weights(trainer.lightning_module, name):
        return engine.computed_with(trainer)


def parameters(state):
    return {name: t for name, t in state.items() if name.endswith(("weight", "bias"))}


def assert_rounded(actual, expected):
    for name, tensor in actual.items():
        step = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
        torch.testing.assert_close(tensor.double(), expected[name].double(), rtol=max(step, 1e-5), atol=1e-6)


def one_process_loss(kind, state, engine):
    (model := kind().eval()).load_state_dict(state)
    tolerance = 1e-5 if engine.dtype == torch.float32 else 4 * torch.finfo(engine.dtype).eps
    return pytest.approx(model.loss(same_batch().dataset[0]).item(), rel=tolerance)


@under(
    *("fsdp", "fsdp-sharded-bf16-kept", "fsdp-fp16-accumulate", "fsdp-whole", "fsdp-hybrid"),
    *(f"zero{n}{rest}" for n in "123" for rest in ("", "-bf16-accumulate", "-fp16", "-fp16-accumulate")),
    *("zero1-bf16-wide", "zero2-bf16-offload", "zero3-bf16-offload"),
)
def check_the_average_follows_the_masters_and_leaves_training_alone(make_trainer, engine):
    folder, overflows = new_folder(), (1,) if "fp16" in engine else ()
    plain = fit(make_trainer, engine, Net(overflows=overflows), steps := Steps(engine))
    expected, plain_weights = steps.average(), engine.computed_with(plain)
    count = 8 // plain.accumulate_grad_batches - 2 * len(overflows)
    assert len(steps.states) == count + 1

    logger, ema = Recorder(), EMACallback(DECAY, warmup="debias")
    callbacks = (
        *(ema, HparamLogger(), ModelCheckpoint(folder, "last")),
        PostHocEMACallback(0.1, snapshot_every_n_steps=3, dirpath=folder / "posthoc"),
    )
    options = {"logger": dist.get_rank() == 0 and logger, "log_every_n_steps": 1, "num_sanity_val_steps": 1}
    trainer = fit(make_trainer, engine, model := Net(overflows=overflows), *callbacks, **options)
    assert_rounded(engine.computed_with(trainer), expected)
    with use_weights(model, "training"):
        assert_identical(engine.masters(trainer), steps.states[-1])
        assert_identical(engine.computed_with(trainer), plain_weights)
    assert ema.num_updates == count
    assert_rounded(averaged(engine, trainer), expected)
    ema.copy_to(copy := Net(seed=1))
    assert_identical(copy.first.weight.detach(), averaged(engine, trainer)["first.weight"].float())
    assert trainer.callback_metrics["val_loss"].item() == one_process_loss(Net, expected, engine)

    trained = [name for name, parameter in Net().named_parameters() if parameter.requires_grad]
    shadow = attached(model, Averages).by_name["ema"].shadow
    sizes = [None] * dist.get_world_size()
    dist.all_gather_object(sizes, sum(shadow[name].numel() for name in trained))
    total = sum(expected[name].numel() for name in trained)
    assert sum(sizes) == total * (2 if "whole" in engine or "hybrid" in engine else 1)
    if dist.get_rank():
        return

    assert logger.values["_num_params/trainable"] == total
    assert logger.values["_num_params/total"] == sum(each.numel() for each in Net().parameters())
    last = torch.cat([steps.states[-1][name].double().flatten() for name in shadow])
    distance = (torch.cat([expected[name].flatten() for name in shadow]) - last).norm() / last.norm()
    assert logger.values["ema/distance"] == pytest.approx(distance.item(), rel=1e-4)
    for name, tensor in reconstruct_ema(folder / "posthoc", 0.1).items():
        assert_close(tensor, recursive(steps.states, name, lambda n: (1 - 1 / n) ** 7.937204))

    # In one process, and in the masters' precision.
    for weights, state in ((None, expected), ("training", steps.states[-1])):
        load_weights(loaded := Net(seed=1), folder / "last.ckpt", weights=weights)
        for name, tensor in parameters(loaded.state_dict()).items():
            assert_close(tensor, state[name])
        assert loaded.eval().loss(same_batch().dataset[0]).item() == one_process_loss(Net, state, engine)


@under("fsdp", "fsdp-sharded", "fsdp-bf16", *ZERO, "zero2-fp16-accumulate", "zero3")
def check_a_resumed_run_equals_an_uninterrupted_one(make_trainer, engine):
    def run(model, *callbacks, **options):
        kit = [
            EMACallback(DECAY, warmup="debias"),
            EMACallback(0.5, name="fast", evaluate=False, include="head"),
        ]
        kit += [] if engine.writes_folders else [TrainableOnlyCheckpoint()]
        trainer = fit(make_trainer, engine, model, *kit, *callbacks, **options)
        shadows = {name: each.shadow for name, each in attached(model, Averages).by_name.items()}
        score = trainer.callback_metrics["val_loss"]
        states = [engine.masters(trainer), engine.computed_with(trainer), *shadows.values()]
        is_saved = (
            engine.writes_folders or trainer.is_global_zero
        )  # A file has one rank's running statistics.
        return (states, score) if is_saved else list(map(parameters, states))

    folder = new_folder()
    expected = run(Net(), ModelCheckpoint(folder, "{epoch}", save_top_k=-1))
    assert_identical(run(Net(seed=1), ckpt_path=folder / "epoch=0.ckpt"), expected)
    if not engine.writes_folders:
        assert list(read_metadata(folder / "epoch=0.ckpt")["omitted"]) == ["base.0.weight", "base.1.weight"]
        assert (folder / "epoch=0.ckpt").stat().st_size < 100_000
        assert_identical(run(Net(), ckpt_path=folder / "epoch=0.ckpt"), expected)


@under(*FSDP, *ZERO)
def check_a_checkpoint_is_tested_on_its_average(make_trainer, engine):
    folder, steps = new_folder(), Steps(engine)
    trainer = fit(make_trainer, engine, Net(), EMACallback(DECAY, warmup="debias"), steps, max_epochs=1)
    trainer.save_checkpoint(path := folder / "full.ckpt")
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    assert_identical(engine.masters(trainer), steps.states[-1])
    # FSDP's own files hold the running statistics of one rank.
    on_average = one_process_loss(Net, steps.average(), engine)
    on_training = one_process_loss(Net, steps.states[-1], engine)

    scores = [
        tested(
            make_trainer, engine, model := Net(seed=1), EMACallback(DECAY, warmup="debias"), ckpt_path=path
        )
    ]
    assert attached(model, Averages).by_name["ema"].shadow["head.0.weight"].numel() < 7 * 131
    scores.append(
        tested(
            make_trainer,
            engine,
            Net(seed=1),
            EMACallback(DECAY, warmup="debias"),
            ckpt_path=folder / "weights.ckpt",
        )
    )
    scores.append(tested(make_trainer, engine, Net(seed=1), EMACallback(evaluate=False), ckpt_path=path))
    if dist.get_rank() == 0:
        assert scores == [on_average, on_average, on_training]
        assert scores[0] != scores[2]

    if "fsdp" not in engine:  # Lightning cannot wrap this model twice.
        with use_weights(model, "ema"):
            score = tested(make_trainer, engine, model, EMACallback(evaluate=False), ckpt_path=path)
        assert score == scores[0]


@under("fsdp", "zero2-bf16", "zero3-bf16", "zero3")
def check_the_average_follows_the_module_from_run_to_run(make_trainer, engine):
    steps, model = Steps(engine), InUnits()
    trainer = fit(make_trainer, engine, model, EMACallback(DECAY, warmup="debias"), steps, max_epochs=1)
    assert_rounded(engine.computed_with(trainer), steps.average())
    expected = one_process_loss(InUnits, steps.average(), engine)
    assert tested(make_trainer, engine, model, EMACallback(DECAY, warmup="debias")) == expected

    if "fsdp" not in engine:
        model.head[0].bias.requires_grad_(False)  # The optimizer's stretches now begin elsewhere.
    trainer = fit(
        make_trainer,
        engine,
        model,
        ema := EMACallback(DECAY, warmup="debias"),
        later := Steps(engine),
        max_epochs=1,
    )
    assert_rounded(parameters(later.states[0]), {n: t.to(engine.dtype) for n, t in steps.states[-1].items()})
    steps.states += later.states[1:]
    assert ema.num_updates == 8
    found = averaged(engine, trainer)
    del found["head.0.bias"]
    assert_rounded(found, steps.average())

    with pytest.raises(ConfigError, match="an earlier run"):
        helpers.make_trainer(EMACallback(DECAY, warmup="debias")).test(model, same_batch())


@under("fsdp", "zero2-bf16")
def check_an_average_that_is_stale_on_one_rank_is_dropped_on_all(make_trainer, engine):
    trainer = fit(make_trainer, engine, model := Net(), EMACallback(DECAY, warmup="debias"), max_epochs=1)
    model.head[2].bias.detach().zero_()  # One rank holds its only element.
    changed = engine.computed_with(trainer)
    with pytest.warns(LightningKitWarning, match="dropped") if dist.get_rank() == 0 else nullcontext():
        assert_identical(averaged(engine, trainer), changed)


@under("fsdp", "zero2-bf16", "zero3-bf16")
def check_the_average_as_a_teacher_within_a_step(make_trainer, engine):
    def taught(kind):
        class Taught(kind):
            def training_step(self, batch, batch_idx):
                loss = self.loss(batch)
                self.eval()
                with use_weights(self, "ema"), torch.no_grad():
                    self.seen = self.loss(self.transfer_batch_to_device(given, self.device, 0)).item()
                self.train()
                return loss

        return Taught()

    given = [each.to(engine.dtype) for each in same_batch().dataset[0]]
    if "fsdp" in engine:
        with pytest.raises(ConfigError, match="FSDP is computing with gathered copies"):
            fit(make_trainer, engine, taught(Net), EMACallback(DECAY, warmup="debias"))
    fit(make_trainer, engine, InUnits(), steps := Steps(engine), max_epochs=1)
    trainer = fit(
        make_trainer, engine, model := taught(InUnits), EMACallback(DECAY, warmup="debias"), max_epochs=1
    )
    assert_identical(engine.masters(trainer), steps.states.pop())
    assert model.seen == one_process_loss(InUnits, steps.average(), engine)


@under("zero2-bf16")
def check_a_swap_keeps_what_the_module_wrote_beside_its_masters(make_trainer, engine):
    clamp = LambdaCallback(on_train_batch_end=lambda _, m, *__: m.first.weight.detach().clamp_(-0.1, 0.1))
    plain = fit(make_trainer, engine, Net(), clamp)
    trainer = fit(make_trainer, engine, Net(), clamp, EMACallback(DECAY, warmup="debias"))
    assert_identical(engine.masters(trainer), engine.masters(plain))


@under("fsdp", "zero1", "zero2-fp16-accumulate", "zero3-fp16-accumulate", "zero1-bf16-wide", "zero2-offload")
def check_the_gradients_are_those_that_the_step_applies(make_trainer, engine):
    class Descending(Net):
        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.5)

        def on_before_optimizer_step(self, optimizer):
            if not (backend := backend_of(self)).is_accumulating:
                found = {name: backend.gradient(each) for name, each in self.named_parameters()}
                whole = {
                    name: backend.full_tensor(each).cpu() for name, each in found.items() if each is not None
                }
                gradients.append({plain_name(n): t for n, t in whole.items()})

    gradients = []
    fit(make_trainer, engine, Descending(), steps := Steps(engine), max_epochs=1)
    for found, (before, after) in zip(gradients, itertools.pairwise(steps.states), strict=True):
        assert list(found) == [name for name, each in Net().named_parameters() if each.requires_grad]
        for name, gradient in found.items():
            assert_close(before[name] - 0.5 * gradient, after[name])


@under(*FSDP, "zero2-bf16", "zero3-bf16")
def check_an_exception_in_validation_keeps_the_training_weights(make_trainer, engine):
    def fail(trainer, module):
        raise RuntimeError("on all ranks")

    folder, steps = new_folder(), Steps(engine)
    callbacks = (
        LambdaCallback(on_validation_epoch_end=fail),
        ModelCheckpoint(folder, "one", save_on_exception=True),
    )
    trainer = make_trainer(EMACallback(DECAY, warmup="debias"), steps, *callbacks, **engine.options())
    with pytest.raises(RuntimeError, match="on all ranks"):
        trainer.fit(Net(), loader(8), same_batch())
    assert_rounded(engine.computed_with(trainer), steps.states[-1])
    load_weights(loaded := Net(seed=1), folder / "one.ckpt", weights="training")
    assert_identical(loaded.head[0].weight.detach(), steps.states[-1]["head.0.weight"])


@under("fsdp-sharded", "zero2-bf16")
def check_a_lost_or_damaged_part_fails_on_every_rank(make_trainer, engine):
    path = new_folder() / "one.ckpt"
    trainer = fit(make_trainer, engine, Net(), EMACallback(DECAY, warmup="debias"), max_epochs=1)
    trainer.save_checkpoint(path)
    trainer.save_checkpoint(path)  # It replaces the folder.
    part = path / "averages-1.pt"
    for harm, message in (
        (lambda: part.write_bytes(part.read_bytes()[:-99]), "truncated"),
        (part.unlink, "lack"),
    ):
        if dist.get_rank() == 0:
            harm()
        dist.barrier()
        with pytest.raises(CheckpointError, match=message):
            fit(make_trainer, engine, Net(), EMACallback(DECAY, warmup="debias"), ckpt_path=path)
        dist.barrier()


@under("fsdp")
def check_a_full_checkpoint_is_checked_before_it_is_loaded(make_trainer, engine):
    path, kit = (
        new_folder() / "one.ckpt",
        (EMACallback(DECAY, warmup="debias"), TrainableOnlyCheckpoint(save_base=False)),
    )
    fit(make_trainer, engine, Net(), *kit, max_epochs=1).save_checkpoint(path)
    with pytest.raises(BaseMismatchError, match="2 of 2 tensors differ"):
        fit(make_trainer, engine, Net(seed=1), *kit, ckpt_path=path)
    (model := Net()).head[3] = nn.Linear(2, 1)  # As many weights as before.
    with pytest.raises(CheckpointError, match=r"head.3.weight is \[2, 1\], not \[1, 2\]"):
        fit(make_trainer, engine, model, *kit, ckpt_path=path)

    blocked = path.with_name("blocked")
    trainer = fit(make_trainer, engine, Net(), TrainableOnlyCheckpoint(save_base=blocked / "a"), max_epochs=1)
    blocked.touch()
    with pytest.raises((OSError, CheckpointError), match="Not a directory"):
        trainer.save_checkpoint(path.with_name("two.ckpt"))


@under("fsdp-sharded", "zero2-bf16")
def check_a_resume_may_gain_an_average_and_lose_none(make_trainer, engine):
    def warns(text):
        return pytest.warns(LightningKitWarning, match=text) if dist.get_rank() == 0 else nullcontext()

    folder, others = new_folder(), (HparamLogger({"a": 1}), ExecutableMetadataCallback())
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    expected = parameters(engine.masters(fit(make_trainer, engine, Net(), *others, saver, logger=Recorder())))
    with warns("holds no average"):
        trainer = fit(make_trainer, engine, Net(), EMACallback(), ckpt_path=folder / "epoch=0.ckpt")
    assert_identical(parameters(engine.masters(trainer)), expected)

    fit(make_trainer, engine, Net(), EMACallback(), max_epochs=1).save_checkpoint(folder / "ema.ckpt")
    with pytest.raises(ConfigError, match="which no callback of this Trainer keeps"):
        fit(make_trainer, engine, Net(), *others, ckpt_path=folder / "ema.ckpt", logger=Recorder())


@under("fsdp", "zero3")
def check_what_is_not_supported_is_refused_before_the_first_step(make_trainer, engine):
    def refused(callback, message, engine=engine, **settings):
        trainer = make_trainer(callback, **engine.options(**settings), logger=Recorder())
        with pytest.raises(ConfigError, match=f"{type(callback).__name__} .*{message}"):
            trainer.fit(Net(), loader())
        assert trainer.global_step == 0

    unsupported = {"use_orig_params": False} if "fsdp" in engine else {"zero": {"stage": 0}}
    for callback in (
        WatchCallback(),
        DivergenceGuard(),
        ExactResume(),
        ExecutableMetadataCallback(export_path="model.pt2"),
    ):
        refused(callback, "cannot see the true weights", **unsupported)
    if "fsdp" in engine:
        refused(EMACallback(), "use_orig_params=True", use_orig_params=False)
        refused(TrainableOnlyCheckpoint(), "state_dict_type='full'", state_dict_type="sharded")
    else:
        refused(TrainableOnlyCheckpoint(), "cannot leave the base out")
        refused(EMACallback(), "Without ZeRO", zero={"stage": 0})
        for what in ("offload_param", "offload_optimizer"):
            refused(EMACallback(), f"{what}.device='nvme'", zero={what: {"device": "nvme"}})


@under("fsdp-sharded")
def check_a_folder_resumes_with_other_units_and_in_one_process(make_trainer, engine):
    path, steps = new_folder() / "one.ckpt", Steps(engine)
    fit(
        make_trainer, engine, Net(), EMACallback(DECAY, warmup="debias"), steps, max_epochs=1
    ).save_checkpoint(path)
    alone = helpers.make_trainer(EMACallback(DECAY, warmup="debias")).test(
        Net(seed=1), loader(1), path, verbose=False
    )
    assert dist.get_rank() or alone[0]["test_loss"] == one_process_loss(Net, steps.average(), engine)

    later, settings = Steps(engine), {"auto_wrap_policy": None}
    trainer = fit(
        make_trainer,
        engine,
        Net(1),
        EMACallback(DECAY, warmup="debias"),
        later,
        ckpt_path=path,
        settings=settings,
    )
    assert_identical(later.states[0], steps.states[-1])
    steps.states += later.states[1:]
    assert_rounded(averaged(engine, trainer), steps.average())


@under("fsdp", "fsdp-sharded", "zero1", "zero3")
def check_checkpointed_layers_and_manual_steps(make_trainer, engine):
    class Manual(InUnits):
        def __init__(self, seed=0):
            super().__init__(seed)
            self.automatic_optimization = False
            self.head[0] = checkpoint_wrapper(self.head[0])

        def training_step(self, batch, batch_idx):
            if batch_idx != 1:
                self.optimizers().zero_grad()
                self.manual_backward(self.loss(batch))
                self.optimizers().step()

    def run(model, *callbacks, **options):
        trainer = fit(
            make_trainer, engine, model, ema := EMACallback(DECAY, warmup="debias"), *callbacks, **options
        )
        assert ema.num_updates == 6
        return parameters(averaged(engine, trainer))

    folder, steps = new_folder(), Steps(engine)
    expected = run(Manual(), steps, ModelCheckpoint(folder, "{epoch}", save_top_k=-1))
    assert_rounded(expected, steps.average())
    assert_identical(run(Manual(seed=1), ckpt_path=folder / "epoch=0.ckpt"), expected)
    load_weights(loaded := InUnits(seed=1), folder / "epoch=1.ckpt")
    assert_identical(parameters(loaded.state_dict()), expected)


@under(*FSDP, "zero2-bf16", "zero3-bf16")
def check_the_commands_get_a_lora_adapters_average_out(make_trainer, engine):
    import peft

    class Adapted(Uneven):
        def __init__(self):
            super().__init__()
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                self.base = peft.get_peft_model(self.base, peft.LoraConfig(r=3, target_modules=["0", "1"]))

    path, steps = new_folder() / "one.ckpt", Steps(engine)
    kit = [
        EMACallback(DECAY, warmup="debias"),
        *([] if engine.writes_folders else [TrainableOnlyCheckpoint()]),
    ]
    fit(make_trainer, engine, Adapted(), *kit, steps, max_epochs=1).save_checkpoint(path)
    if dist.get_rank():
        return
    for command in (["inspect", str(path)], ["verify", str(path)], ["export", str(path), f"{path}.out"]):
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert read_metadata(path)["averages"] == {"ema": 4}
    exported, expected = safetensors.torch.load_file(f"{path}.out"), steps.average()
    assert exported.keys() == expected.keys()
    assert_rounded(exported, expected)

    export_weights(path, path.with_name("adapter"), format="peft", submodule="base")
    adapter = safetensors.torch.load_file(path.with_name("adapter") / "adapter_model.safetensors")
    assert len(adapter) == 4
    for key, tensor in adapter.items():
        assert_close(tensor, expected[f"base.{key}".replace(".weight", ".default.weight")])


@under("zero2-bf16", "zero3")
def check_deepspeeds_own_converter_finds_the_evaluated_weights(make_trainer, engine):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    class BuiltInParts(Net):
        def configure_model(self):
            self.head[3] = nn.Linear(1, 2)  # Stage 3 splits it as it is made.

    folder, steps = new_folder(), Steps(engine)
    trainer = fit(
        make_trainer, engine, BuiltInParts(), EMACallback(DECAY, warmup="debias"), steps, max_epochs=1
    )
    trainer.save_checkpoint(folder / "one.ckpt")
    assert_rounded(parameters(get_fp32_state_dict_from_zero_checkpoint(folder / "one.ckpt")), steps.average())


@under("zero2-bf16")
def check_a_save_that_died_between_its_renames_is_resumed(make_trainer, engine):
    saver = partial(ModelCheckpoint, folder := new_folder(), save_last=True, save_top_k=0)
    fit(make_trainer, engine, Net(), EMACallback(), max_epochs=1).save_checkpoint(folder / "last.ckpt")
    if dist.get_rank() == 0:
        (folder / "last.ckpt").rename(folder / ".last.ckpt.old")
    dist.barrier()
    fit(make_trainer, engine, Net(), ema := EMACallback(), saver(), steps := Steps(engine), ckpt_path="last")
    assert (len(steps.states), ema.num_updates) == (5, 8)


@under("fsdp")
def check_a_plain_loop_around_a_wrapped_model(make_trainer, engine):
    path = new_folder() / "one.ckpt"
    trainer = fit(make_trainer, engine, Net(), TrainableOnlyCheckpoint(), max_epochs=1)
    trainer.save_checkpoint(path)
    saved, ema = parameters(engine.masters(trainer)), EMA(trainer.model, 0.5, warmup="none")
    for parameter in filter(lambda each: each.requires_grad, trainer.model.parameters()):
        parameter.detach().mul_(3)
    ema.update()
    (loaded := EMA(trainer.model)).load_state_dict(state := ema.state_dict())
    assert_identical(loaded.shadow, ema.shadow)
    assert_close(state["shadow"]["head.0.weight"], 2 * saved["head.0.weight"])
    load_weights(trainer.model, path)
    assert_identical(parameters(engine.masters(trainer)), saved)


@under("zero3")
def check_a_single_file_that_deepspeed_would_load_in_part_is_refused(make_trainer, engine):
    path, settings = new_folder() / "one.ckpt", {"load_full_weights": True}
    make = partial(make_trainer, strategy="ddp", max_epochs=1)
    (trainer := make(EMACallback(), TrainableOnlyCheckpoint())).fit(Net(), loader(), same_batch())
    trainer.save_checkpoint(path)
    with pytest.raises(CheckpointError, match="lacks the base or the training weights"):
        fit(make_trainer, engine, Net(), EMACallback(), ckpt_path=path, settings=settings)


@under("fsdp", "zero2", "zero3")
def check_an_average_that_one_process_loaded_is_split_and_goes_on(make_trainer, engine):
    path, first = new_folder() / f"{dist.get_rank()}.ckpt", Trajectory()
    helpers.fit(Net(), EMACallback(DECAY, warmup="debias"), first, max_epochs=1).save_checkpoint(path)
    load_weights(model := Net(seed=1), path, averages=True)
    trainer = fit(
        make_trainer, engine, model, EMACallback(DECAY, warmup="debias"), steps := Steps(engine), max_epochs=1
    )
    steps.states[:1] = first.states
    assert_rounded(averaged(engine, trainer), steps.average())


@under("zero2")
def check_a_layer_that_merges_in_eval_mode_is_loaded_in_that_mode(make_trainer, engine):
    class Merging(nn.Linear):
        def __init__(self):
            super().__init__(1, 2)
            self.delta, self.is_merged = nn.Parameter(torch.ones(2, 1)), False
            self.weight.requires_grad_(False)

        def train(self, mode=True):
            if mode == self.is_merged:
                self.weight.data += self.delta.data * (-1 if mode else 1)
                self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            return nn.functional.linear(x, self.weight + self.delta * (not self.is_merged), self.bias)

    def build():
        (model := Net()).head[3] = Merging()
        return model

    path, steps = new_folder() / "one.ckpt", Steps(engine)
    fit(
        make_trainer, engine, build(), EMACallback(DECAY, warmup="debias"), steps, max_epochs=1
    ).save_checkpoint(path)
    (oracle := build()).load_state_dict(steps.average())
    expected = oracle.eval().loss(same_batch().dataset[0]).item()
    score = tested(make_trainer, engine, build().eval(), EMACallback(DECAY, warmup="debias"), ckpt_path=path)
    assert score == pytest.approx(expected, rel=1e-5)


@under("fsdp")
def check_flat_parameters_still_suit_the_callbacks_that_need_no_weights(make_trainer, engine):
    def run(*callbacks, **options):
        model, settings = Net().requires_grad_(True), {"use_orig_params": False, "state_dict_type": "sharded"}
        with pytest.warns(LightningKitWarning, match="counts") if dist.get_rank() == 0 else nullcontext():
            options |= {"settings": settings, "logger": Recorder()}
            fit(make_trainer, engine, model, HparamLogger({"a": 1}), *callbacks, **options)
        return list(model.parameters())

    expected = run(ModelCheckpoint(folder := new_folder(), "{epoch}", save_top_k=-1))
    assert_identical(run(ckpt_path=folder / "epoch=0.ckpt"), expected)
    assert read_metadata(folder / "epoch=0.ckpt")["config"] == {"a": 1}


@under("fsdp")
def check_a_file_with_objects_resumes_as_it_does_without_the_kit(make_trainer, engine):
    (model := Net()).hparams["data"] = path = new_folder() / "one.ckpt"
    fit(make_trainer, engine, model, EMACallback(), max_epochs=1).save_checkpoint(path)
    fit(make_trainer, engine, Net(), ema := EMACallback(), ckpt_path=path)
    assert ema.num_updates == 8


class Convolutions(Net):
    """FSDP flattens a channels_last weight in the order of its memory."""

    def __init__(self, seed=0, memory_format=torch.channels_last):
        super().__init__(seed)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.convolutions = nn.Sequential(nn.Conv2d(32, 131, 2), nn.Conv2d(131, 128, 3, padding=1))
        self.convolutions.to(memory_format=memory_format)[0].requires_grad_(False)

    def forward(self, x):
        return super().forward(self.convolutions(x.view(-1, 32, 2, 2)).flatten(1))


@under("fsdp", "fsdp-sharded-hybrid")  # DeepSpeed refuses such weights, and so do FSDP's other folders.
def check_channels_last_weights_keep_their_order(make_trainer, engine):
    def run(model, *callbacks, **options):
        kit = [
            EMACallback(DECAY, warmup="debias"),
            *([] if engine.writes_folders else [TrainableOnlyCheckpoint()]),
        ]
        trainer = fit(make_trainer, engine, model, *kit, *callbacks, **options)
        return parameters(engine.masters(trainer)), parameters(averaged(engine, trainer))

    folder, steps = new_folder(), Steps(engine)
    expected = run(Convolutions(), steps, ModelCheckpoint(folder, "{epoch}", save_top_k=-1))
    assert_rounded(expected[1], steps.average())
    for weights, state in zip(("training", "ema"), expected, strict=True):
        load_weights(loaded := Convolutions(seed=1), folder / "epoch=1.ckpt", weights=weights)
        assert_rounded(parameters(loaded.state_dict()), state)
    if not engine.writes_folders:  # From a folder, FSDP alone does not resume them exactly either.
        assert_identical(run(Convolutions(), ckpt_path=folder / "epoch=0.ckpt"), expected)
    row_major = Convolutions(memory_format=torch.contiguous_format)
    trainer = make_trainer(EMACallback(DECAY, warmup="debias"), **engine.options())
    trainer.test(row_major, same_batch(), ckpt_path=folder / "epoch=1.ckpt", verbose=False)
    assert_rounded(parameters(averaged(engine, trainer)), expected[1])


@under("fsdp-sharded", "zero2")
def check_a_users_file_in_the_folder_outlasts_the_next_save(make_trainer, engine):
    trainer = fit(make_trainer, engine, Net(), EMACallback(DECAY, warmup="debias"), max_epochs=1)
    trainer.save_checkpoint(folder := new_folder())
    if trainer.is_global_zero:
        (folder / "tokenizer.json").write_text("{}")
        (folder / "averages-7.pt").touch()  # from a run on more ranks
    trainer.save_checkpoint(folder)
    assert (folder / "tokenizer.json").read_text() == "{}"
    assert not (folder / "averages-7.pt").exists()


@under("zero2")
def check_a_run_in_an_except_block_has_not_failed(make_trainer, engine):
    """The vote is as if one rank had come late."""
    with mock.patch("lightning_kit.trainer.backends.zero.all_ranks_failed", return_value=False):
        try:
            raise FileNotFoundError
        except FileNotFoundError:
            fit(make_trainer, engine, Net(), ema := EMACallback(DECAY, warmup="debias"), max_epochs=1)
    assert ema.num_updates == 4
