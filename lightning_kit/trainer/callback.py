"""The base class of the kit's callbacks."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

import pytorch_lightning as pl

from lightning_kit.old_pickles import upgraded

if TYPE_CHECKING:
    _Callback = pl.Callback
else:
    # A folder or script of the user's that happens to be called "lightning" has no such subpackage.
    _spec = find_spec("lightning")
    _has_unified = _spec and _spec.submodule_search_locations and find_spec("lightning.pytorch")
    _bases = (pl.Callback, import_module("lightning.pytorch").Callback) if _has_unified else (pl.Callback,)
    _Callback = type("_Callback", _bases, {})


class Callback(_Callback):
    """A callback that the Trainers of both namespaces accept."""


class PlainPickle:
    """Libraries store pickled callbacks inside saved models, so a pickle of ours names no internal class.

    Arguments are kept as plain values. Each attribute in `_not_pickled` is a cached property or has a class
    default, as must any attribute that a released pickle lacks.
    """

    _not_pickled: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> Any:
        state: Any = super().__getstate__()
        own, *slots = state if isinstance(state, tuple) else [state]
        everything = {name: value for each in (own, *slots) for name, value in (each or {}).items()}
        # Each run gives a callback the module's `log` and `log_dict`, which would bring the module along.
        left_out = {"log", "log_dict", *self._not_pickled}
        return {name: value for name, value in everything.items() if name not in left_out}

    def __setstate__(self, state: Any) -> None:
        if inherited := getattr(super(), "__setstate__", None):  # That of a user's mixin.
            inherited(upgraded(state))
            return
        for each in state if isinstance(state, tuple) else [state]:
            for name, value in upgraded(each).items():
                object.__setattr__(self, name, value)
