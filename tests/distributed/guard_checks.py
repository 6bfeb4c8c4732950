"""One rank's bad batch is skipped by all."""

import torch

from lightning_kit import DivergenceGuard, EMACallback
from tests.distributed.models import Uneven, whole
from tests.guard.runs import batches, run, without
from tests.helpers import Model, assert_identical


def check_all_ranks_skip_what_is_bad_on_one(make_trainer, sharded):
    rank = torch.distributed.get_rank()
    data = batches(48)[rank::2]
    if rank == 1:
        data[2][0][3, 5] = torch.nan
        data[21][1] += 50
    for accumulated, bad in ((1, [2, 21]), (2, [2, 3, 20, 21])):
        models = [Uneven(shard=True) if sharded else Model() for _ in range(2)]
        guard = DivergenceGuard(spike_sigmas=6, window=16)
        options = {"build": make_trainer, "accumulate_grad_batches": accumulated}
        _, messages = run(models[0], data, guard, EMACallback(0.8), **options)
        run(models[1], without(data, *bad), EMACallback(0.8), **options)
        assert guard.skipped == 2
        for which in ("training", "ema"):
            assert_identical(*(whole(model, which) for model in models))
        if rank == 0:
            assert "Rank 1: The cause is in the input: batch.0 has NaN in sample 3 of 8" in messages[0]
            assert messages[1].endswith("batch=21-rank=1.pt.")
            assert torch.load(messages[0].split()[-1][:-1])["batch"][0][3, 5].isnan()


def check_a_model_whose_steps_use_different_layers(make_trainer, sharded):
    class Branches(Model):
        def __init__(self):
            super().__init__()
            self.extra = torch.nn.Parameter(torch.ones(()))

        def loss(self, batch):
            return super().loss(batch) * (self.extra if batch[0].isnan().any() else 1)

    if not sharded:
        data, models = batches(corrupt=[2] if torch.distributed.get_rank() else []), (Branches(), Branches())
        options = {"build": make_trainer, "strategy": "ddp_find_unused_parameters_true"}
        run(models[0], data, DivergenceGuard(), **options)
        run(models[1], without(data, 2), **options)
        assert_identical(*map(whole, models))
