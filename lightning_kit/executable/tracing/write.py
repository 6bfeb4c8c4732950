"""Writing an executable: trace a copy of the module, save it, check the saved file, add the record."""

import json
import os
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from inspect import Parameter, Signature
from typing import IO, Any

import torch
from torch import nn
from torch.export import ExportedProgram

from lightning_kit.core.arguments import invalid
from lightning_kit.core.messages import is_rank_zero
from lightning_kit.core.names import class_name
from lightning_kit.core.nested import leaves, tensors_in, to_builtin, with_parts
from lightning_kit.core.rng import CPU, get_rng_state, isolated_rng
from lightning_kit.core.versions import require
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.executable.call import Call
from lightning_kit.executable.load import ONE_AT_A_TIME, RECORD_NAME, load_program
from lightning_kit.executable.onnx_file import is_onnx, replacing_pair
from lightning_kit.executable.onnx_program import require_onnx
from lightning_kit.executable.record import FORMAT, Record, current_versions
from lightning_kit.executable.tracing.dynamic import DynamicSizes
from lightning_kit.executable.tracing.recurrent import free_lengths, restore_operator
from lightning_kit.executable.tracing.standalone import forbidding_calls_to, gather_shards, standalone_copy
from lightning_kit.executable.tracing.to_onnx import write_onnx
from lightning_kit.executable.tracing.unread_tensors import drop_unread_tensors
from lightning_kit.executable.tracing.unread_values import trace_without_values
from lightning_kit.executable.tracing.verify import Comparison, explained
from lightning_kit.io.outputs import EXECUTABLE_SUFFIXES, mark_as_output, suffix_of
from lightning_kit.io.storage import PathLike, atomic_write, is_local, locate
from lightning_kit.trainer.backends import backend_of

_CONSTANTS = (bool, int, float, str, type(None))


def export_executable(module: nn.Module, path: PathLike, inputs: Any, *, dynamic_shapes: Any = None) -> None:
    """Write the module, as it runs in eval mode, to a `.pt2` or ONNX file that runs without its source.

    Args:
        module: The model, which is left as it was. `torch.compile` and DDP wrappers are removed. If it is
            sharded, call this on every rank. Tensor parallelism is refused.
        path: A path or URL that ends in `.pt2` or `.onnx`. Its folder must exist.
        inputs: An example: one tensor, a tuple of positional arguments or a dict of keyword arguments.
        dynamic_shapes: The sizes that may vary besides the batch, such as `{"input_ids": {1: "length"}}`.
            Dimensions with one name must be equal in a call. None fixes a size, and a `torch.export.Dim`
            gives it bounds. Nested inputs take dotted names, such as "batch.image". By default the batch
            varies: dimension 0 of the first tensor, and of every other of that length.

    **The method.** A copy on the CPU is traced, in the weights' dtype and without autocast. That needs host
    memory for two copies. Tensors that no result depends on are left out, and strings and numbers that
    `forward` reads are built in. The file is read back and compared with the copy, on the example and with
    each free size at one. It replaces `path` only if the outputs agree to half of their dtype's digits.

    **Limits.**

    - Only `forward` is exported, and no other method such as `generate`. It must run on the CPU, and neither
      branch on a tensor's values nor call TorchScript. Under true half or double precision, give the tensors
      that it creates their dtype.
    - Inputs and outputs are tensors, numbers, strings, None and containers of them. Dataclasses become dicts.
      A key-value cache is none of these, so set `model.config.use_cache = False`.
    - The copy shares attributes of your own classes, so a `forward` that writes to one does so here too.
    - Tracing changes torch in the whole process, and may disturb a model in another thread. Give parallel
      trials a process each.

    **ONNX** takes and returns only tensors, and no complex ones. Other arguments are built in, and nested
    inputs get dotted names. ONNX Runtime's results are also compared at other sizes, and up to 1,024 wherever
    `forward` takes another branch. If the export holds only for some sizes, a warning gives the condition,
    which ONNX Runtime does not check. `nn.RNN` with a free length is refused, and so is a dtype that ONNX
    Runtime lacks on the CPU. Weights over 2 GB go to a data file beside the model, and the path's earlier
    data files are deleted unless a copy in that folder needs them.
    """
    check_export_path("path", path)
    full_tensors = gather_shards(module, backend_of(module))
    if full_tensors and not is_rank_zero():
        return
    call = Call.from_example(module, inputs)
    export_module(module, path, call, dynamic_shapes, record_without_trainer(module), full_tensors)


def record_without_trainer(module: nn.Module) -> Record:
    return Record(
        format=FORMAT,
        purpose="inference",
        versions=current_versions(),
        model=class_name(module),
        seed=torch.initial_seed(),
        rng=[get_rng_state(next((p.device for p in module.parameters()), CPU))],
    )


def export_module(
    module: nn.Module,
    path: PathLike,
    call: Call,
    dynamic_shapes: Any,
    record: Record,
    full_tensors: dict[int, torch.Tensor],
) -> None:
    with replacing(path) as file, ONE_AT_A_TIME, forbidding_calls_to(module):
        write_executable(file, path, standalone_copy(module, full_tensors), call, dynamic_shapes, record)


def check_export_path(argument: str, path: Any) -> None:
    require("An executable")
    if not isinstance(path, str | os.PathLike) or suffix_of(path) not in EXECUTABLE_SUFFIXES:
        raise invalid(argument, path, "a file name that ends in .pt2 or .onnx")
    if is_onnx(path):
        require_onnx("onnxscript", "onnxruntime")
    if is_local(path) and os.path.isdir(locate(path)[1]):
        raise ConfigError(f"{argument}={path!r} is a folder. Name a file.")


