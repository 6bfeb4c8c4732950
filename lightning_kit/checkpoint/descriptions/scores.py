"""Which of a run's scores belong to the file being saved. A weights-only file has no other record of them."""

from typing import Any

from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import PathLike

SECTION = "checkpoint_scores"


def describe_scores(trainer: Any, path: PathLike) -> list[dict[str, Any]]:
    """The section, for a file being saved. A monitor that is not ranking this file has the value None."""
    described = []
    for each in trainer.checkpoint_callbacks:
        if getattr(each, "monitor", None) and hasattr(each, "best_k_models"):
            # A save on an exception may take the name of a ranked file.
            value = None if trainer.interrupted else each.best_k_models.get(str(path))
            value = None if value is None else float(value)
            described.append({"monitor": str(each.monitor), "mode": str(each.mode), "value": value})
    return described


def without_scores(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """For a copy with other weights than those that were scored. ModelCheckpoint never reads this back."""
    result = dict(checkpoint)
    callbacks = checkpoint.get("callbacks")
    if isinstance(callbacks, dict):
        scored = {k: s for k, s in callbacks.items() if isinstance(s, dict) and "current_score" in s}
        result["callbacks"] = callbacks | {k: {**s, "current_score": None} for k, s in scored.items()}
    if KEY in checkpoint:
        result[KEY] = {name: section for name, section in checkpoint[KEY].items() if name != SECTION}
    return result
