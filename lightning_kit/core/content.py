"""What a state-dict entry holds: its memory, its size and a digest of its content."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

_PLAIN = (Tensor, nn.Parameter)
CHUNK = 2**20  # the words that one sum of a checksum covers


def is_dense(value: Any) -> bool:
    """Whether the value is an ordinary tensor, whose dtype, shape and bytes say everything about it."""
    is_plain = type(value) in _PLAIN or (
        isinstance(value, Tensor)
        and not (hasattr(value, "__tensor_flatten__") or nn.parameter.is_lazy(value))
    )
    return (
        is_plain
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def is_dtensor(value: object) -> bool:
    # Duck-typed, because importing DTensor costs every single-process user half a second.
    return hasattr(type(value), "to_local")


def is_dense_or_dtensor(value: object) -> bool:
    return is_dense(value) or is_dtensor(value)


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def cast_like(value: Any, entry: Any) -> Any:
    """A value that is to replace an entry, in that entry's precision."""
    return value.to(entry.dtype) if is_inexact(entry) else value


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def address(value: Any) -> Hashable:
    """Equal for two values that are the same view of the same memory, such as tied weights."""
    if is_dense(value) and value.numel():
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value)


def raw_bytes(tensor: Tensor) -> memoryview:
    """A dense tensor's elements in row-major order. A contiguous CPU tensor is not copied."""
    # `Tensor.numpy()` would make the storage unresizable for good.
    return np.from_dlpack(_flat(tensor.detach().cpu()).view(torch.uint8)).data


def _flat(tensor: Tensor) -> Tensor:
    """In row-major order, and ready to be viewed as any dtype."""
    contiguous = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return contiguous.as_strided([tensor.numel()], [1]).as_subclass(Tensor)


def content_size(value: Any) -> int:
    """Bytes of tensor data in an entry; for a sharded tensor, on all ranks together."""
    if is_dtensor(value):
        return int(value.numel() * value.element_size())
    return sum(part.nbytes for part in dense_parts(value))


def dense_parts(value: Any) -> list[Tensor]:
    """The ordinary tensors that an entry consists of."""
    return [value] if is_dense(value) else [part for part in _parts(value) if isinstance(part, Tensor)]


def digest(value: Any) -> str:
    """Digest an entry's dtype, shape and content. It does not depend on device or strides."""
    hasher = xxhash.xxh3_128()
    for part in _parts(value):
        if isinstance(part, Tensor):
            hasher.update(f"{part.dtype}{list(part.shape)}".encode())
            hasher.update(raw_bytes(part))
        else:
            hasher.update(part.encode())
    return hasher.hexdigest()


def holds(value: Any, tensor: Tensor) -> bool:
    """Whether the value equals the tensor, once that is cast to the value's dtype."""
    if value is tensor or address(value) == address(tensor):
        return True
    if not (is_dense(value) and value.shape == tensor.shape):
        return False
    # An average is kept on the CPU to spare the device, so the comparison goes there.
    device = tensor.device if tensor.is_cpu else value.device
    return torch.equal(value.detach().to(device), tensor.detach().to(device, value.dtype))


def is_rounded_from(tensor: Tensor, exact: Tensor) -> bool:
    """Whether it has the other's values, but for a cast to its own dtype, or to 16 bits and back."""
    dtypes = [tensor.dtype, *((torch.float16, torch.bfloat16) if tensor.is_floating_point() else ())]
    return any(tensor.equal(exact.to(dtype).to(tensor)) for dtype in dtypes)


def checksums(tensors: list[Tensor]) -> list[int]:
    """A sign of change for each dense tensor, taken where it lies. It compares on one kind of device.

    On a CPU it is the digest, which copies nothing. An accelerator has no kernel for one.
    """
    sums = iter(weighted_sums([tensor for tensor in tensors if not tensor.is_cpu]))
    return [int(digest(tensor), 16) if tensor.is_cpu else next(sums) for tensor in tensors]


def checksums_by_name(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return dict(zip(tensors, checksums(list(tensors.values())), strict=True))


def weighted_sums(tensors: list[Tensor]) -> list[int]:
    """A checksum for each dense tensor in torch's arithmetic, with scratch memory for one `CHUNK`.

    It is made of sums of the 16-bit words times their `multipliers`, modulo 2**64. Those are odd, so a change
    of one word always shows. They differ in their low 48 bits, so a swap of two does as well. They are
    random, so any other change passes once in 2**48 at most.
    """
    if not tensors:
        return []
    longest = max(tensor.nbytes for tensor in tensors)
    factors = {device: multipliers()[:longest].to(device) for device in {each.device for each in tensors}}
    sums = [
        [(factors[chunk.device][: len(chunk)] * chunk).sum() for chunk in _words(tensor).split(CHUNK)]
        for tensor in tensors
    ]
    # One transfer for all, so that a GPU is waited for once.
    numbers = iter(torch.stack([total.to(tensors[0].device) for each in sums for total in each]).tolist())
    return [sum(next(numbers) << (64 * position) for position in range(len(each))) for each in sums]


@functools.cache
def multipliers() -> Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(CHUNK).view(np.int64) | 1)


def _words(tensor: Tensor) -> Tensor:
    return _flat(tensor).view(torch.uint8 if tensor.element_size() == 1 else torch.int16)


def _parts(value: Any) -> Iterator[Tensor | str]:
    """Take an entry apart into dense tensors and descriptions. Quantised layers store tuples, too."""
    if is_dense(value):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, dict):
        yield from _parts(list(value.items()))
    elif not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_meta:
        yield repr(value)
    elif value.is_nested:
        yield from _parts(value.unbind())
    else:
        yield f"{value.dtype}{list(value.shape)}{value.layout}"
        yield from _parts(_components(value))


def _components(tensor: Any) -> list[Any]:
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return [context, *(getattr(tensor, name) for name in names)]
    if not tensor.is_quantized:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis()]
