"""The line of docs/hydra.md, without which Hydra 1.3 cannot start on Python 3.14.

Python imports this from PYTHONPATH at startup, so it also reaches the ranks that Lightning launches.
"""

import argparse

argparse.ArgumentParser._check_help = lambda *_: None
