"""The architecture check agrees with `load_state_dict`."""

import pytest
import torch
from torch import nn

from lightning_kit import CheckpointError, HparamLogger, TrainableOnlyCheckpoint, load_weights
from tests.helpers import Model, assert_identical, fit, weights


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("cache", torch.zeros(2), persistent=False)


class Remembers(Plain):
    history = torch.zeros(1)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class SavesLess(Plain):
    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        del state["0.bias"]
        return state


class SavesMore(Plain):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}note"] = torch.zeros(3)
        destination[f"{prefix}weight"] = self.weight.flatten()


class LostAChild(Plain):
    def __init__(self):
        super().__init__()
        self.register_module("note", None)


EDITS = [
    {},
    {"0.bias": None},
    {"0.weight": torch.ones(4)},
    {"0.note": torch.ones(3)},
    {"0.note.weight": torch.ones(3)},
    {"0.cache": torch.ones(2)},
    {"0._extra_state": torch.ones(5)},
]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("layer", [Plain, Remembers, SavesLess, SavesMore, LostAChild])
def test_a_file_is_refused_exactly_if_torch_refuses_it(layer, strict):
    for edit in EDITS:
        state = {"0.weight": torch.ones(2, 2), "0.bias": torch.ones(2), **edit}
        state = {key: value for key, value in state.items() if value is not None}
        torch.save({"model": state}, "model.pt")
        model = nn.Sequential(layer())
        model.strict_loading = strict
        try:
            nn.Sequential(layer()).load_state_dict(state, strict=strict)
        except RuntimeError:
            with pytest.raises(CheckpointError, match="does not fit"):
                load_weights(model, "model.pt")
            assert (model[0].weight != 1).all()
        else:
            load_weights(model, "model.pt")
            assert (model[0].weight == 1).all()


@pytest.mark.parametrize("callback", [lambda: HparamLogger({}), TrainableOnlyCheckpoint])
def test_a_run_whose_extra_state_grows_resumes(callback):
    class Growing(Model):
        def __init__(self):
            super().__init__()
            self.log_book = Remembers().requires_grad_(False)
            nn.init.ones_(self.log_book.weight), nn.init.ones_(self.log_book.bias)

        def on_train_batch_end(self, outputs, *_):
            self.log_book.history = torch.cat([self.log_book.history, outputs["loss"][None]])

    fit(whole := Growing())
    fit(Growing(), callback(), max_epochs=1).save_checkpoint("one.ckpt")
    fit(resumed := Growing(), callback(), ckpt_path="one.ckpt")
    assert_identical(weights(resumed), weights(whole))
