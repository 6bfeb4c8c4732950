"""Every Python that a test starts imports this from PYTHONPATH, and so do the ranks that it launches."""

import argparse
import atexit
import gc
import sys

# Importing torch and Lightning makes a million objects. Walking them, then and at the end, takes seconds.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

if sys.version_info >= (3, 14):
    argparse.ArgumentParser._check_help = lambda *_: None  # The line of docs/hydra.md, for Hydra 1.3.
