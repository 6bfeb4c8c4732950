"""What the jobs share: the callbacks, and an average worked out from a run that has none of them."""

from pathlib import Path

import torch

import lightning_kit as kit
from lightning_kit.trainer.callback import Callback
from tests.averaging import Trajectory, ratio, recursive
from tests.helpers import assert_identical
from tests.test_docs import reader, recipe

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Recorder(Trajectory, Callback):
    """For both namespaces."""

    def __deepcopy__(self, memo):
        return self  # Libraries copy their callbacks, and the test reads this one.


def callbacks(**executable):
    """All but `ExactResume`, which draws other random numbers by intent."""
    return [
        kit.EMACallback(),
        kit.PostHocEMACallback(snapshot_every_n_steps=2, dirpath=Path("snapshots")),
        kit.TrainableOnlyCheckpoint(),
        kit.WatchCallback(["gradients", "parameters", "activations"], log_freq=2),
        kit.HparamLogger({"data": Path("sales.csv")}),
        kit.ExecutableMetadataCallback(**executable),
        kit.DivergenceGuard(),
    ]


def assert_trained_alike(module, recorder):
    with kit.use_weights(module, "training"):
        assert_identical(module.state_dict(), recorder.states[-1])


@torch.no_grad()
def give_average(module, recorder):
    """Put the closed form of the average into the module that trained without the kit."""
    state = module.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if tensor.requires_grad or name.endswith(("running_mean", "running_var")):
            tensor.copy_(recursive(recorder.states, name, ratio))


def assert_averaged(actual, *, average, training):
    """Predictions are the average's, by a margin that tells them from the training weights'."""
    actual, average, training = (torch.as_tensor(each) for each in (actual, average, training))
    assert (actual - average).norm() < 0.01 * (training - average).norm()


def follow(library):
    """Run the samples of the library's section in the docs, and return their variables."""
    with reader(with_model=False) as person:
        person.follow(recipe("libraries.md", library))
    return person.namespace
