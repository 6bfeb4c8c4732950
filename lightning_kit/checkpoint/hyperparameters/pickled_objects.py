"""Objects as pickled bytes, with their tensors kept apart, so that the model's are not stored twice."""

import io
import pickle
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.content import address, content_size, digest, is_dense, is_dtensor
from lightning_kit.core.names import clean_key
from lightning_kit.frozen.base import SMALLEST_OMITTED

Source = Tensor | str  # a tensor, or the key of an equal `state_dict` entry


class ModelTensors:
    """Finds a tensor among the entries of the `state_dict` that is being saved."""

    def __init__(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        self.module = module
        self._state = {clean_key(key): value for key, value in state.items() if isinstance(value, Tensor)}
        self._digest = cache(lambda key: digest(self._state[key]))

    @cached_property
    def _keys(self) -> dict[Any, str]:
        return {address(value): key for key, value in self._state.items()}

    def key_of(self, tensor: Tensor) -> str | None:
        """None if the tensor is not the model's. Raises if it is, but the file does not have it."""
        key = self._keys.get(address(tensor))
        if key or content_size(tensor) < SMALLEST_OMITTED:
            return key
        content = digest(tensor)
        for key, value in self._state.items():
            if value.shape == tensor.shape and not is_dtensor(value) and self._digest(key) == content:
                return key
        # A hook dropped it, or it was packed since. To store it would put the base in each file.
        if tensor.is_quantized or any(address(own) == address(tensor) for own in self.module.parameters()):
            raise pickle.PicklingError("it holds weights that are not in the state dict")
        return None


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, model: ModelTensors, met: dict[int, Any]) -> None:
        super().__init__(file, protocol=5)
        self.sources: dict[int, Source] = {}
        self._model = model
        self._met = met
        self._run = (model.module, vars(model.module).get("_trainer") or model.module)

    def reducer_override(self, value: Any) -> Any:
        if any(value is each for each in self._run):
            raise pickle.PicklingError("it refers to the module or the Trainer")
        return NotImplemented

    def persistent_id(self, value: Any) -> Any:
        if not issubclass(type(value), Tensor):
            return None
        if type(value) not in (Tensor, nn.Parameter):
            is_large = not is_dense(value) and content_size(value) >= SMALLEST_OMITTED
            if is_dtensor(value) or is_large:
                raise pickle.PicklingError("it holds sharded or packed weights")
            return None
        number, _ = self._met.setdefault(id(value), (len(self._met), value))  # Kept, or its id is used again.
        key = self._model.key_of(value)
        self.sources[number] = key or _compact(value.detach())
        return number, type(value) is nn.Parameter, value.requires_grad, vars(value)


def _compact(tensor: Tensor) -> Tensor:
    """`torch.save` of a view writes its whole storage."""
    return (
        tensor.clone() if is_dense(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
    )


def pickled(value: Any, model: ModelTensors, met: dict[int, Any]) -> tuple[Tensor, dict[int, Source]]:
    """The bytes and the numbered tensors. Objects that are pickled with one `met` keep their tied weights."""
    file = io.BytesIO()
    pickler = _Pickler(file, model, met)
    pickler.dump(value)
    # Bytes in the checkpoint's own pickle would grow by half.
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8), pickler.sources


def unpickled(data: Tensor, tensors: Mapping[int, Tensor], built: dict[int, Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            number, is_parameter, requires_grad, attributes = description
            if number not in built:
                # A copy, since a constructor may initialise it in place before the weights are loaded.
                copy = tensors[number].detach().clone()
                built[number] = nn.Parameter(copy, False) if is_parameter else copy
                vars(built[number].requires_grad_(requires_grad)).update(attributes)
            return built[number]

    return Unpickler(io.BytesIO(data.cpu().numpy().data)).load()
