"""ONNX from a `.pt2` file, without the model's source."""

import torch

from lightning_kit.executable.call import Call
from lightning_kit.executable.load import ONE_AT_A_TIME, open_program
from lightning_kit.executable.onnx_file import replacing_pair
from lightning_kit.executable.rebuilt_call import made_up
from lightning_kit.executable.tracing.dynamic import DynamicSizes
from lightning_kit.executable.tracing.to_onnx import write_onnx
from lightning_kit.executable.tracing.verify import Comparison
from lightning_kit.executable.tracing.write import plain_execution
from lightning_kit.io.storage import PathLike


def convert_to_onnx(path: PathLike, out: PathLike) -> None:
    """The result is compared with the executable, which was compared with the model."""
    program, record = open_program(path, "warn")
    args, kwargs = program.example_inputs
    arguments = dict(zip(record.inputs or {}, args, strict=False)) | kwargs
    generator = torch.Generator().manual_seed(0)
    blank = Call(arguments, len(args), {})
    call = blank.map(lambda name, zeros: made_up(name, zeros.shape, zeros.dtype, generator))
    comparison = Comparison(program.module(), record.model, call, DynamicSizes.recorded(call, record))
    with replacing_pair(out) as file, ONE_AT_A_TIME, plain_execution():
        write_onnx(file, out, program, comparison, record)
