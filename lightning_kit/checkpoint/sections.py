"""What the kit adds to a checkpoint. docs/formats.md defines it."""

from typing import Any

import torch
from pydantic import BaseModel, ConfigDict

from lightning_kit.core.messages import first_names, warn
from lightning_kit.ema.schedule import Progress
from lightning_kit.frozen.base import BaseSection
from lightning_kit.io.conventions import FORMAT, KEY, validated
from lightning_kit.io.storage import PathLike

# The pipeline's own entries, which a CheckpointSection would overwrite or be overwritten by.
RESERVED = (
    *("format", "averages", "base", "hyperparameters", "stored_values"),
    *("adapters", "module_versions", "parallel", "pretrained_models", "unmerged"),
    *("nonfinite", "constant_nan", "checkpoint_scores", "unaveraged_buffers", "averaged_from"),
    *("excluded", "unpicklable_hyperparameters", "exploded", "selected"),
)

Checkpoint = dict[str, Any]
Where = list[Any]  # the keys that lead to a value, from the top of a checkpoint


class AveragesSection(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    evaluated: str
    progress: dict[str, Progress]
    names: dict[str, str]  # state-dict key -> the averaged tensor that it holds
    weights: dict[str, dict[str, torch.Tensor | str]]  # a string is the key of an equal state-dict entry


class StoredValue(BaseModel):
    """What a stand-in stands for: a plain value, the `state_dict` entry under `key`, or a pickled object."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    where: Where
    plain: Any = None
    key: str | None = None
    pickle: torch.Tensor | None = None
    tensors: dict[int, torch.Tensor | str] = {}  # a string is the key of an equal state-dict entry


class StoredValues(BaseModel):
    values: list[StoredValue] = []
    moved: dict[str, Any] = {}  # what made way for the entries that stop other loaders


class NonfiniteSection(BaseModel):
    """The mark of a file with weights that were finite, and are no longer."""

    step: int | None  # that of the first save that found them so
    tensors: dict[str, list[str]]  # "training" or an average's name -> state-dict keys
    last_finite: str | None = None  # relative to this file's folder
    last_finite_step: int | None = None
    last_finite_digest: str | None = None

    def summary(self) -> dict[str, Any]:
        return self.model_dump(exclude={"last_finite_digest"})


class ExplodedSection(BaseModel):
    """The note in a file whose weights are finite, but have exploded."""

    sizes: dict[str, float]  # the largest magnitudes that those parameters had before
    last_finite: str | None = None
    last_finite_step: int | None = None
    last_finite_digest: str | None = None


class DivergenceSection(BaseModel):
    """`DivergenceGuard`'s note in a file from during a rise of the loss, or from after a divergence."""

    diverged_at: int | None = None  # the step at which the rise began, once it is known to be a divergence
    suspect_from: int | None = None  # the step at which a rise began that was under way, and may have passed
    good_file: str | None = None  # the name of the copy of the last checkpoint from before the rise
    good_step: int | None = None
    good_digest: str | None = None  # only if this run made that copy
    good_is_kept: bool = False  # whether a divergence has confirmed it


class Sections(BaseModel):
    """The sections that loading depends on. The others only describe the run."""

    base: BaseSection = BaseSection()
    averages: AveragesSection | None = None
    hyperparameters: list[tuple[Where, str]] = []
    stored_values: StoredValues = StoredValues()
    unpicklable_hyperparameters: list[str] = []  # Lightning has left them out.
    parallel: list[str] = []  # the DataParallel and DDP parts, whose keys have `module.`
    nonfinite: NonfiniteSection | None = None
    exploded: ExplodedSection | None = None
    divergence: DivergenceSection = DivergenceSection()
    excluded: list[str] = []  # the keys that DeepSpeed's exclude_frozen_parameters left out
    constant_nan: list[str] = []  # the keys that held NaN before training began

    @property
    def has_base(self) -> bool:
        return "base" in self.model_fields_set


def sections_of(checkpoint: Checkpoint, path: PathLike) -> Sections:
    """Our sections; empty ones for a plain Lightning checkpoint."""
    return validated(Sections, checkpoint.get(KEY, {"format": FORMAT}), FORMAT, path)


def is_unmerged(checkpoint: Checkpoint) -> bool:
    """Whether its tensors were taken with the layers that act on `train()` and `eval()` in train mode."""
    return bool(checkpoint.get(KEY, {}).get("unmerged"))


def is_lightnings(checkpoint: object) -> bool:
    return isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint


# It follows each advice to resume a run that went bad, whose cause may lie in those settings.
RESUME_RESTORES_RATE = (
    "A resume restores the old learning rate and schedule. To change those, load the file with load_weights "
    "and start a new fit."
)


def warn_if_diverged(diverged_at: int | None, what: str, remedy: str) -> None:
    if diverged_at is not None:
        warn(
            f"The weights of {what} are from after a divergence, which began at step {diverged_at}. {remedy}"
        )


def describe_mark(mark: NonfiniteSection) -> str:
    keys = dict.fromkeys(key for each in mark.tensors.values() for key in each)
    step = "" if mark.step is None else f" by step {mark.step}"
    return f"NaN or inf{step} in {first_names(keys)} (weights: {', '.join(mark.tensors)})"
