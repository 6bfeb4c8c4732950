"""Keeping an example's strings and numbers out of a program that does not read them.

torch builds every such input in. So `forward` is traced with stand-ins that allow no use, and where that
succeeds, the program takes None in the value's place.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from torch.export import ExportedProgram

from lightning_kit.core.messages import first_names
from lightning_kit.errors import ConfigError
from lightning_kit.executable.call import Call

# Python looks these up on the class, past `__getattr__`. Any other operator fails by itself.
_USES = (
    *("__getattr__", "__eq__", "__hash__", "__bool__", "__repr__", "__reduce_ex__"),
    *("__len__", "__iter__", "__getitem__", "__contains__", "__index__"),
)

# Traces with these objects in place of the inputs of their names.
Trace = Callable[[Mapping[str, Any]], ExportedProgram]


def trace_without_values(call: Call, trace: Trace) -> tuple[ExportedProgram, set[str]]:
    """The program, and the names of the plain inputs that it does without."""
    values = call.plain_values()
    program = trace({})
    if not values:
        return program, set()
    if leaner := _trace_without(values, trace, like=program):
        return leaner, set(values)
    unread: dict[str, Any] = {}
    for name, value in values.items():
        if leaner := _trace_without(unread | {name: value}, trace, like=program):
            program = leaner
            unread[name] = value
    if read := sorted(call.private - unread.keys()):
        raise ConfigError(
            f"forward reads the input {first_names(read)}, which is no tensor and may be data of a batch. An "
            "executable would store that value and accept no other. Pass it as a tensor, or set "
            "example_input_array to the call that should be built in."
        )
    return program, set(unread)


def _trace_without(values: Mapping[str, Any], trace: Trace, like: ExportedProgram) -> ExportedProgram | None:
    uses: list[str] = []  # The model may catch the error.
    with suppress(ConfigError):
        program = trace({name: _stand_in(name, type(value), uses) for name, value in values.items()})
        # No stand-in can notice `type(value)` or `value is other`, but the program shows what they changed.
        if not uses and _operations(program) == _operations(like):
            return program
    return None


def _operations(program: ExportedProgram) -> list[str]:
    nodes = (node for node in program.graph.nodes if node.op != "placeholder")
    return [f"{node.target} {node.args} {node.kwargs}" for node in nodes]


def _stand_in(name: str, kind: type, uses: list[str]) -> Any:
    """`isinstance` is no use of the value, as each call of the executable must pass the same type."""

    def use(*_: Any) -> NoReturn:
        uses.append(name)
        raise TypeError(f"{name} is read")

    return type("Unread", (), dict.fromkeys(_USES, use) | {"__class__": property(lambda _: kind)})()
