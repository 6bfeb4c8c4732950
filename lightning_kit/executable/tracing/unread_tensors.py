"""Taking out of a program the tensors on which no result depends: an unused head, a queue of samples."""

import operator

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_ONLY_LOOK = (operator.getitem, torch.ops.aten._assert_tensor_metadata.default)


def drop_unread_tensors(program: ExportedProgram) -> None:
    graph = program.graph
    specs = program.graph_signature.input_specs
    for spec, tensor in zip(list(specs), graph.find_nodes(op="placeholder"), strict=True):
        nodes = _dead_end(tensor) if spec.kind in _STORED else None
        if nodes:
            for node in sorted(nodes, reverse=True):
                graph.erase_node(node)
            specs.remove(spec)
    program.graph_module.recompile()
    kept = {spec.target for spec in specs}
    for stored in (program.state_dict, program.constants):
        for name in stored.keys() - kept:
            del stored[name]
    for name, constant in program.constants.items():
        # One that the copy of the module shares may be a row of a data set, which torch would save whole.
        if type(constant) is Tensor and constant.layout == torch.strided:
            program.constants[name] = constant.detach().clone()


def _dead_end(tensor: fx.Node) -> set[fx.Node] | None:
    """The tensor and all that follows from it, if that is neither returned nor written elsewhere."""
    found, waiting = {tensor}, [tensor]
    while waiting:
        for user in waiting.pop().users.keys() - found:
            if not _affects_only(user, tensor):
                return None
            found.add(user)
            waiting.append(user)
    return found


def _affects_only(node: fx.Node, tensor: fx.Node) -> bool:
    """Whether the node gives a result, or writes to this tensor, and is known to do nothing else."""
    if node.target in _ONLY_LOOK:
        return True
    if not str(node.target).startswith("aten."):
        return False
    if not node.is_impure():
        return True
    is_in_place = str(node.target).split(".")[1].endswith("_")
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_in_place and not is_random and _origin(node) is tensor


def _origin(node: fx.Node) -> fx.Node:
    """Views and writes take their tensor as the first argument."""
    while node.args and isinstance(node.args[0], fx.Node):
        node = node.args[0]
    return node
