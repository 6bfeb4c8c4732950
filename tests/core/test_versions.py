import pytest
import torch

import lightning_kit as kit
from lightning_kit.core import versions


@pytest.fixture
def installed(monkeypatch):
    def install(version):
        versions.is_at_least.cache_clear()
        monkeypatch.setattr(versions, "installed_version", lambda _: version)

    yield install
    versions.is_at_least.cache_clear()


@pytest.mark.parametrize(
    ("version", "expected"),
    [("2.10.0+cpu", True), ("2.9.0rc1", True), ("2.9.0.dev2", True), ("2.8.1", False)],
)
def test_versions_compare_as_numbers(installed, version, expected):
    installed(version)
    assert versions.is_at_least("torch", "2.9") == expected


@pytest.mark.parametrize(
    ("use", "needed"),
    [
        (kit.ExactResume, "pytorch-lightning 2.6"),
        (lambda: kit.ExecutableMetadataCallback(export_path="model.pt2"), "torch 2.9"),
        (lambda: kit.export_executable(torch.nn.ReLU(), "model.pt2", torch.ones(2)), "torch 2.9"),
        (lambda: kit.load_executable("model.pt2"), "torch 2.9"),
    ],
)
def test_a_feature_that_needs_more_says_which_version_at_once(installed, use, needed):
    installed("2.5.0")
    with pytest.raises(kit.ConfigError, match=f"needs {needed} or later, and 2.5.0 is installed"):
        use()
    kit.ExecutableMetadataCallback()
