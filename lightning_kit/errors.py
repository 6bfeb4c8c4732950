"""The errors and the warning that the kit raises."""

import re

MASK = "***"
# In each pattern, the first group stays and the rest of the match is the secret.
SECRETS_IN_URLS = (
    re.compile(r"(://[^\s/:@]*:)(?!\d+/)(?:[^\s,]{1,256}|[^\s/]{1,256})(?=@)"),
    re.compile(r"(https?://)[^\s/:@]+(?=@)"),
    re.compile(r"(?i)([?&](?:[\w-]*signature|sig|key|token)=)[^\s&]+"),
)


def without_passwords(text: str) -> str:
    """Mask what would let the reader of a log use the URLs in it."""
    for pattern in SECRETS_IN_URLS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


class LightningKitError(Exception):
    """Base of every error that the kit raises."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_passwords(each) if isinstance(each, str) else each for each in args))


class ConfigError(LightningKitError, ValueError):
    """An argument, a config or a set-up that cannot work."""


class CheckpointError(LightningKitError):
    """A file that cannot be written, read or trusted."""


class BaseMismatchError(CheckpointError):
    """The frozen weights that a checkpoint left out are neither in the module nor in a base file."""


class LightningKitWarning(UserWarning):
    """The run goes on, but perhaps not as its author meant."""
