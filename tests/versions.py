"""What only the newer of the supported versions have. Without it, a test that uses it is skipped."""

import os

import pytest
import pytorch_lightning as pl

from lightning_kit.core.versions import NEEDS, is_at_least, takes_weights_only


def has(feature):
    return is_at_least(*NEEDS[feature])


def needs(distribution, version):
    return pytest.mark.skipif(
        not is_at_least(distribution, version), reason=f"needs {distribution} {version}"
    )


# Before that, Lightning trains once more on the batch at whose end the file was saved.
resumes_after_its_batch = needs("pytorch-lightning", "2.5")


def _or_skip(module, name):
    def skip(*_, **__):
        pytest.skip(f"needs Lightning's {name}")

    return getattr(module, name, None) or type(name, (), {"__new__": skip})


EMAWeightAveraging = _or_skip(pl.callbacks, "EMAWeightAveraging")
WeightAveraging = _or_skip(pl.callbacks, "WeightAveraging")
ModelParallelStrategy = _or_skip(pl.strategies, "ModelParallelStrategy")


def weights_only(value):
    """The argument for a Trainer's or a module's loader. Before Lightning 2.6, torch's variable stands in."""
    if takes_weights_only(pl.__version__):
        return {"weights_only": value}
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = str(int(not value))
    return {}


def missing_feature(error):
    """What the installed versions lack, if this report of a failure says so."""
    reasons = [
        f"{name} needs {' '.join(NEEDS[name])}"
        for name in NEEDS
        if f"{name} needs" in error and not has(name)
    ]
    if not is_at_least("pytorch-lightning", "2.6"):
        reasons.append("unexpected keyword argument 'save_on_exception'")
    return next((reason for reason in reasons if reason in error), None)
