import re
import tomllib

from tests.helpers import ROOT
from tests.test_docs import read


def test_the_docs_list_the_versions_that_the_session_installs():
    group = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["downstream"]
    pinned = dict(re.findall(r"([\w-]+)(?:\[\w+\])?==(\S+)", " ".join(group)))
    assert (
        dict(re.findall(r"^\| ([\w-]+) \| (\d\S+) \|", read("how-to/libraries.md"), re.MULTILINE)) == pinned
    )
