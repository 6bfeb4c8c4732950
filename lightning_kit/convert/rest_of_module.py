"""A folder holds one model. The rest of the module must not be left behind unnoticed."""

from collections.abc import Collection, Iterable

from lightning_kit.checkpoint.descriptions.trained import outside
from lightning_kit.core.messages import first_names, warn
from lightning_kit.errors import ConfigError


def check_rest_of_module(model: str, trained: Collection[str], keys: Iterable[str]) -> None:
    """For a folder that holds one model, which the user has not named. `trained` are the names outside it."""
    if trained:
        raise ConfigError(
            f"The folder can hold only {model}, and {first_names(trained)} trained outside it. Pass "
            f"submodule={model!r} for that part alone, and export the others to .safetensors files, each "
            "with its own submodule=."
        )
    if rest := outside(model, keys):
        warn(
            f"The folder will hold {model} alone, without {first_names(rest)}. "
            f"A .safetensors export has those too. Pass submodule={model!r} to silence this."
        )
