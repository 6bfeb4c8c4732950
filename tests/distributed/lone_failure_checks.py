"""One rank fails while the other trains on. This ends the launch, so it comes last."""

from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint

from tests.distributed.models import Uneven
from tests.distributed.weight_checks import fit, small


def check_never_returns(make_trainer, shard):
    def fail(trainer, *_):
        if trainer.global_step == 2 and trainer.is_global_zero:
            raise RuntimeError("on one rank alone")

    saver = ModelCheckpoint("lone", "one", save_on_exception=True)
    fit(make_trainer, Uneven(shard), *small(), LambdaCallback(on_train_batch_start=fail), saver)
