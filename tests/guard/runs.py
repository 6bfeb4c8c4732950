"""Runs with some corrupt batches, and the same runs without them."""

import copy
import warnings

import torch
from torch.utils.data import DataLoader

from lightning_kit import DivergenceGuard, LightningKitWarning
from tests.helpers import assert_identical, loader, make_trainer, weights


def batches(count=8, corrupt=(), value=torch.nan):
    data = [[x.clone(), y.clone()] for x, y in loader(count)]
    for index in corrupt:
        data[index][0][3, 5] = value
    return data


def without(data, *indices):
    return [batch for index, batch in enumerate(data) if index not in indices]


def run(model, data, *callbacks, ckpt_path=None, build=make_trainer, **options):
    """Return the Trainer, and the kit's warnings."""
    trainer = build(
        *callbacks, **{"max_epochs": 1, "limit_val_batches": 0, "use_distributed_sampler": False, **options}
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LightningKitWarning)
        trainer.fit(model, DataLoader(data, None, collate_fn=copy.copy), ckpt_path=ckpt_path)
    return trainer, [str(each.message) for each in caught if each.category is LightningKitWarning]


def state(trainer):
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    optimizers = [each.state_dict() for each in trainer.optimizers]
    counts = [group.get("step", 0) for each in optimizers for group in each["param_groups"]]
    states = [each.get("state", {}) for each in optimizers]
    return weights(trainer.lightning_module), states, counts, scaler.state_dict() if scaler else {}


def assert_as_if_they_never_came(build, data, bad, *, guard=None, options=dict, skips=None):
    """`options` makes the Trainer's arguments afresh for each run."""
    guard = guard or DivergenceGuard()
    guarded, messages = run(build(), data, guard, **options())
    clean, _ = run(build(), without(data, *bad), **options())
    assert guard.skipped == (len(bad) if skips is None else skips)
    assert_identical(state(guarded), state(clean))
    trained, start = weights(clean.lightning_module), weights(build())
    assert any(not torch.equal(trained[name], start[name]) for name in start if "weight" in name)
    return messages


# With this window, generations are taken at steps 0, 32 and 64. A rise from step 70 on is a divergence at its
# 24th step, and the run goes back to the older generation.
WINDOW, KEPT, RISE, NOTICED = 32, 32, 70, 93


def dying(count=100, bad=range(RISE, NOTICED + 1)):
    """Batches whose targets are far off, with every number finite."""
    data = batches(count)
    for index in bad:
        data[index][1] += 30
    return data


def rolling_back(**options):
    return DivergenceGuard(window=WINDOW, on_divergence="rollback", **options)
