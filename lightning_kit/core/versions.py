"""Every difference between the supported versions of the libraries under us."""

import os
from functools import cache
from importlib.metadata import version as installed_version

from packaging.version import Version

from lightning_kit.errors import ConfigError

# The features that need more than the package does: a distribution, and its first version that will do.
NEEDS = {
    "ExactResume": ("pytorch-lightning", "2.6"),
    "An executable": ("torch", "2.9"),
}


@cache
def is_at_least(distribution: str, version: str) -> bool:
    """A pre-release counts as its release."""
    return Version(installed_version(distribution)).release >= Version(version).release


def require(feature: str) -> None:
    distribution, version = NEEDS[feature]
    if not is_at_least(distribution, version):
        raise ConfigError(
            f"{feature} needs {distribution} {version} or later, and {installed_version(distribution)} is "
            "installed. Upgrade it, or do without: the rest of the kit works as it is."
        )


def takes_weights_only(lightning_version: str) -> bool:
    """Whether a Trainer's methods and its strategy's `load_checkpoint` have that argument."""
    return Version(lightning_version).release >= (2, 6)


def unpickles_checkpoints(lightning_version: str) -> bool:
    """For a Trainer that has no such argument. Before 2.4 it leaves the choice to torch."""
    is_forced = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
    return is_forced or Version(lightning_version).release >= (2, 4)
