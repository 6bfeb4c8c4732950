"""Which candidates get the trials, and in which order."""

import math
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from torch import Tensor
from tqdm.auto import tqdm

from lightning_kit.core.paths import path_parts, shared_length
from lightning_kit.ema.averages import TRAINING
from lightning_kit.ema.posthoc import Width
from lightning_kit.ema.snapshots import Snapshots, last_snapshots
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.io.storage import folder_of
from lightning_kit.runs.finding import Found
from lightning_kit.runs.listing import Entry
from lightning_kit.selection.files import Files
from lightning_kit.selection.loading import Candidate, Loader, Member
from lightning_kit.selection.same_model import ROUNDING
from lightning_kit.selection.scoring import Scorer
from lightning_kit.trainer.ranks import from_each_rank

_MEANS_OF = (2, 3, 5)
_FIRST_WIDTH = 0.1
_WIDTHS = (0.01, 0.28)  # The search stays between these.
_NEAR = 1.35  # Widths within this ratio score alike.
_OTHER_SCORE = 0.01  # Relative. Mixed precision may change a score by less.


@dataclass(frozen=True)
class Trial:
    name: str
    score: float
    candidate: Candidate = field(repr=False, compare=False)


class Search:
    """`trials` is always in order, best first. Among equal scores, the earlier and simpler candidate wins."""

    def __init__(self, files: Files, loader: Loader, scorer: Scorer, max_trials: int) -> None:
        self.trials: list[Trial] = []
        self.files = files
        self.loader = loader
        self.scorer = scorer
        self.mode = files.mode
        self._max_trials = max_trials
        self._by_content: dict[str, Trial] = {}
        self._by_candidate: dict[Candidate, Trial | None] = {}
        self._evaluated: dict[str, Trial] = {}  # By path, that of the weights which a stored score is of.

    def run(self) -> None:
        is_quiet = not (self.scorer.trainer.progress_bar_callback and self.scorer.trainer.is_global_zero)
        # Each kind may use the trials up to its share, and so inherits what those before it have left.
        kinds = (
            (self._last_weights(), 1.0),
            (self._evaluated_sets(), 0.45),
            (self._posthoc_averages(), 0.7),
            (self._means(), 0.85),
            (self._soups(), 1.0),
            (self._all_sets(), 1.0),
        )
        with tqdm(total=self._max_trials, desc="Selecting", leave=False, disable=is_quiet) as self._bar:
            for candidates, share in kinds:
                while len(self.trials) < share * self._max_trials and (candidate := next(candidates, None)):
                    self._try(candidate)

    def load_winner(self) -> None:
        self.loader.load(self.trials[0].candidate)
        self.scorer.recompute_statistics()

    def _try(self, candidate: Candidate) -> None:
        if candidate in self._by_candidate or not self._is_allowed(candidate):
            return
        self._by_candidate[candidate] = None
        try:
            content = self.loader.load(candidate)
        except (CheckpointError, ConfigError, OSError) as error:
            self.files.pass_over(candidate.name, error)
            return
        content = from_each_rank(self.scorer.trainer, content)[0]  # A fit leaves each its own buffers.
        if content not in self._by_content:
            self.scorer.recompute_statistics()
            self._by_content[content] = Trial(candidate.name, self.scorer.score(candidate.name), candidate)
            self.trials = sorted(self._by_content.values(), key=self._rank)
            self._bar.set_postfix_str(f"best {self.trials[0].score:.6g}", refresh=False)
            self._bar.update()
        self._by_candidate[candidate] = self._by_content[content]
        if len(candidate.members) == 1 and not candidate.changes:
            (member,) = candidate.members
            if member == self.files.sets_in(member.path)[0]:
                self._evaluated[member.path] = self._by_content[content]
                self._drop_other_models()

    def _is_allowed(self, candidate: Candidate) -> bool:
        return all(member.path in self.files.entries for member in candidate.members)

    def _drop_other_models(self) -> None:
        """Where hyperparameters do not tell, stored scores do, once one shows that the data is the same."""
        confirmed = set()
        doubted = {}
        for path, entry in self.files.entries.items():
            stored = entry.score(self.scorer.monitor)
            trial = self._evaluated.get(path)
            if stored is None or trial is None:
                continue
            if math.isclose(trial.score, stored, rel_tol=ROUNDING):
                confirmed.add(folder_of(path))
            is_missed = not math.isclose(trial.score, stored, rel_tol=_OTHER_SCORE)
            if is_missed and not self.files.same_model.is_described(entry):
                doubted[folder_of(path)] = f"{path} stored {stored:.6g} and scores {trial.score:.6g} here"
        for folder, finding in doubted.items():
            if confirmed and folder not in confirmed:
                self.files.pass_over_run(folder, f"{finding}, while another run's score is as stored")
                self._by_content = {
                    content: trial
                    for content, trial in self._by_content.items()
                    if self._is_allowed(trial.candidate)
                }
                self.trials = sorted(self._by_content.values(), key=self._rank)

    def _rank(self, trial: Trial | None) -> float:
        """Lower is better."""
        if trial is None or math.isnan(trial.score):
            return math.inf
        return trial.score if self.mode == "min" else -trial.score

    def _rank_of(self, candidate: Candidate) -> float:
        return self._rank(self._by_candidate.get(candidate))

    def _singles(self, members: Iterable[Member]) -> Iterator[Candidate]:
        return (Candidate(self.files.label(member), (member,)) for member in members)

    def _best_sets(self) -> list[Member]:
        """Each scored file's best set of weights, best first."""
        best: dict[str, Member] = {}
        for trial in self.trials:
            members = trial.candidate.members
            if len(members) == 1 and not trial.candidate.changes:
                best.setdefault(members[0].path, members[0])
        return list(best.values())

    # The kinds of candidate. Each is asked for the next only once the one before has been scored.

    def _last_weights(self) -> Iterator[Candidate]:
        """A module that was just fitted may be further on than any file."""
        sets = self.files.sets_in(self.files.last)
        training = [each for each in sets if each.weights == TRAINING] or sets[:1]
        in_file = list(self._singles(dict.fromkeys([*training, sets[0]])))
        in_module = []
        averages = self.loader.own_averages.updated()
        if averages or self.loader.own_step:
            in_module.append(Candidate(f"the module ({TRAINING})"))
            for name, average in averages.items():
                if not name.startswith("posthoc-"):  # The search over the width covers these.
                    in_module.append(Candidate(f"the module ({name})", (), partial(dict, average.shadow)))
        is_newer = self.loader.own_step > (self.files.entries[self.files.last].step or 0)
        first, second = (in_module, in_file) if is_newer else (in_file, in_module)
        yield from (*first[:1], *second[:1], *first[1:], *second[1:])

    def _evaluated_sets(self) -> Iterator[Candidate]:
        """Those that scored best in their runs first, then each run's last, then others spread over time."""
        files = list(self.files.entries.values())
        ends = {folder_of(entry.path): entry.path for entry in reversed(files)}.values()
        for entry in sorted(_spread(files), key=lambda each: (self.files.rank(each), each.path not in ends)):
            yield from self._singles(self.files.sets_in(entry.path)[:1])

    def _posthoc_averages(self) -> Iterator[Candidate]:
        """Of the best run that has snapshots. They hold what was averaged, and a checkpoint has the rest."""
        runs = last_snapshots(Found(self.files.folder).candidates)
        best = self._best_sets()
        scored = {folder_of(member.path) for member in best}
        owners = {run: _nearest(run, self.files.run_folders) for run in runs}
        runs = [run for run in runs if owners[run] <= scored]  # Any other may be of another model.
        pairs = [(run, member) for member in best for run in runs if folder_of(member.path) in owners[run]]
        if pairs:
            run, member = pairs[0]
            try:
                snapshots = Snapshots(run)
            except (CheckpointError, OSError) as error:
                self.files.pass_over(run, error)
            else:
                yield from self._widths(snapshots, self.files.short(posixpath.dirname(run)), member)

    def _widths(self, snapshots: Snapshots, folder: str, member: Member) -> Iterator[Candidate]:
        """At the run's end or, if it has overfitted, near its best checkpoint."""

        def candidate(step: int, width: float) -> Candidate:
            name = f"{folder} (sigma_rel={width:g}, step {step})"
            return Candidate(name, (member,), partial(_reconstructed, snapshots, width, step))

        best_step = self.files.entries[member.path].step or 0
        nearest = min(snapshots.steps, key=lambda step: abs(step - best_step))
        starts = {step: candidate(step, _FIRST_WIDTH) for step in (snapshots.steps[-1], nearest)}
        for start in starts.values():
            yield start
            if self._by_candidate[start] is None:  # The others would meet the same damage.
                return
        step = min(starts, key=lambda each: self._rank_of(starts[each]))
        ranks = {_FIRST_WIDTH: self._rank_of(starts[step])}
        while width := _next_width(ranks):
            tried = candidate(step, width)
            yield tried
            ranks[width] = self._rank_of(tried)

    def _means(self) -> Iterator[Candidate]:
        best = self._best_sets()
        for count in _MEANS_OF:
            if len(best) >= count:
                yield Candidate(f"mean of the best {count}", tuple(best[:count]))
            last = list(islice(self._last_sets(best[0]), count)) if best else []
            if len(last) == count:
                yield Candidate(f"mean of the last {count}", tuple(last))

    def _last_sets(self, best: Member) -> Iterator[Member]:
        """One for each step of the best checkpoint's run, newest first, and of the same name if possible."""
        steps = set()
        for entry in list(self.files.entries.values()):
            if folder_of(entry.path) == folder_of(best.path) and entry.step not in steps:
                sets = self.files.sets_in(entry.path)
                for member in [each for each in sets if each.weights == best.weights] or sets[:1]:
                    steps.add(entry.step)
                    yield member

    def _soups(self) -> Iterator[Candidate]:
        """Each checkpoint in turn joins the best, and stays if that helps (Wortsman et al., 2203.05482)."""
        best = list(self._singles(self._best_sets()))
        if not best:
            return
        soup = best[0]
        for single in best[1:]:
            members = (*soup.members, *single.members)
            larger = Candidate(f"soup of {len(members)}, adding {single.name}", members)
            yield larger
            soup = min(soup, larger, key=self._rank_of)

    def _all_sets(self) -> Iterator[Candidate]:
        for path in dict.fromkeys([*(each.path for each in self._best_sets()), *self.files.entries]):
            yield from self._singles(self.files.sets_in(path))


