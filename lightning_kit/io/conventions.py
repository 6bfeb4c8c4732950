"""What all readers share: limits, advice, and the kit's entry, which docs/formats.md defines."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from lightning_kit.errors import CheckpointError

M = TypeVar("M", bound=BaseModel)

KEY = "lightning_kit"
FORMAT = 1
OLD_FORMAT = b"\x80\x02\x8a\x0a"  # How a file of torch's from before 1.6 starts. It has no CRCs.
SIBLING = "-EMA.ckpt"  # How NeMo's file with the average ends.
NON_TENSOR_LIMIT = 2**30
USE_ANOTHER = "Use an earlier file, or copy this one again from where it was written."
IF_TRUSTED = (
    "If you trust its source, pass trusted=True (to a Trainer: weights_only=False; on the command line: "
    "--trusted)."
)


def sibling_of(path: object) -> str:
    return str(path).removesuffix(".ckpt") + SIBLING


def state_key_of(entries: dict[str, Any]) -> str:
    """Where the weights stand, or "". A Lightning export of a file with "model" has them under both keys."""
    key = next((key for key in ("state_dict", "model") if isinstance(entries.get(key), Mapping)), "")
    return "model" if key and entries[key] is entries.get("model") and "loops" not in entries else key


def check_size(size: int, path: object, *, trusted: bool = False) -> None:
    """Refuse more bytes that are no tensors than real files have. A small zip may unpack to any size."""
    if size > NON_TENSOR_LIMIT and not trusted:
        raise CheckpointError(
            f"{path} holds {size / 2**30:.1f} GiB that is no tensor, and the limit is 1 GiB, so it was not "
            f"read. {IF_TRUSTED}"
        )


def validated(model: type[M], saved: Any, newest: int, path: object) -> M:
    """Read what the kit stored with a `format` number, or refuse it as too new or damaged."""
    version = saved.get("format") if isinstance(saved, dict) else None
    if not isinstance(version, int):
        raise CheckpointError(f"{path} is damaged: the kit's entry has no format number. {USE_ANOTHER}")
    if version > newest:
        raise CheckpointError(
            f"{path} has format {version}, and this version reads up to {newest}. Upgrade lightning_kit."
        )
    try:
        return model.model_validate(saved)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise CheckpointError(f"{path} is damaged: the kit's {where} is not valid. {USE_ANOTHER}") from error
