"""Weights that go to NaN on one rank. Each check runs on every rank."""

import math
import warnings

import torch.distributed as dist

from lightning_kit import LightningKitWarning, PostHocEMACallback, load_weights, read_metadata
from lightning_kit.io.storage import names_in
from lightning_kit.pipeline.run import last_finite
from tests.distributed.models import Uneven, local, whole
from tests.distributed.storage_checks import url_of
from tests.distributed.weight_checks import fit, small
from tests.helpers import assert_identical
from tests.nonfinite.test_last_finite import After, mark, saver
from tests.versions import ModelParallelStrategy


def check_all_ranks_agree_that_one_ranks_weights_have_exploded(make_trainer, shard):
    def explode(module):
        if dist.get_rank() == int(shard):
            local(module.head[0].bias).fill_(1e30)

    trainer = fit(make_trainer, Uneven(shard), After({4: explode}), *small(), saver("exploded"), max_steps=4)
    assert last_finite(trainer).endswith("exploded/last-finite.ckpt")
    assert (read_metadata(last_finite(trainer))["step"], mark("exploded/last.ckpt")) == (2, None)


def check_all_ranks_agree_on_the_last_finite_checkpoint(make_trainer, shard):
    def spoil(module):  # Without shards, only rank zero's weights are written.
        if dist.get_rank() == int(shard):
            local(module.head[0].bias).fill_(math.nan)

    fit(make_trainer, healthy := Uneven(shard), max_steps=2)
    setups = [("finite", {})]
    if shard:
        gathering = ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        setups += [(url_of("finite"), {}), ("finite-gathered", {"strategy": gathering})]
    for number, (folder, options) in enumerate(setups):
        snapshots = PostHocEMACallback(snapshot_every_n_steps=2, dirpath=f"finite-snapshots-{number}")
        callbacks = After({4: spoil}), *small(), snapshots, saver(folder)
        with warnings.catch_warnings(action="ignore", category=LightningKitWarning):
            trainer = fit(make_trainer, Uneven(shard), *callbacks, max_steps=4, **options)
        assert last_finite(trainer).endswith(f"{folder}/last-finite.ckpt")
        assert mark(f"{folder}/last.ckpt")["tensors"]["training"] == ["head.0.bias"]
        assert len(names_in(f"finite-snapshots-{number}")) == 1
        load_weights(loaded := Uneven(seed=1), last_finite(trainer), weights="training")
        assert_identical(whole(loaded), whole(healthy))
