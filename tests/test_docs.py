"""Every Python sample in the docs runs. tests/test_cli.py and tests/examples/ run the commands."""

import re

import pytest

from lightning_kit import close_loggers
from tests.helpers import ROOT, Model, loader


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if samples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page):
    namespace = {"model": Model(), "train_loader": loader(), "val_loader": loader(1)}
    try:
        for sample in samples(page):
            exec(compile(sample, page.name, "exec"), namespace)
    finally:
        close_loggers()


def test_api_reference_lists_every_public_name():
    import lightning_kit

    listed = re.findall(r"^::: lightning_kit\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == lightning_kit.__all__
