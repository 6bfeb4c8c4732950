"""Telling whether a module still has the training weights that an average belongs to."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_kit.core.content import digest
from lightning_kit.trainer.modes import rewritten_in_eval

Fingerprint = dict[str, tuple[str, Tensor]]  # by name: a digest, and a few of the elements

_SAMPLE_SIZE = 256
_NO_SAMPLE = torch.empty(0)


def fingerprint(weights: Iterable[tuple[str, Tensor]], *, with_samples: bool) -> Fingerprint:
    # In one dtype, so that a cast which changes no value changes no digest.
    return {
        name: (digest(t if t.is_complex() else t.float()), _sample(t) if with_samples else _NO_SAMPLE)
        for name, t in weights
    }


def differs(before: Fingerprint, now: Fingerprint, model: nn.Module) -> bool:
    """A tensor may have got another name. One that eval() merges into may differ by rounding."""
    digests = {found for found, _ in now.values()}
    if any(name not in now and found not in digests for name, (found, _) in before.items()):
        return True
    changed = [name for name in before.keys() & now.keys() if before[name][0] != now[name][0]]
    if not all(_is_close(before[name][1], now[name][1]) for name in changed):
        return True
    return bool(changed) and not rewritten_in_eval(model).issuperset(changed)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLE_SIZE + 1].to("cpu", copy=True)


def _is_close(before: Tensor, now: Tensor) -> bool:
    if not before.numel() or before.shape != now.shape:
        return False
    return bool((now - before).abs().max() <= 8 * torch.finfo(now.dtype).eps * before.abs().max())
