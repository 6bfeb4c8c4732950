"""The errors and the warning that the kit raises."""

import re
import sys
from typing import Any

MASK = "***"
_VALUE = r"""[^\s&"'`]"""
# In each pattern, the first group stays and the rest of the match is the secret.
_CREDENTIALS = (
    # A password, with whatever characters. Neither a port nor the `::` of a chained URL starts one.
    re.compile(r"(://[^\s/:]*+:)(?!\d+/|:[\w:]++//)(?:[^\s,]{1,4096}|[^\s/]{1,4096})(?=@)"),
    # A token in the place of the user's name.
    re.compile(r"(https?://)[^\s/:]+(?=@)"),
    # A parameter whose name sounds secret, and any that is long enough to be a token.
    re.compile(
        rf"(?i)([?&#](?=[\w.-]*?(?:sig|key|token|secret|pass|pwd|cred|auth(?!ors?=)))[\w.-]++=){_VALUE}+"
    ),
    re.compile(rf"([?&#][\w.-]++=){_VALUE}{{16,}}"),
)


def without_passwords(text: str) -> str:
    """Mask what would let a reader use the URLs in a text. All that the kit says or records comes by here."""
    for pattern in _CREDENTIALS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def _masked(value: Any) -> Any:
    return without_passwords(value) if type(value) is str else value


class LightningKitError(Exception):
    """Base of every error that the kit raises."""

    def __init__(self, *args: object) -> None:
        super().__init__(*map(_masked, args))
        # A traceback also prints the errors that led to this one, and a library's may quote the same URL.
        earlier = sys.exception()
        while earlier is not None:
            earlier.args = tuple(map(_masked, earlier.args))
            if isinstance(earlier, OSError) and earlier.filename:
                earlier.filename = _masked(earlier.filename)
            earlier = earlier.__context__

    def add_note(self, note: str) -> None:
        super().add_note(without_passwords(note))


class ConfigError(LightningKitError, ValueError):
    """An argument, a config or a set-up that cannot work."""


class CheckpointError(LightningKitError):
    """A file that cannot be written, read or trusted."""


class BaseMismatchError(CheckpointError):
    """The frozen weights that a checkpoint left out are neither in the module nor in a base file."""


class DivergenceError(LightningKitError):
    """`DivergenceGuard` has stopped a run. A sweep may catch it, and go on to its next trial."""


class LightningKitWarning(UserWarning):
    """The run goes on, but perhaps not as its author meant."""
