import dataclasses
import functools
import inspect
import math
import pickle
import warnings
from pathlib import Path

import hydra
import lightning.pytorch as unified
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import xxhash
from omegaconf import OmegaConf
from packaging.version import Version

import lightning_kit
from lightning_kit import ConfigError, EMACallback, build_trainer, get_optimizer, get_scheduler
from tests.helpers import ROOT, Steps, loader


@dataclasses.dataclass
class Choice:
    type: str
    args: object = None


@dataclasses.dataclass
class Target:
    _target_: str = "torch.optim.AdamW"
    lr: float = 1e-3
    betas: tuple = (0.0, 0.99)


def parameters():
    return [torch.nn.Parameter(torch.ones(2))]


ARGS = {"lr": 1e-3, "betas": [0, 0.99]}
PARTIAL = {"_target_": "torch.optim.AdamW", "_partial_": True, **ARGS}


@pytest.mark.parametrize(
    "config",
    [
        {"type": "AdamW", "args": ARGS},
        {"type": "torch.optim.AdamW", "args": {"lr": np.float64(1e-3), "betas": np.array([0, 0.99])}},
        {
            "type": "AdamW",
            "args": {"lr": "1e-3", "betas": ["0", "0.99"], "amsgrad": "false", "fused": "None"},
        },
        OmegaConf.create({"rate": 1e-3, "o": {"type": "AdamW", "args": {**ARGS, "lr": "${rate}"}}}).o,
        OmegaConf.create(PARTIAL),
        hydra.utils.instantiate(PARTIAL),
        Choice("AdamW", OmegaConf.create(ARGS)),
        Target(),
    ],
)
def test_each_form_gives_the_same_optimizer_with_plain_settings(config):
    torch.save(get_optimizer(parameters(), config).state_dict(), "state.pt")
    expected = torch.optim.AdamW(parameters(), lr=1e-3, betas=[0.0, 0.99]).state_dict()
    assert repr(torch.load("state.pt", weights_only=True)) == repr(expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "adamw"}, "optimizer.type='adamw' .* Did you mean 'AdamW'"),
        ({"_target_": "torch.optim.AdamV"}, "optimizer: cannot import .* Did you mean 'Adam"),
        ({"_target_": "???"}, r"optimizer: .*'\?\?\?'"),
        ({"_target_": "nowhere.Adam"}, "No module named 'nowhere'"),
        ({"type": "SGD", "args": {"momentun": 1}}, "optimizer.args.momentun: .* Did you mean 'momentum'"),
        ({"type": "SGD", "lr": 1}, "optimizer.lr .* under optimizer.args"),
        ({"type": "SGD", "args": {"lr": "0,1"}}, "optimizer.args.lr='0,1' .* a number"),
        ({"_target_": "torch.optim.SGD", "lr": None}, "optimizer.lr=None .* a number"),
        ({"type": "SGD", "args": {"nesterov": "maybe"}}, "nesterov='maybe' .* true or false"),
        ({"type": "SGD", "args": {"lr": -1}}, "cannot build SGD: Invalid learning rate"),
        (
            OmegaConf.create({"gan": {"d": {"type": "SGD", "args": {"lr": "???"}}}}).gan.d,
            "gan.d.args.lr: Missing",
        ),
        (OmegaConf.create({"gan": {"d": {"type": "SDG"}}}).gan.d, "gan.d.type='SDG'"),
        ("AdamW", "optimizer must name a class"),
        ({"type": None}, "optimizer must name a class"),
    ],
)
def test_errors_name_the_key_and_the_nearest_valid_names(config, message):
    with pytest.raises(ConfigError, match=message):
        get_optimizer(parameters(), config)


def test_nested_schedulers_follow_their_closed_form_and_load_safely():
    optimizer = get_optimizer(parameters(), {"type": "SGD", "args": {"lr": 1}})
    warmup = {"type": "LinearLR", "args": {"start_factor": "0.5", "total_iters": "2"}}
    cosine = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 4.0}
    config = {"type": "SequentialLR", "args": {"schedulers": [warmup, cosine], "milestones": ["2"]}}
    scheduler = get_scheduler(optimizer, OmegaConf.create(config))
    rates = []
    for _ in range(5):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([0.5, 0.75, *((1 + math.cos(math.pi * t / 4)) / 2 for t in range(3))])
    torch.save(scheduler.state_dict(), "state.pt")
    assert torch.load("state.pt", weights_only=True)["_milestones"] == [2]
    assert get_scheduler(optimizer, None) is None
    with pytest.raises(ConfigError, match="Did you mean 'StepLR'"):
        get_scheduler(optimizer, Choice("StepLr"))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("MultiStepLR", {"milestones": "2, 4"}, r"milestones='2, 4' .* a list as \[a, b\]"),
        ("CosineAnnealingLR", {"T_max": -1}, "T_max=-1 .* max_epochs"),
    ],
)
def test_a_schedule_that_torch_would_misread_is_refused(name, arguments, message):
    with pytest.raises(ConfigError, match=message):
        get_scheduler(torch.optim.SGD(parameters()), {"type": name, "args": arguments})


