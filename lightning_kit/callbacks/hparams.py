"""Log a run's config to every logger, keep it in checkpoints, and say what changed on a resume."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import pytorch_lightning as pl

from lightning_kit.core.arguments import checked, patterns
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.plain import to_plain
from lightning_kit.core.rng import isolated_rng
from lightning_kit.hparams.changes import describe_changes, optimizer_settings, undone_settings
from lightning_kit.hparams.config import by_attributes, lightning_cli_config
from lightning_kit.hparams.log import check_names, count_parameters, unbuilt_parameters
from lightning_kit.hparams.masked_loggers import mask_loggers
from lightning_kit.hparams.provenance import describe_provenance, hydra_job_config
from lightning_kit.hparams.secrets import Fingerprints, Secrets
from lightning_kit.hparams.writer import HparamWriter
from lightning_kit.pipeline.roles import CheckpointSection
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.callback import PlainPickle
from lightning_kit.trainer.lightning import among, refuse_duplicate
from lightning_kit.trainer.log import KitLogger
from lightning_kit.trainer.wrapping import Wrapper

log = KitLogger(__name__)

# A test after a fit must not replace what the fit logged, though its callback may be a new instance.
_loggers_of_fits: WeakSet[Any] = WeakSet()


class HparamLogger(PlainPickle, CheckpointSection):
    """Send the config, the parameter counts and the run's provenance to every logger, with secrets masked.

    The config is also stored in each checkpoint. A resume prints the keys that changed, and warns where the
    restored optimizer or scheduler overrides a newly configured setting.

    Args:
        config: Any mapping, record or object with attributes. By default, the config of the running Hydra
            job, with the job's own changes, or else that of the LightningCLI that built the Trainer.
        key_prefix: What stands before each key, to keep it apart from the module's own hyperparameters.
        extras: More values to log: `{"fold": 3}` is logged as `_fold`.
        extra_secret_keys: Words ("patient"), dotted keys ("db.host") or glob patterns to mask as well.

    | Key | Value |
    |---|---|
    | `_config` | The resolved config |
    | `_num_params/total`, `/trainable`, `/non_trainable` | Counts. A tied weight counts once. |
    | `_datamodule` | The datamodule's `hparams`, unless `logger=False` or `enable_autolog_hparams=False` |
    | `_origin` | `command`; `hydra` with `overrides` and `choices`; `git` with `commit` and `dirty` |

    **Secrets** become three asterisks in the config, and in all that a logger's `log_hyperparams` gets during
    the run, the module's own hyperparameters included. The rule masks:

    - All beneath a key such as `password`, `secret`, `credentials`, `auth`, `api_key`, `access_key`,
      `private_key`, `wandb_key`, `token` or `hf_token`, in any spelling, also on the command line. Any other
      `*_token` or `*_key` is masked if its value looks random. `tokenizer` and `max_tokens` are left alone,
      and so is a key whose last word only describes a secret, such as `password_file`, `secret_name` or
      `api_key_env`.
    - A URL's password or token, and its parameters that are named like a secret or have 16 characters or
      more.
    - Within a text: `password=...`, `Bearer ...`, private keys, and tokens with a known prefix such as `hf_`.
    - Any copy of a secret of 8 characters or more. An unpickled callback knows these only in the process that
      pickled it, and in the ranks which that one spawns.

    An interpolation that could bring in a secret stays as written. `${oc.env:NAME}` resolves only if the name
    looks innocent and the value is a number, a boolean, a path or a URL. Text from a resolver of your own
    stays unresolved. Since `hparams.yaml` may be masked, build a module again from its checkpoint. That keeps
    the hyperparameters unmasked, and so do its means, imports and exports in Lightning's format.
    `ModelCheckpoint` also stores its paths there, with any credentials of a URL.

    **Plain data.** Records, mappings and what has `to_dict` or `as_dict` become dicts, and other objects
    within the config their class's name. An array of over 100 elements becomes its shape. `<cut>` replaces a
    cycle, and whatever lies past 20 levels, 1,000 entries in one container, 10,000 characters in one text, or
    10,000 values in all.

    **Counts and provenance.** bitsandbytes' 4-bit weights count in full, and other packed weights as they are
    stored. `dirty` means that a tracked file has changed. The repository is the script's, or else the working
    folder's.

    **Loggers.** Only rank zero logs, and a logger that fails gives a warning. W&B's `run.config.keys()` hides
    keys that start with `_`, but `run.config["_config"]` works. MLflow gets parameters such as
    `_config/optimizer/lr`, cut at 6,000 characters, and a value that changes on a resume gets the suffix
    ` v2`.
    """

    section = "config"
    _not_pickled = ("_writer", "_maskings")
    _maskings: Sequence[Wrapper] = ()
    _writer: HparamWriter | None = None  # It waits for the first batch, when the model is complete.

    @checked
    def __init__(
        self,
        config: Any = None,
        *,
        key_prefix: str = "_",
        extras: Mapping[str, Any] | None = None,
        extra_secret_keys: str | Iterable[str] | None = (),
    ) -> None:
        self.config = config
        self.key_prefix = key_prefix
        self.extras = {} if extras is None else extras
        self.extra_secret_keys = patterns("extra_secret_keys", extra_secret_keys) or ()
        check_names(self.key_prefix, self.extras)
        self._pickled: tuple[Fingerprints, dict[str, Any]] | None = None
        self._values: dict[str, Any] = {}
        self._optimizers: dict[str, Any] = {}
        self._saved: Mapping[str, Any] | None = None  # Until the optimizers are restored.
        self._has_begun = False

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process has neither the Hydra job nor its resolvers, so it is sent the finished values.
        secrets, values = self._collect()
        pickled = (secrets.fingerprints(), values)
        return {**super().__getstate__(), "config": None, "extras": {}, "_pickled": pickled}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        refuse_duplicate(trainer, HparamLogger, "Give the other's values to it as `extras`.")
        super().setup(trainer, pl_module, stage)
        datamodule = _logged_hparams(trainer, trainer.datamodule)  # type: ignore[attr-defined]
        secrets, self._values = self._collect(_logged_hparams(trainer, pl_module), datamodule)
        self._maskings = mask_loggers(trainer.loggers, secrets)
        self._saved = None
        self._has_begun = False
        loggers = [each for each in trainer.loggers if stage == "fit" or each not in _loggers_of_fits]
        if not (loggers and trainer.is_global_zero):
            return
        if stage == "fit":
            _loggers_of_fits.update(loggers)
        self._writer = HparamWriter(loggers, self.key_prefix)
        self._writer.send({**self._values, **secrets.mask({"datamodule": datamodule} if datamodule else {})})
        if among(loggers, "WandbLogger") and secrets.mask_arguments(sys.argv) != sys.argv:
            warn(
                "The command line holds a secret. It is masked here, but W&B records the command line "
                "by itself. Pass secrets in environment variables, as in ${oc.env:NAME}."
            )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._optimizers = _optimizer_settings(trainer)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if trainer.sanity_checking:
            return
        if self._saved is not None:
            first = self._saved.get("optimizers") or None
            self._saved = None
            self._check_optimizers(trainer, first)
        # Lazy layers get one batch in which to take shape.
        if self._writer and (self._has_begun or not unbuilt_parameters(trainer.lightning_module)):
            self._finish(trainer, count=True)
        self._has_begun = True

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end(trainer, count=True)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: Any) -> None:
        self._end(trainer, count=False)  # The model may be half built.

    def describe(self, trainer: pl.Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        values = self._values or self._collect()[1]  # The parent of a spawned fit runs no `setup`.
        section = {"config": values.get("config"), "origin": values["origin"], "optimizers": self._optimizers}
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        if getattr(datamodule, "hparams", None) and not _logged_hparams(trainer, datamodule):
            section["unlogged_datamodule"] = True  # For `ls` and `diff`.
        return section

    def review(self, trainer: pl.Trainer, saved: Any, checkpoint: dict[str, Any], path: str) -> None:
        if trainer.state.fn != "fit" or self._has_begun:  # A later load is a tuner's.
            return
        self._saved = saved or {}
        old, new = self._saved.get("config"), self._values.get("config")
        if old is not None and new is not None:
            # The file may have been written with fewer `extra_secret_keys`.
            old = Secrets(self.extra_secret_keys).mask({"config": old})["config"]
            if changes := describe_changes(old, new):
                log.info("\n  ".join([f"The config has changed since {path}:", *changes]))

    def _collect(self, *beside: Mapping[str, Any]) -> tuple[Secrets, dict[str, Any]]:
        """`beside` are the other settings in the same log, whose secrets the config may repeat."""
        secrets = Secrets(self.extra_secret_keys)
        with isolated_rng():
            for settings in beside:
                secrets.learn(settings)
        if self._pickled:
            # The numbers in an older pickle are plain checksums, which must not travel on.
            secrets.inherited = {each for each in self._pickled[0] if isinstance(each[1], str)}
            return secrets, self._pickled[1]
        config = hydra_job_config() if self.config is None else by_attributes(self.config)
        if config is None:
            config = lightning_cli_config(self)
        with isolated_rng():  # A resolver may draw random numbers.
            secrets.mask_arguments(sys.argv)  # Its secrets may stand in the config under other names.
            values = secrets.mask({**({} if config is None else {"config": config}), **self.extras})
        return secrets, {**values, "origin": to_plain(describe_provenance(secrets))}

    def _check_optimizers(self, trainer: pl.Trainer, first: Any) -> None:
        configured = self._optimizers
        restored = _optimizer_settings(trainer)
        if lost := undone_settings(configured, restored, first):
            # The next checkpoint must not claim that the new settings were in force.
            self._optimizers = {**configured, **{name: (first or restored)[name] for name in lost}}
            lines = [f"{name} is {restored[name]}, not {configured[name]}" for name in lost]
            warn(
                f"The checkpoint's optimizer state overrides new settings: {first_names(lines, 5)}. "
                "To train with them, start a new fit after load_weights(module, path)."
            )

    def _end(self, trainer: pl.Trainer, *, count: bool) -> None:
        maskings = self._maskings
        self._maskings = ()
        try:
            self._finish(trainer, count=count)
        finally:
            for each in maskings:
                each.remove()

    def _finish(self, trainer: pl.Trainer, *, count: bool) -> None:
        writer = self._writer
        self._writer = None
        if writer is None:
            return
        if count and trainer_backend(trainer).hides_sizes:
            warn(
                f"Parameter counts are not logged: {type(trainer.strategy).__name__} hides the true sizes. "
                "Training is unaffected. FSDPStrategy shows them with use_orig_params=True."
            )
        elif count:
            writer.send(count_parameters(trainer.lightning_module))
        writer.finish()


def _logged_hparams(trainer: pl.Trainer, owner: Any) -> Any:
    """A module's or a datamodule's hyperparameters, unless the user keeps them out of the logs."""
    is_logged = getattr(owner, "_log_hyperparams", False) and getattr(trainer, "enable_autolog_hparams", True)
    return owner.hparams if is_logged else {}


def _optimizer_settings(trainer: pl.Trainer) -> dict[str, Any]:
    return optimizer_settings(trainer.optimizers, [c.scheduler for c in trainer.lr_scheduler_configs])
