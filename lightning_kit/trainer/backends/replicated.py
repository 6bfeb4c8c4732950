"""Every rank holds every tensor whole: one device, or DDP."""

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from lightning_kit.core.state import State, canonical, loadable
from lightning_kit.errors import CheckpointError
from lightning_kit.trainer.lightning import is_a
from lightning_kit.trainer.wrapping import Original


class Layout(Hashable, Protocol):
    """How one tensor is split over the ranks."""

    def local_positions(self, shape: torch.Size, positions: Any) -> Any:
        """Of these flat positions in the full tensor, those in this rank's part, as positions within it."""


def check_shape(saved: Tensor, shape: torch.Size) -> None:
    """Before a part is cut out, which might fit although the whole does not."""
    if saved.shape != shape:
        raise CheckpointError(
            f"A saved tensor is {[*saved.shape]}, and the module's is {[*shape]}. Build the model as it was "
            "when the file was saved."
        )


class Backend:
    """A way of holding weights. This is the replicated one; the others override what differs.

    A "model tensor" is a parameter or buffer as the module has it, or what `as_dtensor`, `gradient` or
    `state_dict` gave. A "part" is what this rank holds of one: it may be empty, and have another number of
    dimensions. All ranks must call a method that is marked as a collective.

    To change weights, call `reshard`, then `write` for each tensor, then `publish`.
    """

    why_unsupported: str | None = None  # with the remedy
    hides_weights = False  # The module's tensors may not show their shapes or values: only the backend does.
    hides_sizes = False
    saves_as = "file"  # what the strategy writes: a key of `run_storage.STORAGES`

    def __init__(self, strategy: object = None) -> None:
        self.sums_gradients_in_buckets = is_a(strategy, "DDPStrategy")

    def refuse(self, why_unsupported: str) -> None:
        """Leave saves and loads to the strategy, for the callbacks that need no weights."""
        self.why_unsupported = why_unsupported

    @property
    def holds_whole_tensors(self) -> bool:
        """Whether the module's tensors are plain ones, which can be computed with at any time."""
        return type(self) is Backend

    @property
    def is_in_forward(self) -> bool:
        """Whether other tensors stand in the module for its parameters, so that it cannot be resharded."""
        return False

    def reshard(self, module: nn.Module) -> None:
        """Make the module show its parts, which optimizers update, and not gathered copies of them."""

    def unwrapped(self, module: nn.Module) -> nn.Module:
        """The module inside an engine's wrapper. Any other is returned as it is."""
        return module

    def layout(self, model_tensor: Any) -> Layout | None:
        """None for a tensor that is not split."""
        return None

    def shape(self, model_tensor: Tensor) -> torch.Size:
        """The shape of the whole tensor."""
        return model_tensor.shape

    def local(self, model_tensor: Tensor) -> Tensor:
        """This rank's part of what the module computes with, sharing its memory."""
        return model_tensor

    def held(self, model_tensor: Tensor) -> Tensor:
        """All that this rank keeps of what the module computes with. It may be more than its part."""
        return self.local(model_tensor)

    def master(self, model_tensor: Tensor) -> Tensor:
        """The same part as the optimizer updates it: the fp32 master where there is one, else `local`."""
        return self.local(model_tensor)

    def write(self, model_tensor: Tensor, part: Tensor) -> None:
        """Set this rank's part, for the module and for the optimizer."""
        with torch.no_grad():
            self.local(model_tensor).copy_(part)

    def publish(self, module: nn.Module, written: Iterable[Tensor]) -> None:
        """Make the module compute with the parts that the ranks have written. A collective."""

    @property
    def is_accumulating(self) -> bool:
        """In `on_before_optimizer_step`: whether no step follows, as the engine accumulates by itself."""
        return False

    def pending_batches(self) -> int | None:
        """After a batch: those that wait for a step, where the engine counts them and not the Trainer."""
        return None

    def parameters_of(self, *optimizers: Optimizer) -> list[Tensor]:
        """The module's parameters that these update. An engine's optimizer shows flat masters instead."""
        return [each for one in optimizers for group in one.param_groups for each in group["params"]]

    def has_gradient(self, parameter: Tensor) -> bool:
        """Whether `gradient` gives one."""
        return parameter.grad is not None

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """Before a step: what the optimizer is about to get, unclipped. If it is None, it is on all ranks.

        An engine's own loss scale is removed. That of the Trainer's GradScaler is `LossScaling`'s concern.
        """
        return None if (gradient := parameter.grad) is None else self.summed(gradient)

    def gradients_in(self, *optimizers: Optimizer) -> list[Tensor]:
        return [each for each in map(self.gradient, self.parameters_of(*optimizers)) if each is not None]

    @property
    def loss_scale(self) -> float:
        """The engine's own factor on the loss."""
        return 1.0

    def drop_gradients(self, *, ends_step: bool) -> None:
        """Forget those that an engine keeps. With `ends_step` it counts a skipped step. A collective."""

    def steps_taken(self) -> int | None:
        """The real steps so far, where an engine decides on them and not the optimizer's caller."""
        return None

    @property
    def skipped_step(self) -> bool:
        """Whether the engine's latest `step` changed nothing, as it was accumulating or had an overflow."""
        return False

    def on_any_rank(self, verdict: bool) -> bool:
        """Agree on something, where ranks that disagreed would `publish` at different times. A collective."""
        return verdict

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

    def gathered(self, model_tensor: Tensor, rank: int = 0) -> Tensor:
        """As `full_tensor`, but only this `rank` is sure to keep the result."""
        if not self.layout(model_tensor):
            return model_tensor
        full: Tensor = self.full_tensor(model_tensor)
        return full.cpu() if distributed.get_rank() == rank else torch.empty(0)

    def own_part(self, tensor: Tensor, model_tensor: Any) -> Tensor:
        """Cut this rank's part out of a full tensor, without communication."""
        return tensor

    def as_dtensor(self, part: Tensor, model_tensor: Any) -> Tensor:
        """Treat `part`, where it lies, as this rank's part of a tensor laid out as `model_tensor` is."""
        return part

    def whole_view(self, model_tensor: Tensor) -> Tensor:
        """A model tensor that shows the whole shape, and whose part is the master. Nothing is gathered."""
        return model_tensor

    def parts_as_state(self, module: nn.Module) -> AbstractContextManager[None]:
        """Inside the block, the module's `state_dict` and `load_state_dict` gather nothing."""
        return nullcontext()

    def state_dict(self, module: nn.Module) -> State:
        """The module's state dict, with canonical keys and whole shapes. Nothing is gathered."""
        return canonical(module.state_dict())

    def saved_dtypes(self) -> dict[int, torch.dtype]:
        """By `id`, the buffers that an engine has cast, with the dtypes in which it saves them."""
        return {}

    def loadable(self, module: nn.Module, state: State, source: str, *, strict: bool) -> State:
        """Check a state dict against the module, and return it as `load` takes it."""
        return loadable(module, state, source, strict=strict)

    def sharded_state(self, module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        """A state dict of full tensors, as this rank's module can load it."""
        return state

    def load(self, trainer: Any, original: Original, checkpoint: dict[str, Any], *, strict: bool) -> None:
        """Load the weights. `original` is the strategy's `load_model_state_dict`, arguments bound."""
        original()


class XLABackend(Backend):
    hides_weights = True
    why_unsupported = (
        "Its tensors are lazy. Use strategy='ddp' or ModelParallelStrategy, or remove the callback."
    )
