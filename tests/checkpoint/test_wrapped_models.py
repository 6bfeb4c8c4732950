"""Fabric's wrapper, and DataParallel or DDP around a part of the model."""

import importlib
from copy import deepcopy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import lightning_kit as kit
from lightning_kit.checkpoint.descriptions.adapters import describe_adapters
from tests.fixtures.wrapped import in_fabric, parallel
from tests.helpers import ROOT, Model, assert_identical, fit, make_trainer, weights
from tests.zoo import Task, batches

RELEASED = ROOT / "tests/fixtures/wrapped1"


def values(model, which="training"):
    with kit.use_weights(model, which):
        return list(weights(model).values())


def callbacks(**options):
    return kit.EMACallback(0.8), kit.TrainableOnlyCheckpoint(**options)


@pytest.mark.parametrize("namespace", ["lightning_fabric", "lightning.fabric", None])
def test_a_small_file_has_no_trace_of_wrappers(namespace):
    def wrap(model):
        if namespace:
            return importlib.import_module(namespace).Fabric(accelerator="cpu").setup(model)
        return nn.Sequential(nn.DataParallel(model[0]), nn.DataParallel(nn.Sequential(*model[1])))

    head = nn.Sequential(nn.Linear(256, 2), nn.BatchNorm1d(2))
    model = nn.Sequential(nn.Linear(256, 256).requires_grad_(False), head)
    copies = deepcopy(model), deepcopy(model)
    nn.init.ones_(head[0].weight)
    assert list(kit.get_state_dict(wrap(model))) == [f"1.{key}" for key in head.state_dict()]
    kit.save_model_checkpoint(wrap(model), "model.pt", drop_untrained_params=True)
    assert Path("model.pt").stat().st_size < 20_000
    kit.load_weights(copies[0], "model.pt")
    kit.load_weights(wrap(copies[1]), "model.pt")
    assert_identical([weights(each) for each in copies], [weights(model)] * 2)


def test_an_average_of_a_fabric_module_has_the_models_own_names():
    ema = kit.EMA(in_fabric(head := Model().head))
    ema.update()
    assert set(dict(head.named_parameters())) <= set(ema.shadow) <= set(head.state_dict())


def test_a_part_that_is_really_called_module_keeps_its_name():
    def build():
        return nn.ModuleDict({"a": torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2))})

    model, other = build(), build()
    assert list(kit.get_state_dict(model)) == list(model.state_dict())
    kit.save_model_checkpoint(model, "model.pt")
    other["a"] = nn.DataParallel(other["a"])
    kit.load_weights(other, "model.pt")
    assert_identical(values(other), values(model))


@pytest.mark.parametrize(("first", "second"), [(parallel, parallel), (parallel, Model), (Model, parallel)])
def test_a_run_resumes_with_or_without_parallel_parts(first, second):
    fit(whole := Model(), *callbacks())
    fit(first(), *callbacks(), max_epochs=1).save_checkpoint("one.ckpt")
    fit(resumed := second(seed=1), *callbacks(), ckpt_path="one.ckpt")
    for which in ("training", "ema"):
        assert_identical(values(resumed, which), values(whole, which))


def test_exports_of_a_model_with_parallel_parts():
    fit(model := parallel(), *callbacks(keep="base.weight")).save_checkpoint("one.ckpt")
    assert not kit.read_metadata("one.ckpt")["omitted"]
    kit.export_weights("one.ckpt", "all.safetensors", weights="training")
    (plain := Model(seed=1)).load_state_dict(safetensors.torch.load_file("all.safetensors"))
    assert_identical(values(plain), last := values(model, "training"))
    for name in ("head", "head.module"):
        kit.load_weights(head := Model(seed=1).head, "one.ckpt", submodule=name, weights="training")
        assert_identical(values(head), last[2:])
    kit.export_weights("one.ckpt", "plain.ckpt", format="lightning")
    for path in ("one.ckpt", "plain.ckpt"):  # Lightning's own loader needs the module's spelling.
        (other := parallel(seed=1)).load_state_dict(torch.load(path)["state_dict"])
        assert_identical(values(other), values(model, "ema"))


def test_a_peft_model_inside_ddp_or_in_shards_is_described_as_a_plain_one():
    import peft
    from torch.distributed.fsdp import fully_shard

    def described(net):
        return describe_adapters(nn.ModuleDict({"net": net}))["net"]["default"]

    def build():
        return peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), peft.LoraConfig(target_modules=["0"]))

    expected = described(build())
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        ddp, sharded = nn.parallel.DistributedDataParallel(build()), build()
        fully_shard(sharded.get_base_model())
        assert described(ddp) == described(sharded) == expected
        assert list(kit.get_state_dict(nn.ModuleDict({"net": ddp}))) == list(expected["keys"].values())
    finally:
        torch.distributed.destroy_process_group()


def test_released_files_of_wrapped_models_load():
    path = RELEASED / "parallel.ckpt"
    fit(resumed := parallel(), *callbacks(save_base=False), ckpt_path=path, max_epochs=1)
    with kit.use_weights(resumed, "ema"):
        assert_identical(
            resumed.head.module[0].weight, torch.load(path)["state_dict"]["head.module.0.weight"]
        )

    kit.load_weights(model := parallel(), path, weights="training")
    assert_identical(values(model), values(resumed))
    kit.load_weights(head := nn.Sequential(parallel(seed=1).head), RELEASED / "parallel.pt")
    assert_identical(values(head), values(model.head))
    ema = kit.EMA(in_fabric(Model().head))
    ema.load_state_dict(torch.load(RELEASED / "fabric_ema.pt"))
    torch.testing.assert_close(ema.shadow["0.weight"], model.head.module[0].weight)


class Captures(Task):
    def __init__(self, net):
        super().__init__(lambda: net)
        self.save_hyperparameters(logger=False)


def test_a_captured_network_in_data_parallel_is_built_again():
    task = Captures(
        nn.DataParallel(nn.Sequential(nn.Linear(128, 128).requires_grad_(False), nn.Linear(128, 128)))
    )
    trainer = make_trainer(kit.TrainableOnlyCheckpoint())
    trainer.fit(task, batches())
    trainer.save_checkpoint("one.ckpt")
    assert_identical(weights(kit.load_from_checkpoint(Captures, "one.ckpt", trusted=True)), weights(task))
