"""Every Python that a test starts imports this from PYTHONPATH, and so do the ranks that it launches."""

import argparse
import atexit
import gc
import sys

from lightning_utilities.core.imports import RequirementCache

# Importing torch and Lightning makes a million objects. Walking them, then and at the end, takes seconds.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

# As in a plain installation: torchmetrics would import transformers, which takes over a second.
_is_met = RequirementCache.__bool__
RequirementCache.__bool__ = lambda self: "transformers" not in str(self.requirement) and _is_met(self)

if sys.version_info >= (3, 14):
    argparse.ArgumentParser._check_help = lambda *_: (
        None
    )  # The line of docs/how-to/projects.md, for Hydra 1.3.
