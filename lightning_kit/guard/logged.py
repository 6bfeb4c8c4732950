"""A copy of what `self.log` has gathered: the epoch's running sums, and the values that callbacks monitor."""

from typing import TYPE_CHECKING

from lightning_kit.trainer.lightning import private

if TYPE_CHECKING:
    import pytorch_lightning as pl

RESULTS = "fit_loop.epoch_loop._results"
_LATEST = {"callback": "_callback_metrics", "log": "_logged_metrics", "pbar": "_progress_bar_metrics"}


class LoggedValues:
    """Lightning replaces these tensors and never writes to them, so references are enough."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._results = private(trainer, RESULTS)
        self._entries = {key: vars(entry).copy() for key, entry in self._results.items()}
        tables = {kind: private(trainer, f"_logger_connector.{name}") for kind, name in _LATEST.items()}
        self._tables = {kind: (table, table.copy()) for kind, table in tables.items()}

    def restore(self, *, for_hooks: bool) -> None:
        """All ranks must call it: they reduce the entries at the epoch's end, in their order.

        The batch's hooks may read any key that the step logged, so one with no earlier value stays for them.
        """
        latest = self._results.metrics(on_step=True)
        for kind, (table, before) in self._tables.items():
            table.update(latest[kind])
            if not for_hooks:
                table.clear()
            table.update(before)
        for key in self._results.keys() - self._entries.keys():
            del self._results[key]
        for key, before in self._entries.items():
            entry = vars(self._results[key])
            if entry["_forward_cache"] is not before["_forward_cache"]:
                before["_forward_cache"] = None  # Or the loggers would get the previous step's value again.
            entry.update(before)
