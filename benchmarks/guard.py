"""What checking the gradients adds to a step, beside one read of them and beside torch's own total norm.

Only the callbacks' own work is timed, on gradients that are already in place.
"""

import logging
import warnings

import pytorch_lightning as pl
import torch
from common import gpt2, options, seconds, small_tensors, table
from watch import within_fit

from lightning_kit import DivergenceGuard, WatchCallback


def cost(net, callback, device):
    """The seconds of a step with the callback, of one read, and of `get_total_norm`, taken in turns."""

    def measure(module):
        trainer, loss = module.trainer, torch.zeros((), device=device)
        strategy, optimizer = trainer.strategy, trainer.optimizers[0]
        gradients = [parameter.grad for parameter in module.parameters()]
        module.training_step, module.backward = lambda batch: loss, lambda loss: None

        def step():
            callback.on_train_batch_start(trainer, module, None, 0)
            strategy.optimizer_step(
                optimizer, lambda: strategy.backward(strategy.training_step([]), optimizer)
            )
            callback.on_train_batch_end(trainer, module, None, None, 0)

        jobs = {"step": step, "read": lambda: [each.sum() for each in gradients]}
        return seconds({**jobs, "torch": lambda: torch.nn.utils.get_total_norm(gradients).item()}, rounds=31)

    return within_fit(net, measure, [callback], False, device)


def main():
    device = options(__doc__).device
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    checks = {
        "DivergenceGuard(spike_sigmas=6)": lambda: DivergenceGuard(spike_sigmas=6),
        'WatchCallback(on_nonfinite="raise")': lambda: WatchCallback(None, on_nonfinite="raise"),
    }
    rows = []
    for name, build in (("GPT-2", gpt2), ("2,000 small tensors", small_tensors)):
        idle = cost(build(), pl.Callback(), device)["step"]
        for label, make in checks.items():
            times = cost(build(), make(), device)
            own = times["step"] - idle
            ratios = (f"{own / times[peer]:.2f}x" for peer in ("read", "torch"))
            rows.append((name, f"`{label}`", f"{own * 1e3:.1f} ms", *ratios))
    table(("Checked step", "Callback", "Cost", "Of one read", "Of `get_total_norm`"), rows)


if __name__ == "__main__":
    main()
