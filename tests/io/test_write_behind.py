import errno
import os
import random
import sys
from pathlib import Path

import pytest

from lightning_kit.io.storage import atomic_write
from lightning_kit.io.write_behind import STRETCH


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes the advice")
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_long_file_is_sent_to_the_disk_as_it_grows_and_synced_only_when_whole(is_refused, monkeypatch):
    calls = []
    advise, sync = os.posix_fadvise, os.fsync

    def noted_advice(descriptor, start, length, advice):
        calls.append((start, length))
        if is_refused:
            raise OSError(errno.ENOSYS, "not on this mount")
        advise(descriptor, start, length, advice)

    monkeypatch.setattr(os, "posix_fadvise", noted_advice)
    monkeypatch.setattr(os, "fsync", lambda descriptor: (calls.append("sync"), sync(descriptor)))
    half = random.Random(0).randbytes(STRETCH // 2)
    with atomic_write("long") as file:
        for _ in range(5):
            file.write(half)
    assert calls == [(0, STRETCH), (STRETCH, STRETCH), "sync", "sync"]  # the file, and its folder
    assert Path("long").read_bytes() == half * 5
