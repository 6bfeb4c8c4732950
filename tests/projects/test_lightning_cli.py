import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest
import pytorch_lightning as pl
from pytorch_lightning.cli import LightningCLI
from torch import nn

from lightning_kit import (
    ConfigError,
    HparamLogger,
    TrainableOnlyCheckpoint,
    load_from_checkpoint,
    read_metadata,
)
from tests.checkpoint.test_hyperparameters import NORMAL, Head, save
from tests.helpers import Model, loader
from tests.versions import needs, weights_only

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "limit_val_batches": 0}


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])


class Data(pl.LightningDataModule):
    scaler = NORMAL

    def train_dataloader(self):
        return loader()


class Typed(Model):
    def __init__(
        self,
        head: Head = Head.SUM,
        size: tuple[int, int] = (1, 2),
        out: Path | None = None,
        names: Sequence[str] = ("a.b",),
        act: str | Callable = "relu",
        layer: nn.Module | None = None,
        kind: type[nn.Module] | None = None,
        anything=None,
    ):
        super().__init__()
        self.save_hyperparameters(logger=False)


def run(*arguments, cli=LightningCLI, **options):
    defaults = {**QUIET, "max_epochs": 1, "callbacks": [TrainableOnlyCheckpoint(), HparamLogger()]}
    done = cli(Typed, Data, args=arguments, trainer_defaults=defaults, save_config_callback=None, **options)
    done.trainer.save_checkpoint("one.ckpt")
    return done


def test_arguments_come_back_as_the_cli_gave_them_and_its_config_is_found():
    run("fit", "--model.head=MEAN", "--model.size=[3,4]", "--model.out=a/b")
    got = load_from_checkpoint(Typed, "one.ckpt").hparams
    assert (got.head, got.size, got.out, got.act) == (Head.MEAN, (3, 4), Path("a/b"), "relu")
    assert list(got.names) == ["a.b"]
    assert read_metadata("one.ckpt")["config"]["model"]["head"] == "MEAN"


@needs("pytorch-lightning", "2.3")  # Its CLI stores import paths in place of objects.
def test_import_paths_are_followed_only_when_trusted():
    run("fit", "--model.layer=torch.nn.Dropout", "--model.layer.p=0.25", "--model.kind=torch.nn.GELU")
    with pytest.raises(ConfigError, match=r"layer .*trusted=True.*kind .*trusted=True"):
        load_from_checkpoint(Typed, "one.ckpt")
    got = load_from_checkpoint(Typed, "one.ckpt", trusted=True).hparams
    assert (got.layer.p, got.kind) == (0.25, nn.GELU)
    assert read_metadata("one.ckpt")["config"]["model"]["layer"]["init_args"]["p"] == 0.25


@needs("pytorch-lightning", "2.6")  # Its CLI builds the model from the file.
def test_the_cli_builds_no_model_from_a_stand_in(capsys):
    model = Typed(head="SUM")
    model.hparams.anything = model.base
    save(model)
    with pytest.raises(SystemExit):
        run("fit", "--ckpt_path=one.ckpt")
    assert "lightning_kit" in capsys.readouterr().err.partition("error:")[2]


class Linked(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.scaler", "model.anything", apply_on="instantiate")


def test_an_object_that_came_by_a_link_is_stored_as_it_is_without_the_kit():
    run("fit", cli=Linked)
    assert (
        Typed.load_from_checkpoint("one.ckpt", strict=False, **weights_only(False)).hparams.anything == NORMAL
    )
    assert load_from_checkpoint(Typed, "one.ckpt", trusted=True).hparams.anything == NORMAL
