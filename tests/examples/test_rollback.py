import re
from pathlib import Path

import pytest

from lightning_kit import LightningKitWarning
from tests.examples.script import PAGE, example
from tests.test_docs import assert_shown


def test_the_same_run_dies_and_recovers(capsys):
    with pytest.warns(LightningKitWarning, match="began to rise at step 400"):
        example("rollback").main()
    printed = capsys.readouterr().out
    died, recovered = map(float, re.findall(r"accuracy (\S+)%", printed))
    assert died < 50 < 95 < recovered
    assert_shown(re.search(r"rollback\.py\n```\n\n```text\n(.*?)```", PAGE, re.DOTALL)[1], printed)
    assert Path("outputs/rollback/rollback.png").read_bytes().startswith(b"\x89PNG")
