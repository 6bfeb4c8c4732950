"""Read hyperparameters back from the files of CSV and TensorBoard loggers."""

from pathlib import Path

import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata


def hparams_yaml(logger):
    return yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text(encoding="utf-8"))


def hparams_tab(logger):
    """The run's row in the HParams tab, through TensorBoard's own reader."""
    events = EventAccumulator(logger.log_dir).Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    row = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in row.items()}
