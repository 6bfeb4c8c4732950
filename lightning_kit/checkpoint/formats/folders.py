"""Any strategy's folder, as the one checkpoint that a single process would have saved."""

from pathlib import Path

import torch

from lightning_kit.checkpoint.formats.dcp_folder import Folder, sharded_key
from lightning_kit.checkpoint.formats.rank_files import PartFiles
from lightning_kit.checkpoint.formats.zero_folder import ZeroFolder
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.names import clean_key
from lightning_kit.core.state import renamed
from lightning_kit.ema.averages import TRAINING
from lightning_kit.io.formats import KEY, LATEST_FILE
from lightning_kit.io.storage import PathLike


def read_folder(
    path: Path, shown: PathLike, *, trusted: bool, read_tensors: bool = True, read_optimizers: bool = True
) -> Checkpoint:
    """Tensors that are not read are meta tensors."""
    if (path / LATEST_FILE).is_file():
        checkpoint = ZeroFolder(path, shown, trusted=trusted).checkpoint(read_tensors=read_tensors)
    else:
        folder = Folder(path, shown, trusted=trusted)
        checkpoint = folder.checkpoint(read_tensors=read_tensors, read_optimizers=read_optimizers)
    section = checkpoint.get(KEY, {}).get("averages", {})
    files, found = PartFiles(path, shown, verify=read_tensors), {}
    for which, entries in section.get("weights", {}).items():
        for name, entry in entries.items():
            if isinstance(entry, str) and entry == sharded_key(which, name):
                blank = torch.empty(files.shape(which, name), device="meta")
                entries[name] = found[which, name] = files.whole(which, name) if read_tensors else blank
    if found:
        # The engine's own copy may have another rank's running statistics.
        state = checkpoint["state_dict"] = renamed(checkpoint["state_dict"], clean_key)
        for key, name in section["names"].items():
            if key in state:
                state[key] = found.get((section["evaluated"], name), found[TRAINING, name]).to(
                    state[key].dtype
                )
    return checkpoint
