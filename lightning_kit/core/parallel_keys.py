"""The `module.` that a DataParallel or DDP part adds to keys. Only the model can tell it from a real name."""

from collections.abc import Collection

from torch import nn

from lightning_kit.core.names import clean_key, is_parallel, join, unwrap_model


def parallel_parts(model: nn.Module) -> list[str]:
    """The names of the DataParallel and DDP modules within a model, as its keys spell them."""
    modules = unwrap_model(model).named_modules(remove_duplicate=False)
    # Fabric's wrapper leaves its own parts out of the keys.
    return [clean_key(name) for name, part in modules if is_parallel(part) and "_forward_module" not in name]


def without_parallel(key: str, parts: Collection[str]) -> str:
    """A key or a module's name, as it would be if these parts were not wrapped."""
    for part in sorted(parts, key=len, reverse=True):
        inner = join(part, "module")
        if f"{key}.".startswith(f"{inner}."):
            key = part + key[len(inner) :]
    return key


def plain_key(key: str, parts: Collection[str]) -> str:
    """As `without_parallel`, and with no trace of any other wrapper either."""
    return without_parallel(clean_key(key), parts)


def with_parallel(key: str, parts: Collection[str]) -> str:
    """The inverse of `without_parallel`."""
    for part in sorted(parts, key=len):
        if f"{key}.".startswith(f"{part}."):
            key = join(part, "module") + key[len(part) :]
    return key


def saved_parts(keys: Collection[str], own: Collection[str]) -> list[str]:
    """Those of a model's `own` parts that were wrapped in a file which lists none, as Lightning's does."""

    def is_wrapped(part: str) -> bool:
        beneath = [key for key in keys if key.startswith(f"{part}.")]
        return bool(beneath) and all(key.startswith(f"{part}.module.") for key in beneath)

    return list(filter(is_wrapped, own))
