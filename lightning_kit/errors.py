"""The errors and the warning that the kit raises."""


class LightningKitError(Exception):
    """Base of every error that the kit raises."""


class ConfigError(LightningKitError, ValueError):
    """An argument, a config or a set-up that cannot work."""


class CheckpointError(LightningKitError):
    """A file that cannot be written, read or trusted."""


class BaseMismatchError(CheckpointError):
    """The frozen weights that a checkpoint left out are neither in the module nor in a base file."""


class LightningKitWarning(UserWarning):
    """The run goes on, but perhaps not as its author meant."""
