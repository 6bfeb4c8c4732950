"""Taking an old average out of the optimizers' state.

`Adam(self.parameters())` lists the average's copy of the model too, and the state has only positions. But a
copy never gets a gradient, and so has no state.
"""

from typing import Any

from torch import Tensor, nn

from lightning_kit.checkpoint.foreign.names import ForeignWeights, possible_parameters
from lightning_kit.core.content import address
from lightning_kit.core.names import clean_key
from lightning_kit.core.state import State
from lightning_kit.errors import ConfigError

Optimizer = dict[str, Any]


def without_averages(optimizer: Optimizer, old: State, omitted: int, weights: ForeignWeights) -> Optimizer:
    """`old` is the state dict as the file has it, less `omitted` frozen tensors of the model."""
    if "param_groups" not in optimizer:
        return optimizer
    copies = _copies(optimizer, old, omitted, weights)
    if copies is None:
        raise ConfigError(
            f"An optimizer in {weights.path} also lists the old average's copy of the parameters, and the "
            "file does not say where. Pass the whole model to import_checkpoint as model=. Or go on under a "
            "fresh optimizer, after load_weights(..., averages=True)."
        )
    groups = []
    for group in optimizer["param_groups"]:
        kept = [position for position, number in enumerate(group["params"]) if number not in copies]
        lists = {key: [group[key][i] for i in kept] for key in ("params", "param_names") if key in group}
        groups.append({**group, **lists})
    return {**optimizer, "param_groups": groups}


def _copies(optimizer: Optimizer, old: State, omitted: int, weights: ForeignWeights) -> set[int] | None:
    """The numbers of the copies. Torch checks the groups' sizes on a resume, so only the order is at risk."""
    groups = optimizer["param_groups"]
    states = optimizer.get("state", {})
    numbers = [number for group in groups for number in group["params"]]
    stateless = {number for number in numbers if not states.get(number)}
    parameters = _old_parameters(old, weights)
    copies = [key for key, original in parameters.items() if original is not None]
    originals = [key for key, original in parameters.items() if original is None]
    if not (stateless and copies):
        return set()

    names = [clean_key(name) for group in groups for name in group.get("param_names", ())]
    if len(names) == len(numbers):
        return {number for number, name in zip(numbers, names, strict=True) if name in copies} & stateless

    def could_be(keys: list[str]) -> bool:
        return len(keys) == len(numbers) and all(
            number in stateless or (parameters[key] is None and _has_shape(states[number], old[key]))
            for number, key in zip(numbers, keys, strict=True)
        )

    # One group follows the module's order, over all its parameters or over those that train.
    if len(groups) == 1 and not could_be(originals):
        trained = [key for key, original in parameters.items() if weights.trains(original or key)]
        for keys in filter(could_be, (list(parameters), trained)):
            return {number for number, key in zip(numbers, keys, strict=True) if parameters[key] is not None}
    if len(numbers) <= max(len(originals) + omitted, len(weights.own_parameters())):
        return set()  # The model's own parameters account for all.
    # Where a whole copy follows the model, a rule that sorts parameters into groups treats both alike.
    if len(copies) == len(originals) and list(parameters) == [*originals, *copies]:
        halves = {number for group in groups for number in group["params"][len(group["params"]) // 2 :]}
        if halves <= stateless:
            return halves if 2 * len(halves) == len(numbers) else None
    return stateless if len(stateless) == len(copies) else None


def _old_parameters(old: State, weights: ForeignWeights) -> dict[str, str | None]:
    """The old module's parameters in their order, each with the key of its original if it is a copy."""
    originals = {
        address(tensor): key
        for name, found in weights.found.items()
        if found.is_copy and found.training is None
        for key, tensor in zip(weights.keys(name), found.flat(), strict=True)
    }
    keys = {address(value): key for key, value in weights.training.items()}
    parameters = {}
    for key, value in possible_parameters(old).items():
        original = originals.get(address(value))
        now = original or (key if key in weights.training else keys.get(address(value)))
        if now and (now not in weights.own or isinstance(weights.own[now], nn.Parameter)):
            parameters[key] = original
    return parameters


def _has_shape(state: dict[str, Any], parameter: Tensor) -> bool:
    shapes = {value.shape for value in state.values() if isinstance(value, Tensor) and value.dim()}
    return len(shapes) != 1 or parameter.shape in shapes  # Factored moments have other shapes.