def replacing(path: PathLike) -> AbstractContextManager[IO[bytes]]:
    """The temporary file for `write_executable`, which replaces `path` unless the block raises."""
    return replacing_pair(path) if is_onnx(path) else atomic_write(path)


def write_executable(
    file: IO[bytes], path: PathLike, copied: nn.Module, call: Call, dynamic_shapes: Any, record: Record
) -> Record:
    """Export a `standalone_copy`, which is used up. Return the record, with the inputs filled in.

    The caller holds `ONE_AT_A_TIME`.
    """
    _refuse_objects(call.arguments, "Input", "Pass tensors, or set export_module to a part that takes them.")
    if not tensors_in(call.arguments):
        raise ConfigError(
            "The example inputs hold no tensor, so there is nothing to export. Give a real batch."
        )
    with plain_execution():
        sizes = DynamicSizes(call, dynamic_shapes)
        call = sizes.traceable(call.map(lambda _, tensor: tensor.detach().cpu()))
        _name_arguments(copied, call)
        program, unread = trace_without_values(call, partial(_trace, copied, call, sizes))
        taken = _as_taken(call, unread)
        sizes.read(program, taken)
        _remove_private_data(program, taken)
        record = record.model_copy(update={"inputs": call.describe(sizes.shapes, unread)})
        comparison = Comparison(copied, class_name(copied), taken, sizes)
        with _builtin_interface(copied, call):
            if is_onnx(path):
                return write_onnx(file, path, program, comparison, record)
            return _write_pt2(file, program, comparison, record)


def _write_pt2(file: IO[bytes], program: ExportedProgram, comparison: Comparison, record: Record) -> Record:
    with explained(
        CheckpointError,
        f"The program of {record.model} could not be saved and read back",
        "Torch cannot serialise something in it. Export a part of the model without that.",
    ):
        torch.export.save(program, file)
        file.seek(0)
        saved = load_program(file).module()
    comparison.check(saved)
    # The check settles which sizes are allowed, so the record can only be added after it.
    record = record.model_copy(update={"sizes": comparison.sizes.bounds})
    with zipfile.ZipFile(file, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        archive.writestr(zipfile.ZipInfo(f"{root}/{RECORD_NAME}"), json.dumps(record.to_dict()))
    mark_as_output(file)
    return record


@contextmanager
def plain_execution() -> Iterator[None]:
    """Keep the caller's modes out of the program, and the export's random draws out of the caller's run."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    # A trace never takes attention's fast path, which gives other values at padded positions.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            isolated_rng(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _refuse_objects(value: Any, role: str, remedy: str) -> None:
    for name, leaf in leaves(value):
        if not isinstance(leaf, torch.Tensor | torch.SymInt) and type(leaf) not in _CONSTANTS:
            raise ConfigError(
                f"{role} {name}".strip()
                + f" is a {type(leaf).__name__}, but an executable can only take and return tensors, "
                f"numbers, strings and containers of them. {remedy}"
            )


def _name_arguments(copied: nn.Module, call: Call) -> None:
    """torch cannot match dynamic sizes to the contents of **kwargs, so show it each argument by name."""
    forward: Any = partial(copied.forward)
    forward.__signature__ = Signature(
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in call.arguments]
    )
    vars(copied)["forward"] = forward


def _as_taken(call: Call, unread: Collection[str]) -> Call:
    """The call in the form that the program takes."""
    return replace(call, arguments=with_parts(to_builtin(call.arguments), dict.fromkeys(unread)))


@contextmanager
def _builtin_interface(
    copied: nn.Module, call: Call, stand_ins: Mapping[str, Any] | None = None
) -> Iterator[None]:
    """Make the copy take and return built-in containers, as the reader will not have the user's classes."""

    def restore_classes(_: nn.Module, args: Any, kwargs: Any) -> Any:
        given = tensors_in(dict(zip(call.arguments, args, strict=False)) | kwargs)
        return replace(call, arguments=with_parts(call.arguments, {**given, **(stand_ins or {})})).split()

    def remove_classes(_: nn.Module, args: Any, output: Any) -> Any:
        remedy = "Leave it out of the output. For a Hugging Face model, set model.config.use_cache = False."
        _refuse_objects(output, "Output", remedy)
        return to_builtin(output)

    with (
        copied.register_forward_pre_hook(restore_classes, with_kwargs=True, prepend=True),
        copied.register_forward_hook(remove_classes),
    ):
        yield


def _trace(
    copied: nn.Module, call: Call, sizes: DynamicSizes, stand_ins: Mapping[str, Any]
) -> ExportedProgram:
    remedy = (
        "Its forward must run on the CPU with the example inputs, and must not branch on the values in a "
        "tensor (see torch.cond). Change it, or export a part of the model."
    )
    taken = _as_taken(call, stand_ins)
    with (
        explained(ConfigError, f"torch.export cannot trace {class_name(copied)}", remedy),
        _builtin_interface(copied, call, stand_ins),
        free_lengths(copied),
    ):
        program = torch.export.export(
            copied, *taken.split(), dynamic_shapes=sizes.for_torch(taken), strict=False
        )
    for node in _nodes(program):
        restore_operator(node)
    return program


def _remove_private_data(program: ExportedProgram, call: Call) -> None:
    drop_unread_tensors(program)
    # The example is the user's data. Without one, though, torch would not check a call against the
    # conditions on sizes under which the trace holds.
    program.example_inputs = call.map(lambda _, tensor: tensor.new_zeros(()).expand(tensor.shape)).split()
    for node in _nodes(program):
        node.meta.pop("stack_trace", None)  # Absolute paths and lines of the source.


def _nodes(program: ExportedProgram) -> Iterator[torch.fx.Node]:
    for submodule in program.graph_module.modules():
        if isinstance(submodule, torch.fx.GraphModule):
            yield from submodule.graph.nodes
