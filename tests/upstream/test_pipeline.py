"""The behaviour and the private names of Lightning and torch that averages and checkpoints rest on."""

import inspect
from importlib import import_module

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn

from lightning_kit import ConfigError
from lightning_kit.core.internals import count_of_writes
from lightning_kit.core.versions import is_at_least, preserving_versions
from lightning_kit.trainer.lightning import is_last_evaluation_batch, private
from tests.helpers import Model, fit, loader, make_trainer


def test_order_of_the_strategys_methods_and_the_modules_hooks():
    calls = []

    def recorded(owner, *names):
        for name in names:
            method = getattr(owner, name)
            setattr(
                owner,
                name,
                lambda *a, _name=name, _method=method, **k: (calls.append(_name), _method(*a, **k))[1],
            )

    trainer, model = fit(Model()), Model()
    recorded(trainer.strategy, "save_checkpoint")
    recorded(trainer.lightning_module, "on_save_checkpoint")
    trainer.save_checkpoint("one.ckpt", weights_only=True)
    trainer = make_trainer(LambdaCallback(setup=lambda *_, stage: calls.append("callback setup")))
    recorded(trainer.strategy, "load_checkpoint", "load_model_state_dict", "setup")
    recorded(model, "on_load_checkpoint")
    trainer.test(model, [], ckpt_path="one.ckpt")
    assert calls == [
        *("on_save_checkpoint", "save_checkpoint"),
        *("callback setup", "load_checkpoint", "on_load_checkpoint", "load_model_state_dict", "setup"),
    ]


def test_loggers_x_axis_counts_batches_that_stepped_and_is_saved():
    trainer = fit(Model(), accumulate_grad_batches=2)
    trainer.save_checkpoint("one.ckpt")
    saved = torch.load("one.ckpt")["loops"]["fit_loop"]["epoch_loop.state_dict"]
    assert trainer.fit_loop.epoch_loop._batches_that_stepped == saved["_batches_that_stepped"] == 4


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_classes_and_files_that_are_known_by_name(package):
    strategies = import_module(f"{package}.strategies")
    for name in ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"):
        assert getattr(strategies, name).__name__ == name
    if is_at_least("pytorch-lightning", "2.3"):
        assert strategies.ModelParallelStrategy()._save_distributed_checkpoint is True
    assert import_module(f"{package}.plugins").AsyncCheckpointIO.__base__.__name__ == "_WrappingCheckpointIO"
    launcher = strategies.launchers._MultiProcessingLauncher
    assert launcher.__base__.__name__ == "_Launcher"
    assert "trainer" in inspect.signature(launcher.launch).parameters
    receiver = inspect.signature(launcher._recover_results_in_main_process)
    assert list(receiver.parameters) == ["self", "worker_output", "trainer"]
    assert "trainer" in inspect.signature(launcher.get_extra_results).parameters
    assert ".lr_find_" in inspect.getsource(import_module(f"{package}.tuner.lr_finder"))
    assert ".scale_batch_size_" in inspect.getsource(import_module(f"{package}.tuner.batch_size_scaling"))


def test_a_private_attribute_that_is_gone_gives_a_clear_error():
    with pytest.raises(ConfigError, match=r"needs Trainer\.fit_loop\._gone, which this version"):
        private(make_trainer(), "fit_loop._gone")


def test_torchs_private_parts():
    norm = nn.BatchNorm1d(2)
    assert (norm._parameters["weight"], norm._buffers["running_mean"]) == (norm.weight, norm.running_mean)
    assert nn.Sequential(norm)._modules == {"0": norm}
    assert norm.state_dict()._metadata[""] == {"version": 2}
    norm.register_load_state_dict_pre_hook(print)
    norm.register_load_state_dict_post_hook(print)
    assert len(norm._load_state_dict_pre_hooks) == len(norm._load_state_dict_post_hooks) == 1

    optimizer = torch.optim.SGD(norm.parameters())
    assert type(optimizer).step.hooked
    assert optimizer._optimizer_step_post_hooks == {}
    version = norm.running_mean._version
    with preserving_versions((norm.running_mean,)):
        norm.running_mean.add_(1)
    assert norm.running_mean._version == version
    assert callable(torch.distributed.distributed_c10d._get_default_store)


def test_the_last_batch_of_all_validation_loaders_is_flagged():
    class Several(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            flags.append(is_last_evaluation_batch(self.trainer))

    flags = []
    make_trainer(limit_val_batches=2).validate(Several(), [loader(3), loader(1)])
    assert flags == [False, False, True]


def test_a_load_counts_as_a_write_and_one_through_data_does_not():
    before = count_of_writes((layer := nn.Linear(1, 1)).weight)
    layer.weight.data.zero_()
    assert count_of_writes(layer.weight) == before
    layer.load_state_dict(layer.state_dict())
    assert count_of_writes(layer.weight) > before
