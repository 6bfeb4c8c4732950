"""The private parts of `torch.nn.Module` and autograd that have no public equal. Each is pinned by a test."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn


def registries(module: nn.Module, *, buffers: bool = True) -> list[dict[str, Any]]:
    """The dicts that hold a module's children and tensors. Reading them is 50 times faster than a walk."""
    return [module._modules, module._parameters, *([module._buffers] if buffers else [])]


def versions_preserved(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Tell autograd that the tensors leave the block as they entered it.

    A graph from before the block stays valid. One from inside it fails in backward, as it must.
    """
    counted = tuple(
        tensor for tensor in tensors if not (nn.parameter.is_lazy(tensor) or tensor.is_inference())
    )
    return torch.autograd._unsafe_preserve_version_counter(counted)  # type: ignore[attr-defined]


def loads_its_own_way(module: nn.Module) -> bool:
    """Whether the module may rename, reshape or forgive state-dict entries as it loads them."""
    method = type(module)._load_from_state_dict
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    return bool(hooks) or not method.__module__.startswith(("torch.nn.modules.", "torch.nn.utils."))