class Unannotated(pl.Callback):
    def __init__(self, tag=None, rate=0, verbose=True, limit=3):
        self.given = tag, rate, verbose, limit


def test_without_an_annotation_only_a_default_turns_text_into_a_number():
    entry = {"_target_": Unannotated, "tag": "007", "rate": "1e-3", "verbose": "false", "limit": "auto"}
    assert build_trainer({"callbacks": [entry]}).callbacks[0].given == ("007", 1e-3, False, "auto")


CSV = {"_target_": "pytorch_lightning.loggers.CSVLogger", "save_dir": ".", "name": "1e3", "version": "007"}


@pytest.mark.parametrize("lightning", [pl, unified])
def test_a_trainer_of_either_namespace_gets_its_own_callbacks_and_loggers(lightning):
    options = {
        "max_steps": 2e0,
        "max_epochs": "None",
        "limit_val_batches": "0",
        "enable_progress_bar": "false",
    }
    strategy = {"_target_": "pytorch_lightning.strategies.SingleDeviceStrategy", "device": "cpu"}
    config = {
        "trainer": {"_target_": f"{lightning.__name__}.Trainer", "strategy": strategy, **options},
        "callbacks": {
            "ema": {"_target_": "lightning_kit.EMACallback"},
            "dropped": None,
            "saver": {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "save_last": "true"},
        },
        "logger": {"csv": CSV, "wandb": None},
        "unrelated": "???",
    }
    trainer = build_trainer(OmegaConf.create(config))
    trainer.fit(type("Module", (Steps, lightning.LightningModule), {})(), loader())
    assert [type(each) for each in (trainer, trainer.checkpoint_callback, *trainer.loggers)] == [
        lightning.Trainer,
        lightning.callbacks.ModelCheckpoint,
        lightning.loggers.CSVLogger,
    ]
    assert trainer.callbacks[0].num_updates == 2
    assert trainer.progress_bar_callback is None
    assert trainer.checkpoint_callback.last_model_path.endswith("1e3/007/checkpoints/last.ckpt")


def test_arguments_alone_lists_and_built_objects_are_accepted():
    ema = EMACallback()
    trainer = build_trainer({"max_epochs": 3, "callbacks": [ema, None], "logger": CSV})
    assert (trainer.max_epochs, trainer.callbacks[0], len(trainer.loggers)) == (3, ema, 1)
    assert build_trainer({"trainer": None, "logger": {"csv": None}}).loggers == []
    assert build_trainer({"trainer": {"logger": "false"}, "loggers": [CSV]}).loggers == []
    assert build_trainer({"trainer": {"limit_train_batches": "1.0"}}).limit_train_batches.is_integer()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"trainer": {"max_epoch": 1}}, "trainer.max_epoch: .* Did you mean 'max_epochs'"),
        ({"trainer": {"max_epochs": 1.5}}, "trainer.max_epochs=1.5 .* a whole number"),
        ({"trainr": {}, "model": {}}, "Did you mean 'trainer'"),
        (
            {"trainer": {}, "callbacks": {"emma": {"decay": 0.9}}},
            "callbacks.emma.decay=0.9 belongs to no class",
        ),
        ({"callbacks": {"emma": {"evaluate": False}}}, "callbacks.emma.evaluate=False belongs to no class"),
        ({"callbacks": {"emma": {"device": None}}}, "callbacks.emma.device=None belongs to no class"),
        ({"callbacks": {"e": {"_target_": "lightning_kit.EMACallback", "decai": 1}}}, r"e\.decai: .*'decay'"),
        (
            {"callbacks": {"e": {"_target_": "lightning_kit.EMACallback", "decay": 2}}},
            r"callbacks\.e: .*decay=2",
        ),
        ({"callbacks": [{"_target_": "lightning_kit.EmaCallback"}]}, "Did you mean 'EMACallback'"),
        (OmegaConf.create({"trainer": {}, "logger": "${nope}"}), "logger: .*'nope' not found"),
    ],
)
def test_trainer_errors_name_the_key(config, message):
    with pytest.raises(ConfigError, match=message):
        build_trainer(config)


def shipped(group):
    files = sorted((ROOT / "configs" / group).glob("*.yaml"))
    assert files
    return [pytest.param(file, id=file.stem) for file in files if file.stem != "all"]


@pytest.mark.parametrize("file", shipped("lightning_kit/callbacks"))
def test_a_shipped_callback_config_lists_each_argument_at_its_default(file):
    config = OmegaConf.load(file)
    ((name, written),) = OmegaConf.to_container(config).items()
    callback = build_trainer({"callbacks": config, "logger": False}).callbacks[0]
    assert (name, type(callback)) == (
        file.stem,
        getattr(lightning_kit, written.pop("_target_").split(".")[1]),
    )
    declared = inspect.signature(type(callback)).parameters
    assert written.keys() == declared.keys() - {"config"}
    for key, value in written.items():
        assert declared[key].default in (
            inspect.Parameter.empty,
            tuple(value) if type(value) is list else value,
        )


