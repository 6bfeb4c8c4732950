"""Files from two ranks, resumed on another number of them."""

import torch

from tests import helpers
from tests.distributed.models import Uneven, whole
from tests.distributed.weight_checks import fit, small


def check_resume_matches_one_uninterrupted_process(make_trainer, shard):
    fit(helpers.make_trainer, oracle := Uneven(), *small())
    for name in ("own", "gathered"):
        fit(make_trainer, resumed := Uneven(shard, seed=1), *small(), ckpt_path=f"portable/{name}.ckpt")
        for which in ("training", "ema"):
            torch.testing.assert_close(whole(resumed, which), whole(oracle, which))
