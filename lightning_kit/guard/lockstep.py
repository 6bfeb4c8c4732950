"""Leaving `training_step` on all ranks when it has raised on one.

The ranks vote before each collective that Lightning starts within the step, and at its end. One that has
raised votes at once, and so meets the others wherever they are. The votes go through the store: a collective
of ours could be paired with one of the step's own, and could not time out.
"""

import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_kit.errors import LightningKitError
from lightning_kit.guard.logged import RESULTS
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.wrapping import Original, wrapping

if TYPE_CHECKING:
    import pytorch_lightning as pl

SECONDS_TO_WAIT = 120
_GONE = -1  # in place of a rank's number of collectives
_OUT_OF_STEP = "the other ranks went on to a collective, such as that of a SyncBatchNorm"


class RaisedElsewhere(BaseException):
    """Ends the step on the other ranks, past any `except Exception` of the user's."""


class FailedElsewhere(LightningKitError):
    """The run ends, as another rank's does."""


class Lockstep:
    """All ranks must build it together."""

    def __init__(self, trainer: "pl.Trainer", backend: Backend) -> None:
        self._trainer = trainer
        self._why_stuck: str | None = None  # Why no rank can leave a step.
        self._store: Any = None
        self._votes = 0
        is_ddp = isinstance(trainer.strategy.model, DistributedDataParallel)
        if type(backend) is not Backend or (trainer.world_size > 1 and not is_ddp):
            self._why_stuck = f"{type(trainer.strategy).__name__} cannot leave a forward pass half way"
        elif trainer.world_size > 1:
            name = trainer.strategy.broadcast(uuid.uuid4().hex)
            store = private(dist, "distributed_c10d._get_default_store")()
            self._store = dist.PrefixStore(f"lightning_kit/{name}", store)  # type: ignore[attr-defined]

    @contextmanager
    def step(self) -> Iterator[None]:
        """The block runs the strategy's `training_step`."""
        strategy = self._trainer.strategy
        with ExitStack() as stack:
            if self._store is not None:
                for owner, name, function in (
                    (private(self._trainer, RESULTS), "log", self._log),
                    (strategy, "all_gather", self._all_gather),
                    (strategy, "backward", self._backward),
                    # Inside DDP's forward, which would go on to expect a backward pass.
                    (private(strategy, "_forward_redirection"), "on_after_inner_forward", self._end),
                ):
                    stack.enter_context(wrapping([owner], name, function))
            yield

    def leave(self, reason: str) -> str | None:
        """Take the other ranks out of the step. If that cannot be done, say why."""
        if self._store is None:
            return self._why_stuck
        result = self._vote(has_raised=True)
        try:
            self._store.wait([result], timedelta(seconds=SECONDS_TO_WAIT))
        except dist.DistError:
            self._report(reason, _GONE)
            return _OUT_OF_STEP
        _, is_together = self._compare(reason)
        return None if is_together else _OUT_OF_STEP

    def fail(self, reason: str) -> None:
        """This rank's run ends, and the others must not wait for its vote."""
        if self._store is not None:
            with suppress(RuntimeError):  # The store's own failure may be the reason.
                self._vote(has_raised=True)
                self._report(reason, _GONE)

    def reset_ddp(self) -> None:
        """After all have left, each at a point of its own."""
        if self._store is None:
            return
        ddp: Any = self._trainer.strategy.model
        ddp.require_forward_param_sync = False  # The end of a forward pass sets it, and not all got there.
        # Only a reduction clears the note of the parameters that accumulated batches used.
        if ddp.find_unused_parameters and not ddp.static_graph:
            trained = (each for each in private(ddp, "_module_parameters") if each.requires_grad)
            with torch.enable_grad():
                anchor = min(trained, key=torch.Tensor.dim).sum()  # Not an embedding, which may be sparse.
                ddp.reducer.prepare_for_backward([anchor])
                anchor.backward()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        is_reduced_now = kwargs["sync_dist"] and kwargs["on_step"] and not kwargs["rank_zero_only"]
        if is_reduced_now and kwargs["sync_dist_group"] is None and isinstance(args[2], torch.Tensor):
            self._go_on()
        return original(*args, **kwargs)

    def _all_gather(
        self, original: Original, tensor: Any, group: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if group in (None, dist.group.WORLD):
            self._go_on()
        return original(tensor, group, *args, **kwargs)

    def _backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if private(self._trainer.strategy.model, "require_backward_grad_sync"):
            self._go_on()
        return original(*args, **kwargs)

    def _end(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._go_on()
        return original(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _go_on(self) -> None:
        if int(self._store.get(self._vote(has_raised=False))):
            reason, is_together = self._compare(None)
            if is_together:
                raise RaisedElsewhere(reason)
            raise FailedElsewhere(
                f"training_step failed on another rank, where {reason}. Its exception says what to mend."
            )

    def _vote(self, *, has_raised: bool) -> str:
        """Return the key that holds the number of ranks that raised, once all have voted."""
        store = self._store
        ranks = self._trainer.world_size
        self._votes += 1
        count, result = f"{self._votes}/count", f"{self._votes}/result"
        raised, arrived = divmod(store.add(count, 1 + has_raised * (ranks + 1)), ranks + 1)
        if arrived == ranks:
            store.set(result, str(raised))
            for key in ("count", "result"):  # Every rank is done with the previous vote.
                store.delete_key(f"{self._votes - 1}/{key}")
        return result

    def _compare(self, reason: str | None) -> tuple[str, bool]:
        """The first rank's reason, and whether all have started as many collectives. NCCL's do not block."""
        self._report(reason, private(dist.group.WORLD, "_get_sequence_number_for_group")())
        keys = [f"{self._votes}/{rank}" for rank in range(self._trainer.world_size)]
        reasons, counts = zip(*(json.loads(self._store.get(key)) for key in keys), strict=True)
        return next(filter(None, reasons)), len(set(counts)) == 1

    def _report(self, reason: str | None, collectives: int) -> None:
        self._store.set(f"{self._votes}/{self._trainer.global_rank}", json.dumps([reason, collectives]))
