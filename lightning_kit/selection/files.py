"""The checkpoints of a folder that a module can take, and why it cannot take the others."""

import math
import posixpath
import re
from contextlib import suppress

from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.core.messages import first_names
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.io.storage import folder_of
from lightning_kit.runs.listing import Entry, Listing
from lightning_kit.selection.loading import Candidate, Loader, Member
from lightning_kit.selection.same_model import SameModel
from lightning_kit.selection.scoring import Scorer

_LENIENT_ADVICE = re.compile(r" [^.]*`strict_loading = False`[^.]*\.")  # It would score half a model.


class Files:
    """A file is read only once it is wanted, so a large sweep costs no more than its trials."""

    def __init__(self, folder: str, loader: Loader, scorer: Scorer, mode: str | None) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}  # by path, newest first, and none that was passed over
        self.passed_over: list[str] = []
        self.same_model = SameModel(loader, scorer)
        self._loader = loader
        self._monitor = scorer.monitor
        self._has_other_models = False
        self._sets: dict[str, list[Member]] = {}
        for entry in sorted(Listing(folder).entries, key=lambda each: (-(each.step or 0), each.path)):
            if entry.problem:
                self.pass_over(entry.path, entry.problem)
            elif entry.nonfinite:
                self.pass_over(entry.path, "It has weights that are not finite.")
            elif entry.step is not None and not (entry.is_average or entry.is_companion):
                self.entries[entry.path] = entry
        self.run_folders = set(map(folder_of, self.entries))  # also of those that get passed over
        self.mode = self._checked_mode(mode)
        self._best = min(self.entries.values(), key=self.rank, default=None)
        self._prefer_the_modules_base()
        self.last = self._newest_that_fits()

    def _checked_mode(self, given: str | None) -> str:
        pairs = {pair for entry in self.entries.values() for pair in entry.modes}
        stored = {mode for monitor, mode in pairs if monitor == self._monitor}
        if given is None and len(stored) > 1:
            raise ConfigError(
                f"Some checkpoints in {self.folder} were ranked by the highest {self._monitor} and some by "
                "the lowest. Say which is better, with mode='max' or mode='min'."
            )
        if given and stored and given not in stored:
            raise ConfigError(
                f"mode={given!r} would pick the worst weights: the checkpoints in {self.folder} rank "
                f"{self._monitor} with mode={stored.pop()!r}. Leave mode out. If it is they that are wrong, "
                "log the metric under another name, and select by that."
            )
        return given or next(iter(stored), "min")

    def rank(self, entry: Entry) -> float:
        """By the stored score. Lower is better."""
        score = entry.score(self._monitor)
        if score is None:
            return math.inf
        return score if self.mode == "min" else -score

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
        advice = self.report(3) or "Name a folder into which its ModelCheckpoint has saved."
        kind = type(self._loader.module).__name__
        raise ConfigError(f"{self.folder} holds no checkpoint that fits this {kind}. {advice}")

    def sets_in(self, path: str) -> list[Member]:
        """The evaluated set comes first. A file is loaded once before it is counted on."""
        if path in self.entries and path not in self._sets:
            try:
                file = self._loader.open(Member(path, None))
                file.held.clear()
                self._loader.load(Candidate(path, (Member(path, None),)))
                objection = self.same_model.objection(self.entries[path], self.entries.values())
            except (CheckpointError, OSError) as error:
                why, is_misfit = _LENIENT_ADVICE.subn("", str(error))
                self.pass_over(path, why, is_another_model=bool(is_misfit))
                return []
            if objection:
                self.pass_over(path, objection, is_another_model=True)
                return []
            self._loader.share_base(file.omitted)
            others = [TRAINING, *file.reader.updates] if file.reader.updates else []
            names = dict.fromkeys([file.reader.name_of(None), *others])
            self._sets[path] = [Member(path, name) for name in names]
        return self._sets.get(path, [])

    def pass_over(self, what: str, why: object, *, is_another_model: bool = False) -> None:
        self.entries.pop(what, None)
        self._sets.pop(what, None)
        self._has_other_models |= is_another_model
        self.passed_over.append(str(why) if what in str(why) else f"{what}: {why}")

    def pass_over_run(self, folder: str, finding: str) -> None:
        for path in [each for each in self.entries if folder_of(each) == folder]:
            del self.entries[path]
            self._sets.pop(path, None)
        why = f"{finding}, so the files in {folder} are of another model or other data."
        self.pass_over(folder, why, is_another_model=True)

    def report(self, limit: int | None = None) -> str:
        """What was passed over and why, whether that may have been the best, and what to do about it."""
        sentences = self.passed_over[:limit]
        best = self._best
        path = "path"
        if best and self.rank(best) < math.inf and best.path not in self.entries:
            path = repr(best.path)
            keys = self.same_model.differences(best)
            settings = f" It differs from the module in {first_names(keys)}." if keys else ""
            score = f"{self._monitor}, {best.score(self._monitor):.6g}"
            sentences.insert(0, f"{best.path} has the best stored {score}, and is left out.{settings}")
        if self._has_other_models:
            kind = type(self._loader.module).__name__
            sentences.append(
                "To try another model's files, call again with a module built from one: "
                f"kit.load_from_checkpoint({kind}, {path})."
            )
        return " ".join(sentences)

    def label(self, member: Member) -> str:
        return f"{self.short(member.path)} ({member.weights})"

    def short(self, path: str) -> str:
        return path.removeprefix(self.folder.rstrip("/")).lstrip("/") or posixpath.basename(path)
