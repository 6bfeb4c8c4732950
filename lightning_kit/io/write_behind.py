"""A file whose bytes go to the disk while more are written, so that the sync at its end finds little left."""

import io
import os
import sys
from contextlib import suppress
from typing import Any

STRETCH = 2**24  # the bytes that gather before they are sent


class WriteBehindFile(io.BufferedRandom):
    """A new file, open for writing and reading."""

    def __init__(self, path: str) -> None:
        super().__init__(io.FileIO(path, "x+"))
        self._sent = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        if sys.platform == "linux":
            end = self.tell()
            if end - self._sent >= STRETCH:
                # This advice starts the writing, and does not wait. A sync would end a bucket mount's upload.
                with suppress(OSError):
                    os.posix_fadvise(self.fileno(), self._sent, end - self._sent, os.POSIX_FADV_DONTNEED)
                self._sent = end
        return count
