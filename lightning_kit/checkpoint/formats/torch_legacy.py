"""What `torch.save` wrote before torch 1.6: pickles and then the tensors' bytes, with no checksums."""

from typing import IO

from lightning_kit.checkpoint.formats.outline import Outline, OutlineUnpickler
from lightning_kit.checkpoint.formats.torch_zip import TorchFile
from lightning_kit.io.conventions import OLD_FORMAT
from lightning_kit.io.storage import PathLike


class TorchLegacyFile(TorchFile):
    @staticmethod
    def recognises(start: bytes) -> bool:
        return start.startswith(OLD_FORMAT)

    @staticmethod
    def outline(file: IO[bytes], shown: PathLike) -> Outline:
        for _ in range(3):  # These describe the format and the machine.
            OutlineUnpickler(file).load()
        return Outline(OutlineUnpickler(file).load())
