"""Layers that a run thawed, froze or put in eval mode stay so after a resume."""

import pytest
import torch
from pytorch_lightning.callbacks import BaseFinetuning, LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_kit import EMACallback, ExactResume, TrainableOnlyCheckpoint
from tests.helpers import assert_identical, make_trainer
from tests.resume_helpers import Noisy, assert_same_run, every_step, run, saved_files, shuffled
from tests.zoo import Task, batches

SHORT = {"max_epochs": 3, "limit_train_batches": 2}


class Tuned(Task):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Linear(128, 128)))


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[:2], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[:2], optimizer)


@pytest.mark.parametrize("others", [list, lambda: [EMACallback(0.9), TrainableOnlyCheckpoint()]])
def test_a_backbone_and_its_statistics_stay_thawed(others):
    def fit(*savers, path=None):
        trainer = make_trainer(ExactResume(0), Thawing(), *others(), *savers, max_epochs=3)
        trainer.fit(model := Tuned(), batches(2), batches(1), ckpt_path=path)
        return model.state_dict()

    whole = fit(every_step(), ModelCheckpoint("saved", save_top_k=-1))
    assert whole["net.1.num_batches_tracked"] == 4
    for path in saved_files():
        assert_identical(fit(path=path), whole)


def settle(trainer, module, *_):
    if trainer.global_step == 2:
        module.net[0].requires_grad_(False)
        module.net[1].eval()


@pytest.mark.parametrize(
    "hook", ["on_train_epoch_start", "on_train_batch_start", "on_validation_epoch_end", "on_train_epoch_end"]
)
def test_what_any_hook_froze_stays_frozen_through_two_resumes(hook):
    def callbacks(folder):
        in_validation = ModelCheckpoint(folder, save_top_k=-1, save_on_train_epoch_end=False)
        return LambdaCallback(**{hook: settle}), every_step(folder), in_validation

    whole = run(*callbacks("saved"), **SHORT)
    assert not whole.lightning_module.net[0].weight.requires_grad
    for path in saved_files():
        assert_same_run(run(LambdaCallback(**{hook: settle}), path=path, **SHORT), whole)
    run(*callbacks("again"), path="saved/step=003.ckpt", **SHORT)
    assert_same_run(run(path="again/step=005.ckpt", **SHORT), whole)


def test_flags_that_are_set_only_around_a_save_or_after_the_fit_are_not_kept():
    def save_frozen(trainer, module):
        module.freeze()
        trainer.save_checkpoint(f"saved/{trainer.current_epoch}.ckpt")
        module.unfreeze()

    first = run(LambdaCallback(on_train_epoch_start=save_frozen), max_epochs=1)
    first.lightning_module.net.eval().requires_grad_(False)
    first.save_checkpoint("saved/after.ckpt")
    for path in saved_files():
        module = run(path=path).lightning_module
        assert all(part.training for part in module.net.modules())
        assert all(parameter.requires_grad for parameter in module.parameters())


def test_a_layer_that_is_frozen_for_the_next_stage_stays_frozen():
    run(ModelCheckpoint("saved"), max_epochs=1)
    model = Noisy()
    model.net[0].requires_grad_(False)
    make_trainer(ExactResume()).fit(model, shuffled(), shuffled(4), ckpt_path=saved_files()[0])
    assert torch.equal(model.net[0].weight, torch.load(saved_files()[0])["state_dict"]["net.0.weight"])
