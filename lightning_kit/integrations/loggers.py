"""Getting hyperparameters to show in each kind of logger, and closing loggers."""

import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError
from pytorch_lightning.core.saving import save_hparams_to_yaml

from lightning_kit.core.arguments import checked, choice
from lightning_kit.core.log import first_names, warn
from lightning_kit.core.plain import CUT, flatten
from lightning_kit.errors import ConfigError, LightningKitWarning
from lightning_kit.files.storage import local_copy, make_folder
from lightning_kit.integrations.lightning import is_a, private

_MLFLOW_KEY_LENGTH = 230  # Of 250: the rest is room for a checksum and a version.
_MLFLOW_VALUE_LENGTH = 6000


@checked
def close_loggers(loggers: Any = None, *, status: str = "success") -> None:
    """Finalise loggers and finish the W&B run, so that the next job in this process gets its own.

    Args:
        loggers: One logger or several, such as `trainer.loggers`. An open W&B run is finished in any case.
        status: "success" or "failed".
    """
    exit_code = int(choice("status", status, ("success", "failed")) == "failed")
    several = as_list(loggers)
    # `logger.experiment` would start a run that has not begun.
    runs = [private(logger, "_experiment") for logger in several if is_a(logger, "WandbLogger")]
    runs.append(getattr(sys.modules.get("wandb"), "run", None))
    with ExitStack() as closing:  # One logger's failure must not leave the others open.
        for run in {id(run): run for run in runs if run is not None}.values():
            closing.callback(run.finish, exit_code=exit_code)
        for logger in several:
            closing.callback(logger.finalize, status)


def as_list(loggers: Any) -> list[Any]:
    """Read one logger, several or none."""
    if hasattr(loggers, "log_hyperparams"):
        return [loggers]
    several = loggers.values() if isinstance(loggers, Mapping) else loggers or ()
    found = [logger for logger in (several if isinstance(several, Iterable) else [several]) if logger]
    for logger in found:
        if not hasattr(logger, "log_hyperparams"):
            raise ConfigError(
                f"Expected a Lightning logger, not a {type(logger).__name__}. Pass trainer.loggers."
            )
    return found


def send(logger: Any, values: dict[str, Any], own: Mapping[str, Any] | None = None) -> None:
    """Log plain data as hyperparameters. `own` are the module's, for a logger that takes one call only."""
    with _tolerating(logger, values):
        if is_a(logger, "WandbLogger"):
            logger.log_hyperparams(_map_texts(values, _not_an_artifact))
        elif is_a(logger, "MLFlowLogger"):
            _send_to_mlflow(logger, values)
        elif is_a(logger, "CSVLogger") or (is_tensorboard(logger) and "log_hyperparams" in vars(logger)):
            # The latter is a TensorBoard whose entry is being gathered already.
            logger.log_hyperparams(_map_texts(values, _writable))
        elif is_tensorboard(logger):
            entry = TensorBoardEntry(logger)
            entry.collect(own or {})
            entry.values.update(values)
            entry.write()
        else:
            logger.log_hyperparams(values)


@contextmanager
def _tolerating(logger: Any, values: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except LightningKitWarning:  # Raised under `-W error`.
        raise
    except Exception as error:
        warn(f"{type(logger).__name__} did not take {first_names(values)}: {error!r}. The run goes on.")


def is_tensorboard(logger: Any) -> bool:
    return is_a(logger, "TensorBoardLogger") and hasattr(logger, "hparams")  # Fabric's keeps no record.


class TensorBoardEntry:
    """A run's row in the HParams tab. The tab shows only the first call, so calls are gathered into one.

    From creation until `write`, this takes the logger's `log_hyperparams` calls, whoever makes them.
    """

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.values: dict[str, Any] = {}
        self._others: dict[str, Any] = {}
        self._metrics: dict[str, Any] = {}
        self._file = os.path.join(logger.log_dir, logger.NAME_HPARAMS_FILE)
        self._shown = dict(logger.hparams)
        with suppress(Exception), local_copy(self._file) as earlier_process:
            self._shown.update(cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(earlier_process))))
        logger.log_hyperparams = self.collect

    def collect(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        self._others.update(params if isinstance(params, Mapping) else vars(params) if params else {})
        if metrics is not None:
            self._metrics.update(metrics if isinstance(metrics, dict) else {"hp_metric": metrics})

    def write(self) -> None:
        logger, values = self.logger, _map_texts(self.values, _writable)
        vars(logger).pop("log_hyperparams", None)
        with _tolerating(logger, values):
            logger.log_hyperparams({**self._others, **values}, self._metrics or None)
            make_folder(logger.log_dir)
            save_hparams_to_yaml(self._file, logger.hparams)  # The logger itself never updates this file.
        if not self._metrics and not private(logger, "_default_hp_metric"):
            warn(
                "TensorBoard's HParams tab shows nothing without a metric. Pass default_hp_metric=True, or "
                f"call logger.log_hyperparams(params, metrics) in on_train_start. See {self._file}."
            )
        elif self._shown:
            shown = flatten({key: self._shown[key] for key in values if key in self._shown}, "/")
            if late := [k for k, v in flatten(values, "/").items() if str(shown.get(k, CUT)) != str(v)]:
                warn(
                    "TensorBoard's HParams tab keeps only the first call made in a folder, so it "
                    f"drops {first_names(late)}. They are in {self._file}. Use a new version."
                )


def _send_to_mlflow(logger: Any, values: dict[str, Any]) -> None:
    """Go round `log_hyperparams`, which cuts values at 250 characters and raises on a changed one."""
    from mlflow.entities import Param

    stored = logger.experiment.get_run(logger.run_id).data.params
    leaves = flatten(values, "/")
    params: dict[str, str] = {}
    taken = set(leaves)
    for key, value in leaves.items():
        name = "/".join(re.sub(r"[^\w.\- ]|^\.*$", "_", part) for part in key.split("/"))
        if len(name) > _MLFLOW_KEY_LENGTH or (name != key and name in taken):
            name = f"{name[:_MLFLOW_KEY_LENGTH]}_{zlib.crc32(key.encode()):08x}"
        taken.add(name)
        text = str(value)
        if len(text) > _MLFLOW_VALUE_LENGTH:
            warn(f"MLflow keeps only the first {_MLFLOW_VALUE_LENGTH} characters of {key}.")
            text = text[: _MLFLOW_VALUE_LENGTH - len(CUT)] + CUT
        latest, free, version = None, name, 1
        while free in stored:
            latest, version = stored[free], version + 1
            free = f"{name} v{version}"
        if text != latest:
            params[free] = text
    logger.experiment.log_batch(logger.run_id, params=[Param(*pair) for pair in params.items()])


def _map_texts(plain: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(plain, dict):
        return {key: _map_texts(child, change) for key, child in plain.items()}
    if isinstance(plain, list):
        return [_map_texts(child, change) for child in plain]
    return change(plain) if isinstance(plain, str) else plain


def _not_an_artifact(text: str) -> Any:
    """W&B raises on a nested artifact address and fetches a top-level one, but leaves one in a list alone."""
    return [text] if text.startswith("wandb-artifact://") else text


def _writable(text: str) -> str:
    """hparams.yaml is written through OmegaConf, which raises on a `${` that is no interpolation."""
    try:
        if "${" in text:
            OmegaConf.create([text])
    except GrammarParseError:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return text
