"""Finding the part of a module that is to be exported."""

from torch import nn

from lightning_kit.core.arguments import suggest
from lightning_kit.core.names import clean_key, named_modules
from lightning_kit.core.parallel_keys import parallel_parts, with_parallel
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends import backend_of


def find_exported(module: nn.Module, name: str | None, argument: str = "export_module") -> nn.Module:
    """The module that the user's `argument` names, with its wrappers, as the training code calls it."""
    if name is None:
        return module
    paths: dict[str, nn.Module] = dict(module.named_modules(remove_duplicate=False))
    spellings = clean_key(name), with_parallel(clean_key(name), parallel_parts(module))
    found = next((each for path, each in paths.items() if clean_key(path) in spellings), None)
    if found is None:
        names = [path for path, _ in named_modules(module) if path]
        raise ConfigError(
            f"{argument}={name!r} is no part of {type(module).__name__}. {suggest(name, names)}"
        )
    return backend_of(module).unwrapped(found)
