"""docs/errors.md has the package's exceptions, and the exit codes that its commands give."""

import re

import pytest
import torch
from click.testing import CliRunner

import lightning_kit as kit
from lightning_kit.cli import main
from tests.helpers import ROOT

PAGE = (ROOT / "docs/errors.md").read_text(encoding="utf-8")
FIXTURES = ROOT / "tests/fixtures"


def test_the_page_has_each_public_exception_with_its_other_base():
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", PAGE, re.MULTILINE))
    public = {name: getattr(kit, name) for name in kit.__all__}
    classes = {name: each for name, each in public.items() if isinstance(each, type)}
    assert set(rows) == {name for name, each in classes.items() if issubclass(each, Exception)}
    for name, meaning in rows.items():
        bases = {base.__name__ for base in classes[name].__bases__}
        told = set(re.findall(r"It is also a `(\w+)`", meaning))
        assert told == bases - {"LightningKitError", "Exception", "UserWarning"}
        assert issubclass(classes[name], kit.LightningKitError) == name.endswith("Error")


@pytest.mark.parametrize(
    ("meaning", "arguments"),
    [
        ("succeeded", ["verify", FIXTURES / "format1/full.ckpt"]),
        ("lists a damaged file", ["ls", "."]),
        ("A file is missing", ["verify", "absent.ckpt"]),
        ("damaged, too new", ["verify", "cut.ckpt"]),
        ("damaged, too new", ["verify", "new.ckpt"]),
        ("an export met NaN", ["export", FIXTURES / "nonfinite1/last.ckpt", "out.safetensors"]),
        ("arguments are wrong", ["export", FIXTURES / "format1/full.ckpt", "out.gguf"]),
        ("The base file is missing", ["verify", "alone.ckpt"]),
        ("went to NaN", ["verify", FIXTURES / "nonfinite1/last.ckpt"]),
    ],
)
def test_a_command_ends_with_the_code_that_the_page_gives(meaning, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = (FIXTURES / "format1/full.ckpt").read_bytes()
    (tmp_path / "alone.ckpt").write_bytes(small)
    (tmp_path / "cut.ckpt").write_bytes(small[:-100])
    torch.save({"state_dict": {}, "lightning_kit": {"format": 2}}, "new.ckpt")
    (code,) = re.findall(rf"^\| (\d) \| .*{meaning}", PAGE, re.MULTILINE)
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == int(code), result.output
    assert not isinstance(result.exception, Exception)  # A crash would give 1 too.
