"""A copy of an optimizer's state, and of the optimizers that it holds.

`load_state_dict` alone would not do: it casts the state to the parameters' dtypes, replaces the dicts that a
wrapper shares with its inner optimizer, and often does not reach that one.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_kit.core.nested import children, map_leaves

# Schedulers set the last four, and go on. The rest of a group goes back: some optimizers count steps there.
_GOING_ON = ("params", "lr", "momentum", "betas", "weight_decay")
_SHARED = ("state", "param_groups")


class OptimizerCopy:
    def __init__(self, optimizer: Optimizer, on_host: Callable[[object, Tensor], Tensor]) -> None:
        copies: dict[int, tuple[Tensor, Tensor]] = {}  # A tensor may be reached in several ways.

        def save(_: str, leaf: object) -> Any:
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf)
            if id(leaf) not in copies:
                copies[id(leaf)] = leaf, on_host(("optimizer", len(copies)), leaf)
            return copies[id(leaf)][1]

        self._saved: dict[Optimizer, dict[str, Any]] = {}
        for each in _family(optimizer, []):
            state = getattr(each, "state", {})
            whole = each.state_dict()
            has_more = type(each).state_dict is not Optimizer.state_dict or whole.keys() != set(_SHARED)
            saved = {
                "state": [*state.values()],
                "groups": [{k: v for k, v in one.items() if k not in _GOING_ON} for one in each.param_groups],
                "whole": whole if has_more else None,
            }
            self._saved[each] = {**map_leaves(saved, object, save), "keys": [*state]}
        self._devices: dict[int, torch.device] = {id(host): own.device for own, host in copies.values()}

    def restore(self) -> None:
        """The groups that were added since stay, with no state."""
        going_on = {
            id(group): {key: group[key] for key in _GOING_ON if key in group}
            for each in self._saved
            for group in each.param_groups
        }
        self._load_state_dicts()
        for each, saved in self._saved.items():
            state = getattr(each, "state", {})
            state.clear()  # First, or the device would hold both states for a moment.
            state.update(zip(saved["keys"], map_leaves(saved["state"], object, self._on_device), strict=True))
            for group, settings in zip(each.param_groups, saved["groups"], strict=False):
                group.clear()
                group.update(going_on[id(group)] | map_leaves(settings, object, self._on_device))

    def _load_state_dicts(self) -> None:
        """For what an optimizer shows only there. It then gets back the very dicts and lists that it had."""
        shared = {each: {k: v for k, v in vars(each).items() if k in _SHARED} for each in self._saved}
        lists = {each: (each.param_groups, [*each.param_groups]) for each in self._saved}
        for each, saved in self._saved.items():
            del each.param_groups[len(saved["groups"]) :]
        for each, saved in self._saved.items():
            if saved["whole"] is not None:
                each.load_state_dict(map_leaves(saved["whole"], object, _fresh_copy))
        for each, (groups, members) in lists.items():
            groups[:] = members
            vars(each).update(shared[each])

    def _on_device(self, name: str, leaf: object) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(self._devices[id(leaf)], copy=True)
        return _fresh_copy(name, leaf)


def _family(optimizer: Optimizer, found: list[Optimizer]) -> list[Optimizer]:
    """It, and those that are its attributes, or in a list or a dict that is one."""
    found.append(optimizer)
    for value in vars(optimizer).values():
        for each in (value, *(children(value) or {}).values()):
            if isinstance(each, Optimizer) and each not in found:
                _family(each, found)
    return found


def _fresh_copy(_: str, leaf: object) -> Any:
    """An optimizer on the CPU would go on in the very tensors that it is given."""
    return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)
