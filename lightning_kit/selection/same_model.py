"""Whether the module computes with a file's weights what the file's own run did.

Tensors that fit do not show it, as an activation has none. Nor do hyperparameters that differ show the
opposite, as most only steer the training. So a module is built with them, and the two are compared.
"""

import copy
import inspect
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from lightning_kit.checkpoint.hyperparameters.init_arguments import init_arguments
from lightning_kit.checkpoint.loaders import load_from_reader
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.core.messages import first_names
from lightning_kit.core.rng import isolated_rng
from lightning_kit.runs.listing import Entry
from lightning_kit.runs.settings import Settings
from lightning_kit.selection.loading import Candidate, Loader, Member
from lightning_kit.selection.scoring import Scorer
from lightning_kit.trainer.ranks import from_each_rank

ROUNDING = 1e-4  # Relative. Another batch size or device changes a validation's sums by less.

_NO_ARGUMENTS = ("datamodule", "_instantiator", "_class_path")
_IMPORT_PATHS = ("_target_", "class_path")  # A constructor may call what these name.
_OBJECT = re.compile(r"<.*?(\w*)>")  # A value of which only the class is known.


class SameModel:
    """All ranks must ask alike, as an answer may take a validation."""

    def __init__(self, loader: Loader, scorer: Scorer) -> None:
        self._loader = loader
        self._scorer = scorer
        module: Any = loader.module
        self._module = module
        self._parameters = inspect.signature(type(module)).parameters
        own = Settings.of({"hyper_parameters": dict(module.hparams)}, "")
        self._own = from_each_rank(scorer.trainer, _hyperparameters(own))[0]
        self._objections: dict[str, str | None] = {}

    def is_described(self, entry: Entry) -> bool:
        """Whether the file's hyperparameters show every argument that its module was built with."""
        saved = _hyperparameters(entry.settings)
        if not saved or any(map(_class_of, saved.values())):
            return False
        names = {*map(_argument, saved), self._module._hparams_name}
        return all(each.name in names or each.kind is each.VAR_KEYWORD for each in self._parameters.values())

    def differences(self, entry: Entry) -> list[str]:
        """The dotted keys in which the file's hyperparameters are not the module's."""
        saved = _hyperparameters(entry.settings)
        if not (saved and self._own):
            return []
        inside_objects = tuple(f"{key}." for key, value in saved.items() if _class_of(value))
        found = []
        for key in saved | self._own:
            theirs = saved.get(key, ...)
            ours = self._own.get(key, ...)
            if _class_of(theirs):
                differs = _class_of(ours) not in (None, _class_of(theirs))
            else:
                differs = repr(theirs) != repr(ours) and not key.startswith(inside_objects)
            if differs:
                found.append(key)
        return found

    def objection(self, entry: Entry, others: Iterable[Entry]) -> str | None:
        """Why a file whose tensors fit is not to be scored in the module. One answers for all its like."""
        keys = self.differences(entry)
        if not keys:
            return None
        saved = repr(_hyperparameters(entry.settings))
        if saved not in self._objections:
            alike = [each for each in others if repr(_hyperparameters(each.settings)) == saved]
            scored = [each for each in (entry, *alike) if each.score(self._scorer.monitor) is not None]
            self._objections[saved] = self._compare(scored[0] if scored else entry, keys)
        return self._objections[saved]

    def _compare(self, entry: Entry, keys: list[str]) -> str | None:
        scorer = self._scorer
        self._loader.load(Candidate(entry.path, (Member(entry.path, None),)))
        ours = scorer.fingerprint(entry.path)
        theirs = self._fingerprint_as_trained(entry.path, keys)
        if theirs:
            why = "and a module built so computes something else"
        else:
            why = (
                "and nothing shows that this module computes the same: none can be built from the file "
                f"alone, and it has no stored {scorer.monitor} that this validation gives"
            )
            stored = entry.score(scorer.monitor)
            theirs = {} if stored is None else {scorer.monitor: stored}
        shared = ours.keys() & theirs.keys()
        is_same = bool(shared) and all(_are_close(ours[key], theirs[key]) for key in shared)
        if all(from_each_rank(scorer.trainer, is_same)):
            return None
        return f"It was trained with another {first_names(keys)}, {why}."

    def _fingerprint_as_trained(self, path: str, keys: list[str]) -> dict[str, float]:
        """Empty if the file's module cannot be had."""
        if any(key.endswith(_IMPORT_PATHS) for key in keys):
            return {}
        with suppress(Exception), isolated_rng():  # The user's constructor may raise anything.
            reader = CheckpointReader(path, trusted=False)
            kind = type(self._module)
            twin = kind(**init_arguments(kind, reader, self._shared_arguments(keys)))
            twin.strict_loading = getattr(self._module, "strict_loading", True)
            with self._scorer.for_another(twin) as scorer:
                load_from_reader(twin, reader)
                return scorer.fingerprint(path)
        return {}

    def _shared_arguments(self, keys: list[str]) -> dict[str, Any]:
        """The module supplies what the file has alike, and any objects that were no hyperparameters."""
        differing = set(map(_argument, keys))
        hparams = self._module.hparams
        shared = {}
        for name in self._parameters.keys() - differing - {self._module._hparams_name}:
            if name in hparams:
                shared[name] = hparams[name]
            elif hasattr(self._module, name):
                shared[name] = getattr(self._module, name)
        return copy.deepcopy(shared)


def _hyperparameters(settings: Settings) -> dict[str, Any]:
    values = settings.hyperparameters
    return {key: values[key] for key in sorted(values) if _argument(key) not in _NO_ARGUMENTS}


def _argument(key: str) -> str:
    return key.partition(".")[0]


def _class_of(value: Any) -> str | None:
    match = _OBJECT.fullmatch(value) if isinstance(value, str) else None
    return (match[1] or "Tensor") if match else None


def _are_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=ROUNDING) or (math.isnan(a) and math.isnan(b))
