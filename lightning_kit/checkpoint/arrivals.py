"""Following a file's averaged tensors through the module's load hooks.

The hooks see `state_dict` alone, and so only the evaluated copy of each tensor. That copy is looked for in
the module afterwards, by its content. Where it has arrived, the other copies belong too.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

from lightning_kit.checkpoint.sections import AveragesSection
from lightning_kit.core.content import address, digest, holds, is_dense
from lightning_kit.core.names import named_tensors, untied
from lightning_kit.core.state import State
from lightning_kit.ema.averages import TRAINING
from lightning_kit.trainer.backends import backend_of


class Arrivals:
    """Make it before the hooks run, from the whole state dict. Call `find` after the load, then `parts`."""

    def __init__(self, section: AveragesSection, state: State, module: nn.Module) -> None:
        self._module = module
        self._backend = backend_of(module)
        self._sets = {which: _tensors_of(entries, state) for which, entries in section.weights.items()}
        self._evaluated = self._evaluated_copies(section, state)
        self._file_entries = list(filter(is_dense, state.values()))
        self._arrived: dict[str, str] = {}  # a name in the file -> that in the module

        self._evaluated_before = {name: self._digest(tensor) for name, tensor in self._evaluated.items()}
        # The base that was taken from the module counts among the file's entries, and is not read again.
        in_file = set(map(address, self._file_entries))
        self._module_before = {
            name: self._digest(tensor)
            for name, tensor in named_tensors(module).items()
            if address(tensor) not in in_file
        }

    def _evaluated_copies(self, section: AveragesSection, state: State) -> dict[str, Tensor]:
        """Each one's entry. If a save hook rewrote that, the value that a load hook should give back."""
        training = self._sets[TRAINING]
        exact = {**training, **self._sets[section.evaluated]}
        copies = {name: exact[name].to(tensor.dtype) for name, tensor in training.items()}
        copies.update({name: state[key] for key, name in section.names.items() if key in state})
        return copies

    def find(self) -> list[str]:
        """Returns the tensors that the hooks altered, whose other copies are therefore out of date.

        A tensor that they merely dropped is not among them.
        """
        before = self._evaluated_before
        edited = [name for name, copy in self._evaluated.items() if self._digest(copy) != before[name]]
        if edited:
            return edited

        tensors = named_tensors(self._module)
        for name, copy in self._evaluated.items():
            if name in tensors and self._was_loaded(copy, tensors[name]):
                self._arrived[name] = name
        if not self._lost():
            return []

        unclaimed = self._unclaimed(tensors)
        dtypes = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
        ambiguous = self._follow_renamed(unclaimed, dtypes)
        if self._lost() and self._has_rewritten_tensor(unclaimed, dtypes):
            return self._lost()
        return ambiguous

    def parts(self, which: str) -> dict[str, Tensor]:
        """This rank's parts of one set of weights, under the module's names."""
        tensors = named_tensors(self._module)
        return {
            self._arrived[name]: self._backend.own_part(tensor, tensors[self._arrived[name]])
            for name, tensor in self._sets[which].items()
            if name in self._arrived
        }

    def _lost(self) -> list[str]:
        return [name for name in self._evaluated if name not in self._arrived]

    def _was_loaded(self, copy: Tensor, tensor: Tensor) -> bool:
        """Whether the module's tensor has the copy's values: as they are, or as a save hook halved them."""
        if copy.shape != self._backend.shape(tensor):
            return False
        part = self._backend.own_part(copy, tensor)
        halves = (torch.float16, torch.bfloat16) if part.is_floating_point() else ()
        loaded = self._digest(tensor)
        return any(digest(part.to(dtype).to(tensor.dtype)) == loaded for dtype in (part.dtype, *halves))

    def _unclaimed(self, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
        """By digest, the names of the module's tensors in which no copy is known to have arrived."""
        claimed = {id(tensors[name]) for name in self._arrived.values()}
        unclaimed = defaultdict(list)
        for name, tensor in untied(tensors).items():
            if id(tensor) not in claimed:
                unclaimed[self._digest(tensor)].append(name)
        return dict(unclaimed)

    def _follow_renamed(self, unclaimed: dict[str, list[str]], dtypes: set[torch.dtype]) -> list[str]:
        """A copy has arrived in the one tensor that equals it. Returns those that equal several."""
        ambiguous = []
        for name in self._lost():
            copy = self._evaluated[name]
            homes = [home for each in self._digests_in(dtypes, copy) for home in unclaimed.get(each, ())]
            if len(homes) == 1:
                self._arrived[name] = homes[0]
            elif homes and not holds(copy, self._sets[TRAINING][name]):
                ambiguous.append(name)
        return ambiguous

    def _has_rewritten_tensor(self, unclaimed: dict[str, list[str]], dtypes: set[torch.dtype]) -> bool:
        """Whether the load gave a tensor a value that may have been made from a lost copy."""
        from_file = {each for entry in self._file_entries for each in self._digests_in(dtypes, entry)}
        lost = set(self._lost())
        claimed = set(self._arrived.values())
        for content, names in unclaimed.items():
            for name in names:
                is_changed = name not in claimed and content != self._module_before.get(name)
                if is_changed and (name in lost or content not in from_file):
                    return True
        return False

    def _digest(self, tensor: Tensor) -> str:
        return digest(self._backend.local(tensor))

    def _digests_in(self, dtypes: set[torch.dtype], tensor: Tensor) -> set[str]:
        return {digest(self._backend.local(tensor).to(dtype)) for dtype in {tensor.dtype, *dtypes}}


def _tensors_of(entries: dict[str, Tensor | str], state: State) -> dict[str, Tensor]:
    """A set of weights, in which a string stands for the state dict's entry of that key."""
    found = {name: state.get(entry) if isinstance(entry, str) else entry for name, entry in entries.items()}
    return {name: tensor for name, tensor in found.items() if tensor is not None}
