import dataclasses
import json
import types

import pydantic.v1
import pytest
import wandb
from pytorch_lightning.loggers import CSVLogger

from lightning_kit import HparamLogger, log_hyperparameters, read_metadata
from tests.helpers import Model, fit

FIELDS = {"lr": 0.1, "api_key": "abc123", "net": {"depth": 3}}
LOGGED = {**FIELDS, "api_key": "***"}


def logged(config):
    log_hyperparameters(logger := CSVLogger("."), config)
    return logger.experiment.hparams["_config"]


LIBRARIES = {
    "attrs": lambda attrs: attrs.make_class("Settings", list(FIELDS), slots=True)(**FIELDS),
    "jsonargparse": lambda args: args.Namespace({"lr": 0.1, "api_key": "abc123", "net.depth": 3}),
    "msgspec": lambda msgspec: msgspec.defstruct("Settings", list(FIELDS))(**FIELDS),
    "ml_collections": lambda ml: ml.FrozenConfigDict(FIELDS),
    "yacs.config": lambda yacs: yacs.CfgNode(FIELDS),
    "box": lambda box: box.Box(FIELDS, default_box=True),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_librarys_config_is_logged_by_its_fields_at_any_depth(library):
    config = LIBRARIES[library](pytest.importorskip(library))
    assert logged(config) == LOGGED
    assert logged({"inner": [config]}) == {"inner": [LOGGED]}


def test_wandbs_config_is_logged_without_the_records_kept_in_it():
    config = wandb.Config()
    config.update({**FIELDS, "_config": {"earlier": 1}, "_wandb": {}})
    assert logged(config) == LOGGED


def test_a_hugging_face_config_is_logged_as_it_would_be_saved():
    transformers = pytest.importorskip("transformers")
    config = transformers.CLIPConfig(text_config={"added": 1}, mine=2, hub_token="abc123")
    saved = json.loads(config.to_json_string(use_diff=False))
    assert (saved["model_type"], saved["mine"], saved["text_config"]["added"]) == ("clip", 2, 1)
    assert logged(config) == logged({"model": config})["model"] == {**saved, "hub_token": "***"}


def test_a_record_whose_to_dict_fails_is_logged_by_its_fields():
    needs_more = {"to_dict": lambda self, style: {}}
    assert logged(dataclasses.make_dataclass("Settings", FIELDS, namespace=needs_more)(**FIELDS)) == LOGGED


class Lookup:
    def keys(self):
        return FIELDS.keys()

    def __getitem__(self, key):
        return FIELDS[key]


class Older(pydantic.v1.BaseModel):
    lr: float
    api_key: str
    net: dict


class Settings:
    lr = 0.1
    api_key = "abc123"
    _private = 1

    class net:
        depth = 3

    @property
    def slow(self):
        raise AssertionError

    def method(self):
        pass


def test_anything_like_a_mapping_or_a_record_is_logged_by_its_fields():
    module = types.ModuleType("config")
    vars(module).update(FIELDS, types=types)
    for config in (Lookup(), Older(**FIELDS), Settings, Settings(), module):
        assert logged(config) == LOGGED
    fit(Model(), HparamLogger(Settings()), max_epochs=1).save_checkpoint("one.ckpt")
    assert read_metadata("one.ckpt")["config"] == LOGGED


def test_an_object_within_a_config_is_not_looked_into():
    assert logged({"client": Settings()}) == {"client": f"<{__name__}.Settings>"}