@pytest.mark.parametrize("optimizer", shipped("optimizer"))
@pytest.mark.parametrize("scheduler", shipped("scheduler"))
def test_shipped_optimizers_and_schedulers_take_a_step(optimizer, scheduler):
    groups = {"optimizer": OmegaConf.load(optimizer), "scheduler": OmegaConf.load(scheduler)}
    config = OmegaConf.create({**groups, "trainer": {"max_epochs": 2}})
    (weight,) = weights = parameters()
    built = get_scheduler(get_optimizer(weights, config.optimizer), config.scheduler)
    weight.sum().backward()
    built.optimizer.step()
    assert weight.tolist() == pytest.approx([1 - config.optimizer.lr] * 2, abs=1e-4)


def test_a_number_typed_for_a_name_is_text():
    trainer = build_trainer({"logger": {"_target_": "pytorch_lightning.loggers.WandbLogger", "name": 7}})
    assert trainer.logger._wandb_init["name"] == "7"


@pytest.mark.skipif(Version(hydra.__version__) < Version("1.3.8"), reason="older releases block less")
@pytest.mark.parametrize(
    "build",
    [
        lambda entry: build_trainer({"callbacks": [entry]}),
        lambda entry: build_trainer({"default_root_dir": entry}),
        lambda entry: get_optimizer(parameters(), {"type": "SGD", "args": {"lr": entry}}),
    ],
)
def test_a_target_that_hydra_blocks_is_refused_and_not_called(build):
    Path("kept.txt").touch()
    with pytest.raises(ConfigError, match=r"Hydra refuses 'os\.remove'"):
        build({"_target_": "os.remove", "_args_": ["kept.txt"]})
    assert Path("kept.txt").exists()


def test_known_classes_build_without_a_warning_of_hydras():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hydra")
        get_optimizer(parameters(), {"_target_": "torch.optim.AdamW"})
        build_trainer({"callbacks": [{"_target_": "lightning_kit.EMACallback"}], "logger": CSV})


@pytest.mark.skipif(not hasattr(hydra.utils, "execution_whitelist"), reason="Hydra 1.3 has none")
def test_the_apps_whitelist_decides_about_other_targets():
    entry = {"_target_": "torch.optim.SGD", "lr": {"_target_": "math.sqrt", "_args_": [4]}}
    with hydra.utils.execution_whitelist("math.sqrt"):
        assert get_optimizer(parameters(), entry).defaults["lr"] == 2
    with hydra.utils.execution_whitelist("my_project.*"):
        for target in ("math.sqrt", "lightning_kit.load_executable"):
            with pytest.raises(ConfigError, match=f"Hydra refuses '{target}'"):
                get_optimizer(parameters(), {**entry, "lr": {"_target_": target}})


def test_a_sweeps_folder_is_the_same_with_every_hydra():
    Path("app.yaml").write_text("hydra: {searchpath: ['pkg://lightning_kit.configs']}\na: 0\nb: 0")
    with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        overrides = ["b=2", "a=x", "+lightning_kit/run=resumable"]
        config = hydra.compose("app", overrides, return_hydra_config=True)
    config.hydra.job.num = 3
    digest = xxhash.xxh32_hexdigest(b"+lightning_kit/run=resumable,a=x,b=2")
    with warnings.catch_warnings(action="error"):
        assert config.hydra.sweep.subdir == f"3-{digest}"


def test_a_sweeps_folder_depends_on_every_override_but_on_no_secret():
    def folder(secret, lr):
        with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
            overrides = [f"+db.password={secret}", f"+host='db://h?key={secret}'", f"+lr={lr}"]
            config = hydra.compose("app", [*overrides, "+lightning_kit/run=resumable"], True)
        config.hydra.job.num = 0
        return config.hydra.sweep.subdir

    Path("app.yaml").write_text("hydra: {searchpath: ['pkg://lightning_kit.configs']}")
    assert folder("old", 1) == folder("new", 1) != folder("new", 2)


def test_nested_targets_partials_and_classes_reach_a_callback():
    entry = {
        "_target_": Unannotated,
        "tag": {"_target_": "hydra.utils.get_class", "path": "torch.nn.Linear"},
        "rate": {"_target_": "math.pow", "_partial_": True, "_args_": [2]},
        "limit": "${not_an_interpolation}",
    }
    tag, rate, _, limit = pickle.loads(pickle.dumps(build_trainer({"callbacks": [entry]}).callbacks[0].given))
    assert (type(rate), rate.func) == (functools.partial, math.pow)
    assert (tag, rate(3), limit) == (torch.nn.Linear, 8, "${not_an_interpolation}")
