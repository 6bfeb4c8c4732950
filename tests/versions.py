"""What only the newer of the supported versions have. Without it, a test that uses it is skipped."""

import pytest
import pytorch_lightning as pl

from lightning_kit.core.versions import NEEDS, is_at_least


def has(feature):
    return is_at_least(*NEEDS[feature])


def needs(distribution, version):
    return pytest.mark.skipif(
        not is_at_least(distribution, version), reason=f"needs {distribution} {version}"
    )


def _or_skip(module, name):
    def skip(*_, **__):
        pytest.skip(f"needs Lightning's {name}")

    return getattr(module, name, None) or type(name, (), {"__new__": skip})


EMAWeightAveraging = _or_skip(pl.callbacks, "EMAWeightAveraging")
WeightAveraging = _or_skip(pl.callbacks, "WeightAveraging")
ModelParallelStrategy = _or_skip(pl.strategies, "ModelParallelStrategy")
