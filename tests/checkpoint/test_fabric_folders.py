"""Fabric's sharded folders, whose entries have the names that the user gave them."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from lightning_kit import CheckpointError, load_weights
from tests.cli.folders import run
from tests.helpers import Model, assert_identical, fit, weights


def save_as_fabric_does(name):
    trainer = fit(model := Model())
    state = {name: model.state_dict(), "optimizer": trainer.optimizers[0].state_dict()}
    dcp.save(state, checkpoint_id="folder")
    torch.save({"step": 8}, Path("folder/meta.pt"))
    return model


def test_its_model_is_read():
    model = save_as_fabric_does("model")
    load_weights(other := Model(seed=1), "folder")
    assert_identical(weights(other), weights(model))
    assert "optimizer" in run("inspect folder")
    assert "is whole" in run("verify folder")


def test_other_names_are_listed():
    save_as_fabric_does("generator")
    with pytest.raises(CheckpointError, match=r"no entry called 'model'.*generator, optimizer"):
        load_weights(Model(), "folder")
