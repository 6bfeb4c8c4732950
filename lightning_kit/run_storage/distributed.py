"""Checkpoints through torch.distributed.checkpoint, gathered into one file or sharded into a folder.

The strategy's own read overwrites the weights as it goes, before anything can be checked. So the read is
done here, and the backend loads afterwards, as with any other strategy.
"""

import os
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_kit.checkpoint.formats import open_checkpoint
from lightning_kit.checkpoint.formats.dcp_folder import DcpFolder
from lightning_kit.checkpoint.formats.rank_files import sharded_key
from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint
from lightning_kit.core.names import named_tensors
from lightning_kit.core.state import State, canonical
from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import PathLike, discard, is_local, kind_of, old_name
from lightning_kit.run_storage.files import Read, Storage, Write, weights_in
from lightning_kit.run_storage.folders import make_room, replace_folder, upload_folder
from lightning_kit.run_storage.gathering import state_dict_in_place
from lightning_kit.trainer.ranks import failing_together, on_rank_zero
from lightning_kit.trainer.wrapping import overridden


class DistributedStorage(Storage):
    """Whichever of the two a run writes, it reads both."""

    needs_all_ranks = True

    def base_in_place(self) -> AbstractContextManager[None]:
        return state_dict_in_place(self)

    def read(self, path: str, original: Read, *, trusted: bool) -> Checkpoint:
        """Read without touching the module. From a folder, each rank reads its own shards."""
        trainer = self.trainer
        self.backend.reshard(trainer.lightning_module)
        with ExitStack() as download:
            with failing_together(trainer):
                container = download.enter_context(open_checkpoint(path, trusted=trusted))
                if not isinstance(container, DcpFolder):
                    checkpoint: Checkpoint = container.read_for_trainer(verify=trainer.is_global_zero)
                    return checkpoint
                container.verify(trainer.global_rank, trainer.world_size)
            return self._read_shards(container)

    def _read_shards(self, folder: DcpFolder) -> Checkpoint:
        import torch.distributed.checkpoint as dcp

        tensors = named_tensors(self.trainer.lightning_module)
        averages = folder.meta.get(KEY, {}).get("averages", {}).get("weights", {})
        names = {sharded_key(which, name): name for which in averages for name in averages[which]}
        values = folder.blanks("meta")
        for key, blank in values.items():
            # ("state_dict", name) or ("optimizer_0", "state", name, "exp_avg"): split as the module's is.
            where = folder.index.planner_data[key]
            name = where[1] if where[0] == "state_dict" else where[2]
            own = tensors.get(names.get(name, name))
            if (
                blank is not None
                and own is not None
                and self.backend.layout(own)
                and own.shape == blank.shape
            ):
                values[key] = torch.empty_like(own, dtype=blank.dtype)
            elif blank is not None:
                values[key] = torch.empty_like(blank, device="cpu")
        wanted = {key: value for key, value in values.items() if value is not None}
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)  # type: ignore[attr-defined]
        reader = dcp.FileSystemReader(folder.path)  # type: ignore[attr-defined]
        with overridden(reader, read_metadata=lambda *_, **__: folder.index):
            dcp.load(wanted, storage_reader=reader, planner=planner, no_dist=True)  # type: ignore[attr-defined]
        return folder.assemble(values)

    def _module_versions(self) -> Any:
        """The strategy's state dict has lost them, and without them modules would migrate it on load."""
        state = self.backend.state_dict(self.trainer.lightning_module)
        return vars(state).get("_metadata", {})


class GatheredFiles(DistributedStorage):
    def write(self, checkpoint: Checkpoint, path: PathLike, original: Write) -> None:
        trainer = self.trainer
        state = checkpoint["state_dict"] = canonical(checkpoint["state_dict"])
        vars(state)["_metadata"] = self._module_versions()
        target: str = trainer.strategy.broadcast(os.fspath(path))
        # The strategy would delete a folder of that name before it writes the file.
        on_rank_zero(trainer, partial(make_room, target, "file"))
        if is_local(target):
            original(target)
        elif trainer.is_global_zero:  # The strategy would take the URL for a relative path.
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, target)
        if trainer.is_global_zero and kind_of(target) == "file":
            discard(old_name(target))


class ShardedFolders(DistributedStorage):
    """Each rank writes its parts. Only those in `state_dict` are saved so, and the averages join them."""

    uses_plugin = False

    def is_split(self, state: State) -> bool:
        return True

    def stored(self, model_tensor: Tensor) -> Tensor:
        return model_tensor

    def weights_to_write(self, checkpoint: Checkpoint) -> tuple[State, AveragesSection | None]:
        return weights_in(checkpoint)

    def write(self, checkpoint: Checkpoint, path: PathLike, original: Write) -> None:
        state = checkpoint["state_dict"] = canonical(checkpoint["state_dict"])
        checkpoint[KEY]["module_versions"] = self._module_versions()
        for which, tensors in checkpoint[KEY].get("averages", {}).get("weights", {}).items():
            for name, tensor in tensors.items():
                if isinstance(tensor, Tensor):
                    state[sharded_key(which, name)] = tensor
                    tensors[name] = sharded_key(which, name)
        target: str = self.trainer.strategy.broadcast(os.fspath(path))
        if is_local(target):
            replace_folder(self.trainer, Path(target), original)
        else:
            upload_folder(self.trainer, checkpoint, target, original)
