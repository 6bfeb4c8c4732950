"""Which scores belong to a checkpoint's weights.

`ModelCheckpoint` stores `current_score` in every file, but sets it only for those that it ranks: in any other
file it is the score of earlier weights.
"""

import posixpath
import re
from contextlib import suppress
from typing import Any, Literal

from pydantic.dataclasses import dataclass

from lightning_kit.checkpoint.descriptions.scores import SECTION
from lightning_kit.checkpoint.formats import read_outline
from lightning_kit.checkpoint.formats.outline import Outline
from lightning_kit.core.paths import path_parts, shared_length
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import PathLike, real_path


@dataclass(frozen=True)
class Score:
    monitor: str
    mode: Literal["min", "max"] | None  # None if the file does not say.
    value: float  # Lightning stores NaN as the worse infinity.


def scores_in(outline: Outline, path: PathLike, *, ask_others: bool = True) -> list[Score]:
    """The file's own scores, and those of a file that the same run ranked at the same step."""
    path = real_path(path)
    step = outline.contents.get("global_step")
    noted = outline.contents.get(KEY, {}).get(SECTION)
    scores = [Score(**each) for each in noted or () if each["value"] is not None]
    savers = _saver_states(outline.contents)
    written_as = _written_as(path, [*savers.values()])
    for key, state in savers.items():
        ranked = state.get("best_k_models")
        value = outline.number(state.get("current_score"))
        if not ranked or value is None:
            continue
        score = Score(str(state["monitor"]), _mode_in(key), value)
        scored = written_as if written_as in ranked else next(reversed(ranked))
        if score in scores or outline.number(ranked[scored]) != value:
            continue
        name = path_parts(str(scored))[-1]
        if scored == written_as:
            is_own = noted is None
        elif re.search(rf"(?<![A-Za-z_])step={step}(?!\d)", name):
            is_own = True
        else:
            is_own = ask_others and _has_score(posixpath.join(posixpath.dirname(path), name), step, score)
        if is_own:
            scores.append(score)
    return scores


def modes_in(outline: Outline) -> set[tuple[str, str]]:
    """Each monitor with its mode, also those that did not rank this file."""
    noted = outline.contents.get(KEY, {}).get(SECTION) or ()
    found = {(each["monitor"], each["mode"]) for each in noted}
    for key, state in _saver_states(outline.contents).items():
        found.add((str(state.get("monitor")), _mode_in(key)))
    return {(monitor, mode) for monitor, mode in found if mode}


def _mode_in(key: str) -> Any:
    return next((each for each in ("min", "max") if f"'mode': '{each}'" in key), None)


def _saver_states(checkpoint: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each ModelCheckpoint's state, under a key that spells out its arguments."""
    callbacks = checkpoint.get("callbacks")
    states = callbacks.items() if isinstance(callbacks, dict) else ()
    return {
        str(key): state for key, state in states if isinstance(state, dict) and "best_model_path" in state
    }


def scores_of(path: PathLike) -> list[Score]:
    """A file whose outline cannot be read has none."""
    with suppress(OSError, CheckpointError), read_outline(path) as outline:
        return scores_in(outline, path)
    return []


def _has_score(path: str, step: Any, score: Score) -> bool:
    with suppress(OSError, CheckpointError), read_outline(path) as other:
        return other.contents.get("global_step") == step and score in scores_in(other, path, ask_others=False)
    return False


def _written_as(path: str, states: list[dict[str, Any]]) -> str | None:
    """Of the paths that the callbacks wrote, the one that ends most like this one: folders get moved."""
    name = posixpath.basename(path)
    parts = path_parts(path)[::-1]
    written = (
        each
        for state in states
        for each in (*state.get("best_k_models", ()), state["best_model_path"], state.get("last_model_path"))
        if isinstance(each, str) and each.endswith(name)
    )
    likeness = {each: shared_length(parts, path_parts(each)[::-1]) for each in written}
    most = max(likeness.values(), default=0)
    likest = [each for each in likeness if likeness[each] == most > 0]
    return likest[0] if len(likest) == 1 else None
