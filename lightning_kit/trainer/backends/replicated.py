"""Every rank holds every tensor whole: one device, or DDP."""

from collections.abc import Hashable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_kit.trainer.lightning import is_a
from lightning_kit.trainer.wrapping import Original


class Layout(Hashable, Protocol):
    """How one tensor is split over the ranks."""

    def local_positions(self, shape: torch.Size, positions: Any) -> Any:
        """Of these flat positions in the full tensor, those in this rank's part, as positions within it."""


class Backend:
    """A way of holding weights. This is the replicated one; the others override what differs.

    A "model tensor" is a parameter, buffer or gradient as the module has it, and a "part" is what this rank
    holds of one. All ranks must call a method that is marked as a collective.
    """

    hides_weights = False  # The module's tensors are flat buffers or lazy, so nothing here applies.
    hides_sizes = False
    uses_distributed_checkpoint = (
        False  # A save needs every rank, and the strategy's read overwrites weights.
    )
    saves_shards = False  # A checkpoint is a folder, to which each rank writes its parts.

    def __init__(self, strategy: object = None) -> None:
        self.sums_gradients_in_buckets = is_a(strategy, "DDPStrategy")

    def reshard(self, module: nn.Module) -> None:
        """Make the module show its parts, which optimizers update, and not gathered copies of them."""

    def layout(self, model_tensor: Any) -> Layout | None:
        """None for a tensor that is not split."""
        return None

    def local(self, model_tensor: Tensor) -> Tensor:
        """This rank's part, sharing its memory. A write to it changes the model."""
        return model_tensor

    def owns(self, model_tensor: Tensor) -> bool:
        """Of the ranks that hold the same part, this is true on one, so that a sum counts the part once."""
        return True

    def reduction_device(self, model_tensors: Iterable[Tensor]) -> torch.device | None:
        """Where to add up the ranks' results on these tensors. None if each rank has the full result."""
        return None

    def summed(self, gradient: Tensor) -> Tensor:
        """The true gradient, where each rank holds a summand of it. A collective."""
        return gradient

    def full_tensor(self, value: Any) -> Any:
        """The whole of a state-dict entry. A collective."""
        return value

    def gathered(self, model_tensor: Tensor) -> Tensor:
        """As `full_tensor`, but only rank zero is sure to keep the result."""
        return model_tensor

    def own_part(self, tensor: Tensor, model_tensor: Any) -> Tensor:
        """Cut this rank's part out of a full tensor, without communication."""
        return tensor

    def as_dtensor(self, part: Tensor, model_tensor: Any) -> Tensor:
        """Treat `part` as this rank's part of a tensor that is laid out as `model_tensor` is."""
        return part

    def sharded_state(self, module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        """A state dict of full tensors, as this rank's module can load it."""
        return state

    def load(self, trainer: Any, original: Original, checkpoint: dict[str, Any], *, strict: bool) -> None:
        """Load the weights. `original` is the strategy's `load_model_state_dict`, arguments bound."""
        original()


class UnsupportedBackend(Backend):
    """The strategies that have no backend. Callbacks that need the weights refuse them."""

    hides_weights = True

    def __init__(self, strategy: object) -> None:
        super().__init__(strategy)
        self.hides_sizes = is_a(strategy, "DeepSpeedStrategy", "FSDPStrategy")
