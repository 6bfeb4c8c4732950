"""Masking what others send to a logger, such as the module's hyperparameters, which Lightning logs."""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

from lightning_kit.core.rng import isolated_rng
from lightning_kit.hparams.secrets import Secrets
from lightning_kit.trainer.wrapping import Original, Wrapper


class AlreadyMasked(dict[str, Any]):
    """The kit's own values. Their provenance is to stay whole, whatever else repeats a part of it."""


class Masking(Wrapper):
    def __init__(self, logger: Any, secrets: Secrets) -> None:
        super().__init__(logger, "log_hyperparams", self._log)
        self.secrets = secrets

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned rank does the logging. It is sent the secrets through a pipe; no other copy gets them.
        if get_spawning_popen() and not self._was_own:
            return Masking, (self._owner, self.secrets)
        return super().__reduce__()

    def _log(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (self.masked(args[0]), *args[1:])
        elif "params" in kwargs:
            kwargs["params"] = self.masked(kwargs["params"])
        return original(*args, **kwargs)

    def masked(self, params: Any) -> Any:
        if isinstance(params, AlreadyMasked):
            return dict(params)
        settings = vars(params) if isinstance(params, Namespace) else params
        if not isinstance(settings, Mapping):
            return params
        with isolated_rng():  # A resolver may draw random numbers.
            masked = self.secrets.mask_sparingly(settings)
        return params if masked is settings else masked


def mask_loggers(loggers: Iterable[Any], secrets: Secrets) -> list[Wrapper]:
    """From now on, mask each logger's `log_hyperparams`. Returns the wrappers that this took."""
    added: list[Wrapper] = []
    for logger in loggers:
        if earlier := wrapper_of(logger, Masking):
            earlier.secrets.include(secrets)
        else:
            added.append(Masking(logger, secrets))
    return added


def wrapper_of(logger: Any, kind: type[Wrapper]) -> Any:
    """The wrapper of this kind around `log_hyperparams`, or None."""
    method = logger.log_hyperparams
    while method is not None and not isinstance(method, kind):
        method = getattr(method, "__wrapped__", None)
    return method
