"""Loader workers that outlast a signal to the whole job. If they died, the step and the save would fail."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable


def start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Leave Ctrl-C and SIGTERM to the training process, then run the user's own `worker_init_fn`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    owner = multiprocessing.parent_process()
    if owner and sys.platform == "linux":  # Elsewhere Python cannot tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from, args=[owner.pid], daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _exit_on_sigterm_from(pid: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != pid:
        pass
    os._exit(0)
