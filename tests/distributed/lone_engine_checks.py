"""One rank fails in a validation, from which DeepSpeed comes back by a collective. This ends the launch."""

import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback

from lightning_kit import EMACallback
from tests.distributed.engine_checks import Net, fit, under


@under("zero2")
def check_never_returns(make_trainer, engine):
    def fail(trainer, module):
        if trainer.is_global_zero:
            raise RuntimeError("on one rank alone")
        dist.barrier()

    fit(make_trainer, engine, Net(), EMACallback(), LambdaCallback(on_validation_epoch_end=fail))
