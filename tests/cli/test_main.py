import platform

import pytorch_lightning as pl
import torch
from click.testing import CliRunner

from lightning_kit import __version__, save_model_checkpoint
from lightning_kit.cli import main
from tests.helpers import Model, run_python


def test_version_names_what_a_bug_report_needs_without_importing_torch():
    script = """
import sys
from lightning_kit.cli import main
main(["--version"], standalone_mode=False)
assert not {"torch", "numpy"} & sys.modules.keys()
"""
    first, second, *libraries = run_python("-c", script).stdout.splitlines()
    assert first == f"lightning-kit, version {__version__}"
    assert second.startswith(f"Python {platform.python_version()} on ")
    versions = dict(map(str.split, libraries))
    assert versions["pytorch-lightning"] == pl.__version__
    assert torch.__version__.startswith(versions["torch"])


def test_a_character_that_the_console_lacks_is_escaped():
    save_model_checkpoint(Model(), "模型é.ckpt")
    result = CliRunner(charset="cp1252").invoke(main, ["verify", "模型é.ckpt"])
    assert result.exit_code == 0
    assert result.output.startswith(r"\u6a21\u578bé.ckpt is whole")
