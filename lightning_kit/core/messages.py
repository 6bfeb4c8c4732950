"""Wording for messages, and warnings and progress bars from rank zero."""

import os
import sys
import warnings
from collections.abc import Collection, Iterable
from typing import TypeVar

from lightning_kit.errors import LightningKitWarning, without_passwords

T = TypeVar("T")

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")


def is_rank_zero() -> bool:
    """Ask the process group if there is one by now, else the launcher's environment."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
    # Lightning's own launcher numbers processes within a node and sets no RANK.
    return rank == "0" and ("RANK" in os.environ or os.environ.get("NODE_RANK", "0") == "0")


def warn(message: str) -> None:
    """Issue a `LightningKitWarning` from rank zero."""
    if is_rank_zero():
        warnings.warn(without_passwords(message), LightningKitWarning, stacklevel=2)


def progress(items: Collection[T], label: str) -> Iterable[T]:
    """Show a bar on a terminal, once the work has taken two seconds."""
    if not (is_rank_zero() and sys.stderr and sys.stderr.isatty()):
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, delay=2, leave=False)


def printable(text: str) -> str:
    """Escape control characters: text from a file must not steer the terminal. Mask passwords in URLs."""
    text = without_passwords(text)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def first_names(names: Collection[str], limit: int = 3) -> str:
    """Join the first few names for a message: "a, b, c and 4 more"."""
    shown = ", ".join(list(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def format_size(size: float) -> str:
    """Write a number of bytes in decimal units: "3.2 MB"."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
