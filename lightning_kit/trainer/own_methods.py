"""Methods by which a module saves or runs itself, out of the reach of this Trainer's callbacks."""

import inspect
from types import FunctionType

from lightning_kit.trainer.lightning import namespace

_SAVERS = ("save", "save_pretrained")


def methods_past_the_trainer(module: object) -> list[str]:
    """The methods that save the module or build a Trainer, as those of libraries' models do.

    The class is read, as a hook that saw the calls would stay on the module, and go into its copies.
    """
    lightnings = namespace(module).LightningModule
    # Every base counts: a library's models often override a method, and call it through `super`.
    methods = (each for base in type(module).__mro__ for each in vars(base).items())
    found = {name for name, method in methods if not hasattr(lightnings, name) and _goes_past(name, method)}
    return sorted(found, key=lambda name: (name.startswith("_"), name))


def _goes_past(name: str, method: object) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None) if isinstance(method, FunctionType) else None
    return code is not None and (name in _SAVERS or "Trainer" in code.co_names)
