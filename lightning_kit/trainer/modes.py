"""Layers that act on `train()` and `eval()`: they cache tensors derived from weights, or merge adapters.

Weights are swapped, saved and loaded with such layers in train mode. What our own calls did to them is undone
afterwards, bit for bit: merging and unmerging would otherwise leave rounding errors in the frozen weights.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from lightning_kit.core.content import digest, is_dense
from lightning_kit.core.internals import all_modules, registries
from lightning_kit.core.names import named_tensors
from lightning_kit.core.rng import CPU, SeedKey, fingerprints, isolated_rng
from lightning_kit.trainer.backends.dtensor import to_local
from lightning_kit.trainer.changes import Changes, recording

# Where the two methods are known to set flags alone. Recording them would slow down most saves.
_TOUCH_NO_TENSOR = {"torch.nn.modules.module", "transformers.modeling_utils"}


class Modes:
    """The modes that a model's layers are in now, and the way to train mode and back."""

    def __init__(self, model: nn.Module) -> None:
        modules = all_modules(model)
        kinds = {kind for kind in set(map(type, modules)) if _is_own(getattr(kind, "train", None))}
        # A parent's eval() calls train(False) on its children, so only the root's own eval() counts.
        self.layers = [m for m in modules if type(m) in kinds or (m is model and _is_own(type(m).eval))]
        self.flags = {module: module.training for module in modules} if self.layers else {}
        self.random_places: set[tuple[int, Any]] = set()
        self._model = model
        self._has_drawn = False

    def to_train(self, draws: SeedKey | None = None) -> Changes:
        """`draws` seeds the random numbers of the calls. The run's own stay as they are."""

        def call() -> None:
            done: set[nn.Module] = set()
            for layer in self.layers:
                if layer not in done and self._switch(layer, True):
                    done.update(layer.modules())

        if not self.layers:
            return Changes(to_local)
        return self._recorded(call, self.flags.keys() - self.layers, draws)

    def unmerge(self) -> Changes:
        """As `to_train`, but what changes at each call, such as drawn noise, keeps its value in both ways."""
        changes = self.to_train()
        if self.owners(changes.places()):
            # Only where needed, since seeding a GPU changes the dropout of cuDNN's recurrent layers.
            again = self.to_train(draws=("again",) if self._has_drawn else None)
            self.random_places = {
                (id(mapping), key)
                for mapping, key, earlier in (*again.tensors, *again.entries)
                if is_dense(earlier) and digest(earlier) != digest(to_local(mapping.get(key, earlier)))
            }
            again.undo()
            changes.at(self.random_places).undo()
        return changes

    def back(self) -> Changes:
        def call() -> None:
            for layer in self.layers:  # Parents come first, and set their children's modes too.
                if layer.training != self.flags[layer]:
                    self._switch(layer, self.flags[layer])

        is_there = all(layer.training == self.flags[layer] for layer in self.layers)
        changes = Changes(to_local) if is_there else self._recorded(call, self.flags, None)
        changes.at(self.random_places).undo()
        return changes

    @contextmanager
    def as_flagged(self) -> Iterator[None]:
        """Lightning ends an evaluation by setting `training` without a call. The block does not see that."""
        reset = [module for module, training in self.flags.items() if module.training and not training]
        for module in reset:
            module.training = False
        try:
            yield
        finally:
            for module in reset:
                module.training = True

    def owners(self, places: set[tuple[int, Any]]) -> set[nn.Module]:
        """The modules that have a tensor or a child at one of these places."""
        mappings = {mapping for mapping, _ in places}
        return {module for module in self.flags if not mappings.isdisjoint(map(id, registries(module)))}

    def _switch(self, layer: nn.Module, training: bool) -> bool:
        with suppress(Exception):  # A layer that cannot change its mode has nothing that depends on one.
            if layer is self._model and not training:
                layer.eval()
            else:
                layer.train(training)
            return True
        return False

    def _recorded(
        self, call: Callable[[], None], keeping_flags: Iterable[nn.Module], draws: SeedKey | None
    ) -> Changes:
        tensors = [registry for module in self.flags for registry in registries(module)[1:]]
        devices = (each.device for each in self._model.parameters() if not (each.is_cpu or each.is_meta))
        device = next(devices, CPU)
        with recording(map(vars, self.flags), tensors, to_local) as changes, isolated_rng(device, draws):
            before = fingerprints(device)
            call()
            self._has_drawn = fingerprints(device) != before
            for module in keeping_flags:
                if module.training != self.flags[module]:
                    module.training = self.flags[module]
        return changes


def _is_own(method: object) -> bool:
    return getattr(method, "__module__", None) not in _TOUCH_NO_TENSOR


@contextmanager
def unmerged(model: nn.Module) -> Iterator[set[nn.Module]]:
    """Inside the block the model's tensors are those of train mode, with no adapter merged.

    Yields the modules whose tensors that changed. Afterwards the model is exactly as it was.
    """
    modes = Modes(model)
    changes = modes.unmerge()
    altered = modes.owners(changes.places() - modes.random_places)
    try:
        if altered:
            yield altered
    finally:
        modes.back().undo()
        changes.undo()
    if not altered:
        yield altered


def rewritten_in_eval(model: nn.Module) -> set[str]:
    """The names of the tensors that eval() changes, and so may leave with rounding errors."""
    with unmerged(model):
        modes = Modes(model)
        modes.flags = dict.fromkeys(modes.flags, False)
        changes = modes.back()
        modes.to_train().undo()
        changes.undo()
        written = {id(mapping.get(key)) for mapping, key, _ in (*changes.tensors, *changes.entries)}
        return {name for name, tensor in named_tensors(model).items() if id(tensor) in written}


@contextmanager
def reloading(model: nn.Module) -> Iterator[None]:
    """The block loads tensors that were saved `unmerged`. Then the layers derive from them what they need."""
    modes = Modes(model)
    modes.to_train()
    try:
        yield
    finally:
        modes.back()
