"""The base: what a module's large tensors held when the kit first saw it, and its section in a file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from pydantic import BaseModel
from torch import nn

from lightning_kit.core.content import content_size
from lightning_kit.core.state import State, renamed
from lightning_kit.frozen.digests import Digests
from lightning_kit.trainer.backends import backend_of

SMALLEST_OMITTED = 64 * 1024


class Omitted(BaseModel):
    """A state-dict entry that was left out. One that is not an ordinary tensor has no dtype or shape."""

    digest: str
    size: int
    dtype: str | None
    shape: list[int] | None


class BaseSection(BaseModel):
    tensors: dict[str, Omitted] = {}
    file: str | None = None
    folders: list[str] = []

    def digests(self) -> set[str]:
        return {record.digest for record in self.tensors.values()}

    def renamed(self, rename: Callable[[str], str | None]) -> Self:
        return self.model_copy(update={"tensors": renamed(self.tensors, rename)})


def large_entries(state: State) -> State:
    return {key: value for key, value in state.items() if content_size(value) >= SMALLEST_OMITTED}


class Base:
    """Digests alone, with no names, so renaming, tying and compiling change nothing."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.digests: set[str] | None = None
        self.files: dict[str, set[str]] = {}  # base files written or met, and what each is known to hold
        self.digests_of = Digests().of

    def record(self) -> dict[str, str]:
        """Record the base, unless that has been done. Trainable tensors count: they may yet be frozen.

        Returns the digests that this call has taken, by key.
        """
        if self.digests is not None:
            return {}
        taken = self._current()
        self.digests = set(taken.values())
        return taken

    def adopt(self, digests: set[str], file: str | None) -> None:
        """Take over the base of a checkpoint, before its weights are loaded."""
        self.record()
        self.digests = digests.union(self.digests or ())
        if file:
            self.files.setdefault(file, set()).update(digests)

    def __contains__(self, digest: str) -> bool:
        return digest in (self.digests or ())

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """What is base before the block is base after it, even if the block casts it."""
        before = self._current() if self.digests else {}
        intact = [key for key, found in before.items() if found in self]
        yield
        if intact:
            now = self._current()
            self.adopt({now[key] for key in intact if key in now}, None)

    def _current(self) -> dict[str, str]:
        backend = backend_of(self.model)
        return self.digests_of(large_entries(backend.state_dict(self.model)), backend)