def _spread(files: list[Entry]) -> list[Entry]:
    """In an order whose every beginning covers the list evenly: that of the indices with reversed bits."""
    return [files[index] for index in sorted(range(len(files)), key=lambda index: f"{index:032b}"[::-1])]


def _nearest(snapshot: str, folders: set[str]) -> set[str]:
    """The folders that share the most of its path, and of those the least deep."""

    def distance(folder: str) -> tuple[int, int]:
        parts = path_parts(folder)
        return -shared_length(parts, path_parts(snapshot)), len(parts)

    least = min(map(distance, folders))
    return {folder for folder in folders if distance(folder) == least}


def _reconstructed(snapshots: Snapshots, width: float, step: int) -> dict[str, Tensor]:
    return snapshots.average(Width("sigma_rel", width), step)[0]


def _next_width(ranks: dict[float, float]) -> float | None:
    """The middle of the wider gap beside the best width so far. None once both gaps are narrow."""
    best = min(ranks, key=ranks.__getitem__)
    below = max((width for width in ranks if width < best), default=_WIDTHS[0])
    above = min((width for width in ranks if width > best), default=_WIDTHS[1])
    if max(best / below, above / best) < _NEAR:
        return None
    neighbour = below if best / below > above / best else above
    return float(f"{math.sqrt(best * neighbour):.2g}")
