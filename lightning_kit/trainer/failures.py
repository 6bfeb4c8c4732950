"""Whether a rank that has an exception can still count on the others."""

import sys
import time
from contextlib import suppress

import torch.distributed as dist

from lightning_kit.trainer.lightning import private

_SECONDS_FOR_ALL_TO_FAIL = 5
_IS_HANDLED = "_lightning_kit_is_handled"


def start_run() -> None:
    """A run may start in an `except` block, as after a failed resume. That exception is not the run's."""
    exception = sys.exception()
    if exception is not None:
        vars(exception)[_IS_HANDLED] = True


def current_failure() -> BaseException | None:
    exception = sys.exception()
    return None if hasattr(exception, _IS_HANDLED) else exception


def all_ranks_failed() -> bool:
    """Whether every rank has the exception, as after SIGTERM. The store is asked, since it can time out."""
    with suppress(dist.DistError):
        store = private(dist, "distributed_c10d._get_default_store")()
        turn = store.add(f"lightning_kit/failures/{dist.get_rank()}", 1)
        count = f"lightning_kit/failed/{turn}"
        store.add(count, 1)
        deadline = time.monotonic() + _SECONDS_FOR_ALL_TO_FAIL
        while store.add(count, 0) < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.05)
        is_all = store.add(count, 0) == dist.get_world_size()
        # The first verdict holds, or a latecomer would wait for ranks that have given up.
        return bool(store.compare_set(f"lightning_kit/verdict/{turn}", "", str(is_all)) == b"True")
    return False
