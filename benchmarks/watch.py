"""What watching adds to a step, beside wandb.watch. Both send to a real offline W&B run.

Only the watchers' own hooks are timed, on gradients that are already in place. One read is a `sum` of each.
"""

import logging
import os
import sys
import tempfile
import warnings
from unittest import mock

import pytorch_lightning as pl
import torch
import wandb
from common import gpt2, options, seconds, small_tensors, table
from pytorch_lightning.loggers import CSVLogger, WandbLogger
from torch.optim import SGD

from lightning_kit import WatchCallback

REPEATS = 1000


class Foreign(torch.optim.Optimizer):
    """Not one of torch's, so the watcher looks whether its step changes the gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        return closure and closure()


class Bench(pl.LightningModule):
    """Runs `measure` inside a real fit, in place of training."""

    def __init__(self, net, measure, optimizer):
        super().__init__()
        self.net = net
        self.measure = measure
        self.optimizer_class = optimizer

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters())

    def training_step(self, batch):
        raise NotImplementedError

    def on_train_batch_start(self, batch, batch_idx):
        for parameter in self.parameters():
            parameter.grad = torch.randn_like(parameter) * 1e-3
        self.result = self.measure(self)
        return -1


def within_fit(net, measure, callbacks, logger, device, optimizer=Foreign):
    module = Bench(net, measure, optimizer)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(
        accelerator=device.type, devices=1, max_epochs=1, callbacks=callbacks, logger=logger, **quiet
    )
    with mock.patch.object(sys.modules[SGD.__module__], "sgd"):  # The update itself is not timed.
        trainer.fit(module, [0])
    return module.result


def steps(callback, module, count=1):
    """A job that calls the hooks of `count` steps, as the Trainer does."""
    trainer, loss = module.trainer, torch.zeros(())
    optimizer = trainer.optimizers[0]

    def job():
        for _ in range(count):
            callback.on_train_batch_start(trainer, module, None, 0)
            callback.on_before_backward(trainer, module, loss)
            callback.on_before_optimizer_step(trainer, module, optimizer)
            optimizer.step()
            callback.on_train_batch_end(trainer, module, None, None, 0)

    return job


def beside_wandb(net, log, optimizer, device, folder):
    ours = WatchCallback(log, log_freq=1)

    def measure(module):
        wandb.watch(net, log=log, log_freq=1)

        def theirs():
            for hook in net._forward_hooks.values():
                hook(net, (), None)
            for parameter in net.parameters():
                for hook in (parameter._backward_hooks or {}).values():
                    hook(parameter.grad)
            wandb.log({})

        gradients, logger = [each.grad for each in net.parameters()], module.logger
        with mock.patch.object(logger, "log_metrics", wraps=logger.log_metrics) as log_metrics:
            steps(ours, module)()
        row = log_metrics.call_args.args[0]
        jobs = {"ours": steps(ours, module), "theirs": theirs, "row": lambda: logger.log_metrics(row)}
        # W&B's own process goes on with a row after `log` returns, and would slow down the next job.
        return seconds({**jobs, "read": lambda: [each.sum() for each in gradients]}, rounds=7, pause=1)

    times = within_fit(net, measure, [ours], WandbLogger(save_dir=folder, offline=True), device, optimizer)
    wandb.finish()
    return (
        f"{times['ours'] * 1e3:.0f} ms",
        f"{times['row'] * 1e3:.0f} ms",
        f"{times['ours'] / times['read']:.1f}x",
        f"{times['theirs'] * 1e3:.0f} ms",
        f"{times['theirs'] / times['ours']:.1f}x",
    )


def unwatched(net, device, folder):
    callback = WatchCallback("all", log_freq=10**9)

    def cost(callback):
        def measure(module):
            return seconds({"steps": steps(callback, module, REPEATS)})["steps"]

        return within_fit(net, measure, [callback], CSVLogger(folder), device) / REPEATS

    # In a fit of its own, as a watcher sees every optimizer's step.
    return cost(callback) - cost(pl.Callback())


def main():
    device = options(__doc__).device
    os.environ.update(WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    models = {"GPT-2": gpt2, "2,000 small tensors": small_tensors}
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            (name, log, optimizer.__name__, *beside_wandb(build(), log, optimizer, device, folder))
            for name, build in models.items()
            for log, optimizer in (("gradients", SGD), ("all", SGD), ("gradients", Foreign))
        ]
        ours = ("WatchCallback", "Of it in W&B's `log`", "Of one read of the gradients")
        table(("Watched step", "log", "Optimizer", *ours, "wandb.watch", "Cheaper by"), rows)
        rows = [
            (name, f"{unwatched(build(), device, folder) * 1e6:,.0f} µs") for name, build in models.items()
        ]
        table(("Unwatched step", "Cost"), rows)


if __name__ == "__main__":
    main()
