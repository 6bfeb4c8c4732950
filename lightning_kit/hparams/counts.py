"""How many parameters a model has."""

from torch import nn

from lightning_kit.core.log import first_names, warn


def unbuilt_parameters(model: nn.Module) -> list[str]:
    """Name the parameters of lazy layers that have not run yet."""
    return [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]


def count_parameters(model: nn.Module) -> dict[str, int]:
    """Count a tied parameter once, and a sharded one whole: a DTensor knows its global size."""
    if unbuilt := unbuilt_parameters(model):
        warn(
            f"The parameter counts leave out {first_names(unbuilt)}: lazy layers have no size until they run."
        )
    built = [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
    total = sum(parameter.numel() for parameter in built)
    trainable = sum(parameter.numel() for parameter in built if parameter.requires_grad)
    return {
        "num_params/total": total,
        "num_params/trainable": trainable,
        "num_params/non_trainable": total - trainable,
    }
