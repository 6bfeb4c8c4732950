"""Getting hyperparameters to show in each kind of logger."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError
from pytorch_lightning.core.saving import save_hparams_to_yaml

from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.nested import map_leaves
from lightning_kit.core.plain import CUT, flatten, to_plain
from lightning_kit.errors import LightningKitWarning
from lightning_kit.hparams.masked_loggers import AlreadyMasked, Masking, wrapper_of
from lightning_kit.io.storage import local_copy, make_folder
from lightning_kit.trainer.lightning import is_a, private
from lightning_kit.trainer.wrapping import Original, Wrapper

_MLFLOW_KEY_LENGTH = 230  # Of 250: the rest is room for a checksum and a version.
_MLFLOW_VALUE_LENGTH = 6000


class HparamWriter:
    """Plain data on its way to the loggers, as hyperparameters. TensorBoard gets all of it at `finish`.

    Call `mask_loggers` first.
    """

    def __init__(self, loggers: list[Any], key_prefix: str) -> None:
        self.loggers = loggers
        self._key_prefix = key_prefix
        self._sent: dict[str, Any] = {}
        self._entries = [
            _TensorBoardEntry(logger)
            for logger in loggers
            # Fabric's logger keeps no record. A wrapped one is in the care of an earlier writer.
            if is_a(logger, "TensorBoardLogger")
            and hasattr(logger, "hparams")
            and not wrapper_of(logger, _TensorBoardEntry)
        ]

    def send(self, values: Mapping[str, Any]) -> None:
        values = {f"{self._key_prefix}{name}": value for name, value in values.items()}
        self._sent |= values
        for logger in self.loggers:
            with _tolerating(logger, values):
                if is_a(logger, "WandbLogger"):
                    logger.log_hyperparams(AlreadyMasked(map_leaves(values, str, _not_an_artifact)))
                elif is_a(logger, "MLFlowLogger"):
                    _send_to_mlflow(logger, values)
                elif is_a(logger, "CSVLogger", "TensorBoardLogger"):
                    logger.log_hyperparams(AlreadyMasked(map_leaves(values, str, _writable)))
                    if is_a(logger, "CSVLogger"):
                        logger.save()  # An older one writes hparams.yaml only here.
                else:
                    logger.log_hyperparams(AlreadyMasked(values))

    def finish(self, own: Mapping[str, Any] | None = None) -> None:
        """`own` are the module's hyperparameters, if Lightning is going to log them too late."""
        for entry in self._entries:
            entry.write(map_leaves(self._sent, str, _writable), own or {})


@contextmanager
def _tolerating(logger: Any, values: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except LightningKitWarning:  # Raised under `-W error`.
        raise
    except Exception as error:
        warn(
            f"{type(logger).__name__} did not take {first_names(values)}: {error!r}. The run goes on. "
            "Check that logger's set-up."
        )


class _TensorBoardEntry(Wrapper):
    """A run's row in the HParams tab. The tab shows only the first call, so calls are gathered into one.

    From creation until `write`, this takes the logger's `log_hyperparams` calls, whoever makes them.
    """

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self._masking = wrapper_of(logger, Masking)
        self._others: dict[str, Any] = {}
        self._metrics: dict[str, Any] = {}
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        self._file = os.path.join(logger.log_dir, logger.NAME_HPARAMS_FILE)
        self._shown = dict(logger.hparams)
        with suppress(Exception), local_copy(self._file) as earlier_process:
            self._shown.update(cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(earlier_process))))
        super().__init__(logger, "log_hyperparams", self._collect)

    def _collect(self, _: Original, params: Any, metrics: Any = None, *args: Any, **kwargs: Any) -> None:
        self._args = args or self._args
        self._kwargs = self._kwargs | kwargs
        self._others.update(params if isinstance(params, Mapping) else vars(params) if params else {})
        if metrics is not None:
            self._metrics.update(metrics if isinstance(metrics, dict) else {"hp_metric": metrics})

    def write(self, values: dict[str, Any], own: Mapping[str, Any]) -> None:
        logger = self.logger
        self.remove()
        with _tolerating(logger, values):
            params = AlreadyMasked({**self._masking.masked({**own, **self._others}), **values})
            logger.log_hyperparams(params, self._metrics or None, *self._args, **self._kwargs)
            make_folder(logger.log_dir)
            _save_yaml(self._file, logger.hparams)  # The logger itself never updates this file.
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


def _save_yaml(file: str, hparams: Any) -> None:
    try:
        save_hparams_to_yaml(file, hparams)
    except Exception:  # OmegaConf fails on some of a module's own, such as a Hugging Face config.
        save_hparams_to_yaml(file, map_leaves(to_plain(hparams), str, _writable))


def _send_to_mlflow(logger: Any, values: dict[str, Any]) -> None:
    """Go round `log_hyperparams`, which cuts values at 250 characters and raises on a changed one."""
    from mlflow.entities import Param

    stored = logger.experiment.get_run(logger.run_id).data.params
    leaves = flatten(values, "/")
    params: dict[str, str] = {}
    taken = set(leaves)
    for key, value in leaves.items():
        name = "/".join(re.sub(r"[^\w.\- ]|^\.*$", "_", word) for word in key.split("/"))
        if len(name) > _MLFLOW_KEY_LENGTH or (name != key and name in taken):
            name = f"{name[:_MLFLOW_KEY_LENGTH]}_{zlib.crc32(key.encode()):08x}"
        taken.add(name)
        text = str(value)
        if len(text) > _MLFLOW_VALUE_LENGTH:
            warn(
                f"MLflow keeps only the first {_MLFLOW_VALUE_LENGTH} characters of {key}. "
                "Keep large data out of the config."
            )
            text = text[: _MLFLOW_VALUE_LENGTH - len(CUT)] + CUT
        latest = None
        free = name
        version = 1
        while free in stored:
            latest = stored[free]
            version += 1
            free = f"{name} v{version}"
        if text != latest:
            params[free] = text
    logger.experiment.log_batch(logger.run_id, params=[Param(*pair) for pair in params.items()])


def _not_an_artifact(_: str, text: str) -> Any:
    """W&B raises on a nested artifact address and fetches a top-level one, but leaves one in a list alone."""
    return [text] if text.startswith("wandb-artifact://") else text


def _writable(_: str, text: str) -> str:
    """hparams.yaml is written through OmegaConf, which raises on a `${` that is no interpolation."""
    try:
        if "${" in text:
            OmegaConf.create([text])
    except GrammarParseError:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return text
