"""Writing a traced program as ONNX: torch translates it, and ONNX Runtime's results are checked."""

import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from lightning_kit.core.content import dtype_name
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.nested import children, leaves, tensors_in
from lightning_kit.errors import ConfigError
from lightning_kit.executable.call import Call, type_name
from lightning_kit.executable.onnx_file import finish, new_data_name
from lightning_kit.executable.onnx_program import OUTPUT, OnnxProgram, runtime_version
from lightning_kit.executable.record import Record, Value
from lightning_kit.executable.tracing.dynamic import DynamicSizes
from lightning_kit.executable.tracing.recurrent import lengths_stay_free
from lightning_kit.executable.tracing.verify import Comparison, explained
from lightning_kit.io.storage import PathLike, copy_permissions

_LARGEST_INSIDE = 2 * 10**9  # bytes of weights. protobuf holds 2**31, with the graph.
_OTHERWISE = "Export a part without it, or to a .pt2 file."


def write_onnx(
    file: IO[bytes], path: PathLike, program: ExportedProgram, comparison: Comparison, record: Record
) -> Record:
    """`file` is from `replacing_pair(path)`. Returns the record, with what only ONNX needs."""
    call = comparison.call
    outputs = _outputs_of(program)
    _refuse_complex(tensors_in(call.arguments) | tensors_in({OUTPUT: outputs}))
    model = _translated(program, call, list(tensors_in({OUTPUT: outputs})), record.model)
    _name_sizes(model, comparison.sizes)
    data = _save(model, file, path)
    described = _describe(outputs)
    remedy = (
        f"On the CPU it lacks many operators in bfloat16 and float64. {_OTHERWISE} "
        "After a run in bf16-true, export from a checkpoint."
    )
    with explained(ConfigError, f"ONNX Runtime cannot open the export of {record.model}", remedy):
        saved = OnnxProgram(file.name, list(call.arguments), described)
    if limits := comparison.check_unguarded(saved, program):
        warn(
            f"The export of {record.model} holds only if {' and '.join(limits)}. ONNX Runtime does not "
            "check that, so whoever calls it must. Or remove the branch on that size."
        )
    versions = record.versions | runtime_version()
    record = record.model_copy(
        update={"outputs": described, "sizes": comparison.sizes.bounds, "versions": versions}
    )
    finish(file, json.dumps(record.to_dict()), data)
    return record


def _outputs_of(program: ExportedProgram) -> Any:
    """What the program returns, with tensors that have no values."""
    (results,) = program.graph.output_node().args
    values = [each.meta["val"] if isinstance(each, fx.Node) else each for each in results]
    outputs = program.call_spec.out_spec.unflatten(values)
    for name, value in leaves(outputs, OUTPUT):
        if not isinstance(value, Tensor | None):
            raise ConfigError(
                f"ONNX returns only tensors, and {name} is not one. Convert it, or leave it out."
            )
    return outputs


def _refuse_complex(tensors: dict[str, Tensor]) -> None:
    """torch would make each a real tensor with one more dimension."""
    if names := [name for name, tensor in tensors.items() if tensor.is_complex()]:
        raise ConfigError(
            f"ONNX Runtime takes and returns no complex tensors, such as {first_names(names)}. Convert them "
            "in forward, with torch.view_as_real or torch.view_as_complex."
        )


def _describe(output: Any) -> Value:
    if isinstance(output, Tensor):
        return Value(type="tensor", dtype=dtype_name(output))
    members = children(output)
    items = None if members is None else {str(key): _describe(each) for key, each in members.items()}
    return Value(type=type_name(output), items=items)


def _translated(program: ExportedProgram, call: Call, outputs: list[str], name: str) -> Any:
    from onnx_ir.passes import common

    inputs = list(tensors_in(call.arguments))
    try:
        with _quiet(), lengths_stay_free():
            translated: Any = torch.onnx.export(program, dynamo=True, verbose=False)
    except Exception as error:
        raise _untranslatable(error, name) from error
    model = translated.model
    common.OutputFixPass()(model)  # A tensor that is returned twice needs two names.
    for values, names in (model.graph.inputs, inputs), (model.graph.outputs, outputs):
        for value, own in zip(values, names, strict=True):
            value.name = own
    common.NameFixPass()(model)  # A weight may have had one of these names.
    common.ClearMetadataAndDocStringPass()(model)  # Absolute paths and lines of the source.
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own workings, and on torchvision's absence."""
    with ExitStack() as levels, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnx_ir", "onnxscript")):
            levels.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _untranslatable(error: BaseException, name: str) -> ConfigError:
    """torch names the node in the middle of a chain of errors, and gives the reason at its end."""
    operator = None
    while error.__cause__:
        operator = re.search(r"target=torch\.ops\.([\w.]+)", str(error)) or operator
        error = error.__cause__
    reason = f"{type(error).__name__}: {str(error)[:600]}"
    if operator:
        return ConfigError(
            f"ONNX lacks the operator {operator[1]}, which {name} calls. {_OTHERWISE}\n{reason}"
        )
    return ConfigError(f"torch cannot translate {name} to ONNX. Export it to a .pt2 file.\n{reason}")


def _name_sizes(model: Any, sizes: DynamicSizes) -> None:
    """torch calls a free size `s77`, also within the sizes that follow from it."""
    from onnx_ir import Shape

    labels = {
        str(traced): label
        for value in model.graph.inputs
        for traced, label in zip(value.shape, sizes.shapes[value.name], strict=True)
        if label in sizes.bounds and not isinstance(traced, int)
    }

    def named(size: Any) -> Any:
        if isinstance(size, int) or size.value is None:
            return size
        return re.sub(r"\w+", lambda word: str(labels.get(word[0], word[0])), size.value)

    for value in (*model.graph.inputs, *(each for node in model.graph.all_nodes() for each in node.outputs)):
        if value.shape is not None:
            value.shape = Shape(list(map(named, value.shape)))


def _save(model: Any, file: IO[bytes], path: PathLike) -> Path | None:
    """Returns the data file, if the weights need one."""
    from onnx_ir import external_data, to_proto

    data = None
    weights = [each.const_value for graph in model.graphs() for each in graph.initializers.values()]
    if sum(each.nbytes for each in weights) > _LARGEST_INSIDE:
        data = Path(file.name).with_name(new_data_name(path))
        # ONNX Runtime needs the small tensors that hold shapes inside the model.
        external_data.unload_from_model(model, data.parent, data.name, size_threshold_bytes=256)
        with data.open("r+b") as written:
            os.fsync(written.fileno())
        copy_permissions(Path(file.name), data)
    file.write(to_proto(model).SerializeToString())
    file.flush()
    return data
