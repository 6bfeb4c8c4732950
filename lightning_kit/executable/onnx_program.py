"""An ONNX file in ONNX Runtime, called as the model was: with tensors, in the same containers."""

from importlib.util import find_spec
from typing import Any

import torch

from lightning_kit.core.names import join
from lightning_kit.core.nested import tensors_in
from lightning_kit.errors import ConfigError
from lightning_kit.executable.record import Value
from lightning_kit.io.storage import PathLike

OUTPUT = "output"


def require_onnx(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise ConfigError(f"An ONNX file needs the kit's `onnx` extra: pip install {' '.join(missing)}")


def runtime_version() -> dict[str, str]:
    import onnxruntime

    return {"onnxruntime": onnxruntime.__version__}


class OnnxProgram:
    """`arguments` are the names of the call's arguments in their order, and `outputs` what it returns."""

    def __init__(self, path: PathLike, arguments: list[str], outputs: Value) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # It would print each error as well as raise it.
        self._session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        self._arguments = arguments
        self._outputs = outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in(dict(zip(self._arguments, args, strict=False)) | kwargs)
        names = [each.name for each in self._session.get_outputs()]
        try:
            # A tensor that has lent its memory to NumPy can never be resized again.
            arrays = {name: tensor.detach().clone().numpy() for name, tensor in tensors.items()}
            results = self._session.run(names, arrays)
        except Exception as error:  # Its errors have no common class.
            raise ConfigError(f"ONNX Runtime cannot run the model on these inputs: {error}") from error
        return _assembled(self._outputs, OUTPUT, dict(zip(names, results, strict=True)))


def _assembled(value: Value, name: str, results: dict[str, Any]) -> Any:
    if value.type == "tensor":
        return torch.from_numpy(results[name])
    if value.items is None:
        return None
    members = {key: _assembled(member, join(name, key), results) for key, member in value.items.items()}
    if value.type == "dict":
        return members
    return list(members.values()) if value.type == "list" else tuple(members.values())
