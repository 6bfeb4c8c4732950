"""The checkpoints of a folder that a module can take, and why it cannot take the others."""

import posixpath
from contextlib import suppress

from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.runs.listing import Entry, Listing
from lightning_kit.selection.loading import Candidate, Loader, Member


class Files:
    """A file is read only once it is wanted, so a large sweep costs no more than its trials."""

    def __init__(self, folder: str, loader: Loader) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}  # by path, newest first, and none that was passed over
        self.passed_over: list[str] = []
        self._loader = loader
        self._sets: dict[str, list[Member]] = {}
        for entry in sorted(Listing(folder).entries, key=lambda each: (-(each.step or 0), each.path)):
            if entry.problem:
                self.pass_over(entry.path, entry.problem)
            elif entry.nonfinite:
                self.pass_over(entry.path, "It has weights that are not finite.")
            elif entry.step is not None and not (entry.is_average or entry.is_companion):
                self.entries[entry.path] = entry
        self._prefer_the_modules_base()
        self.last = self._newest_that_fits()

    def _prefer_the_modules_base(self) -> None:
        """If no file has it, as when it is random, the first file that loads decides."""
        omitting = [entry for entry in self.entries.values() if entry.base != "included"]
        one_of_each = {entry.base_file: entry.path for entry in omitting}
        for path in one_of_each.values():
            with suppress(CheckpointError, OSError):  # It is named once it is wanted.
                base = CheckpointReader(path, trusted=False, read_tensors=False).stored().plain().base
                if self._loader.has_base(base.tensors):
                    self._loader.share_base(base.tensors)

    def _newest_that_fits(self) -> str:
        for path in list(self.entries):
            if self.sets_in(path):
                return path
        advice = " ".join(self.passed_over[:3]) or "Name a folder into which its ModelCheckpoint has saved."
        kind = type(self._loader.module).__name__
        raise ConfigError(f"{self.folder} holds no checkpoint that fits this {kind}. {advice}")

    def sets_in(self, path: str) -> list[Member]:
        """The evaluated set comes first. A file is loaded once before it is counted on."""
        if path in self.entries and path not in self._sets:
            try:
                file = self._loader.open(Member(path, None))
                file.held.clear()
                self._loader.load(Candidate(path, (Member(path, None),)))
            except (CheckpointError, OSError) as error:
                self.pass_over(path, error)
                return []
            self._loader.share_base(file.omitted)
            others = [TRAINING, *file.reader.updates] if file.reader.updates else []
            names = dict.fromkeys([file.reader.name_of(None), *others])
            self._sets[path] = [Member(path, name) for name in names]
        return self._sets.get(path, [])

    def pass_over(self, what: str, why: object) -> None:
        self.entries.pop(what, None)
        self.passed_over.append(str(why) if what in str(why) else f"{what}: {why}")

    def label(self, member: Member) -> str:
        return f"{self.short(member.path)} ({member.weights})"

    def short(self, path: str) -> str:
        return path.removeprefix(self.folder.rstrip("/")).lstrip("/") or posixpath.basename(path)
