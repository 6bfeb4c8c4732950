"""The `module.` that a DataParallel or DDP part adds to keys. Only the model can tell it from a real name."""

from collections.abc import Callable, Collection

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
        if f"{key}.".startswith(inner := join(part, "module.")):
            key = part + key[len(inner) - 1 :]
    return key


def with_parallel(key: str, parts: Collection[str]) -> str:
    """The inverse of `without_parallel`."""
    for part in sorted(parts, key=len):
        if f"{key}.".startswith(f"{part}."):
            key = join(part, "module") + key[len(part) :]
    return key


def respelling(keys: Collection[str], saved: Collection[str], own: Collection[str]) -> Callable[[str], str]:
    """From the keys of a file with the `saved` parts to those of a model with its `own`.

    A file that lists none may still have the model's, if Lightning or an earlier release wrote it.
    """

    def is_wrapped(part: str) -> bool:
        beneath = [key for key in keys if key.startswith(f"{part}.")]
        return bool(beneath) and all(key.startswith(f"{part}.module.") for key in beneath)

    saved = saved or list(filter(is_wrapped, own))
    if set(saved) == set(own):
        return lambda key: key
    return lambda key: with_parallel(without_parallel(key, saved), own)
