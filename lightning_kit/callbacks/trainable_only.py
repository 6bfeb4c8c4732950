"""Checkpoints without the frozen base."""

import os
from collections.abc import Iterable
from functools import cached_property

import pytorch_lightning as pl

from lightning_kit.core.arguments import checked, choice, flag, patterns
from lightning_kit.errors import ConfigError
from lightning_kit.frozen.omit import FrozenFilter
from lightning_kit.io.storage import absolute
from lightning_kit.pipeline.roles import FrozenFilterCallback
from lightning_kit.run_storage import storage_of
from lightning_kit.trainer.backends import refuse_unsupported
from lightning_kit.trainer.callback import PlainPickle
from lightning_kit.trainer.lightning import refuse_duplicate
from lightning_kit.trainer.ranks import on_rank_zero


class TrainableOnlyCheckpoint(PlainPickle, FrozenFilterCallback):
    """Leave the frozen base out of every checkpoint that the Trainer saves, and check it on each load.

    Args:
        keep: Name patterns for frozen tensors to keep in every checkpoint.
        save_base: True writes the base once, beside the checkpoints. A folder's name writes it there, so that
            a sweep shares one copy. False writes none. Pass that only if you can build the same frozen
            weights again, bit for bit, as with a pretrained model.
        on_base_mismatch: When the base can be had neither from the module nor from a base file: "error", or
            "warn" to go on with the module's own frozen weights, such as a cast or quantised copy.
        pickle_hyperparameters: Store even a hyperparameter that holds omitted tensors, such as a captured
            network, as Lightning does. It then brings its base into every checkpoint. By default it leaves a
            stand-in, which only the kit's `load_from_checkpoint` can build again.

    **What is left out.** The base is what the module's tensors held when the callback first saw it, after
    `configure_model`. A parameter or buffer is left out if it is frozen, has 64 KiB or more, and still has
    that content. So a layer that was trained and then frozen stays in. Quantised layers work, as in QLoRA.

    **Writes** are atomic and synced: a kill or a full disk leaves the previous file whole. The exceptions are
    a mount that cannot rename, and a file that another Windows program holds open, which are copied over in
    place. A `CheckpointIO` of your own is used as it is, and its files are not verified. One with its own
    `save_checkpoint`, which may encrypt, also gets the base, as `base-<digest>.pt`. If it does not give that
    back unchanged, the base stays in every checkpoint.
    """

    _not_pickled = ("frozen_filter",)

    @checked
    def __init__(
        self,
        *,
        keep: str | Iterable[str] | None = None,
        save_base: bool | str | os.PathLike[str] = True,
        on_base_mismatch: str = "error",
        pickle_hyperparameters: bool = False,
    ) -> None:
        is_text = isinstance(save_base, str | os.PathLike)
        is_folder = is_text and str(save_base).lower() not in ("true", "false", "")
        self._keep = patterns("keep", keep) or ()
        self._save_base: bool | str = absolute(str(save_base)) if is_folder else flag("save_base", save_base)
        self._on_base_mismatch = choice("on_base_mismatch", on_base_mismatch, ("error", "warn"))
        self.pickle_hyperparameters = flag("pickle_hyperparameters", pickle_hyperparameters)

    @cached_property
    def frozen_filter(self) -> FrozenFilter:
        return FrozenFilter(self._keep, self._save_base, self._on_base_mismatch)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        refuse_unsupported(trainer, type(self).__name__)
        storage = storage_of(trainer)
        if storage.has_rank_files:
            raise ConfigError(
                f"{type(self).__name__} cannot leave the base out of the folders that "
                f"{type(trainer.strategy).__name__} writes. Use FSDPStrategy with state_dict_type='full', or "
                "ModelParallelStrategy with fully_shard, or remove the callback."
            )
        refuse_duplicate(trainer, TrainableOnlyCheckpoint, "It covers every save, so remove the other.")
        super().setup(trainer, pl_module, stage)
        storage.make_writes_atomic()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.frozen_filter.folder:
            on_rank_zero(trainer, self.frozen_filter.check_folder)
