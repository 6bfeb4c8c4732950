"""A run's config where it is no ordinary one: LightningCLI's, or the attributes of any object."""

import gc
import inspect
import sys
from typing import Any

from lightning_kit.core.plain import is_opaque


def lightning_cli_config(callback: object) -> Any:
    """The parsed config of the LightningCLI whose Trainer has this callback, or None.

    A Trainer does not know its CLI, and has no `SaveConfigCallback` if the user turned that off.
    """
    modules = filter(None, map(sys.modules.get, ("pytorch_lightning.cli", "lightning.pytorch.cli")))
    classes = tuple(module.LightningCLI for module in modules)
    if not classes:
        return None
    for cli in gc.get_objects():
        if issubclass(type(cli), classes):
            callbacks = getattr(vars(cli).get("trainer"), "callbacks", ())
            if any(each is callback for each in callbacks):
                return cli.config.get(str(cli.subcommand), cli.config)
    return None


def by_attributes(config: Any) -> Any:
    """Read a plain object, a class or a module that was given as the config by its public attributes."""
    if not (isinstance(config, type) or is_opaque(config)):
        return config
    found = {name: inspect.getattr_static(config, name, None) for name in dir(config) if name[:1] != "_"}
    fields = {}
    for name, value in found.items():
        if inspect.ismemberdescriptor(value) and not isinstance(config, type):  # A slot.
            fields[name] = getattr(config, name, "???")
        elif isinstance(value, type) and value.__qualname__.endswith(f".{name}"):  # A class within the class.
            fields[name] = by_attributes(value)
        elif not (inspect.ismodule(value) or hasattr(type(value), "__get__")):  # No method or property.
            fields[name] = value
    return fields or config
