"""The whole job: the LoRA experiment of examples/train.py with no callbacks, the kit, and the stock stack.

Each way has a process of its own, and the same model, data, validation and loggers (CSV, and W&B offline).
The kit and the stock stack also average, watch and save at the same steps. "Fit" is `trainer.fit` and the
closing of the loggers; "whole" adds the imports and the loading of the model and the text. The second run
with no callbacks shows the noise that is left.

With `--full` every weight trains, the kit has its guard in place of `ExactResume`, and the runs without
callbacks keep Lightning's `ModelCheckpoint`, as files of that size take their time whoever writes them.
`--background` gives `AsyncCheckpointIO` to the kit and to those runs, and leaves out the stock stack.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hydra
import pytorch_lightning as pl
import torch
from common import resident_memory, table
from hydra.utils import instantiate
from pytorch_lightning.callbacks import EMAWeightAveraging
from pytorch_lightning.loggers import WandbLogger

from lightning_kit import build_trainer, close_loggers

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
WAYS = ("No callbacks", "No callbacks again", "The kit", "Stock stack")
TURN_SECONDS = 0.5
STOCK_DECAY = 0.9  # about where the default warm-up stands after these 70 steps
FULL = (
    "optimizer.lr=5e-5",
    "~callbacks.exact_resume",
    "+callbacks.guard={_target_:lightning_kit.DivergenceGuard}",
)
BACKGROUND = "+trainer.plugins=[{_target_:pytorch_lightning.plugins.AsyncCheckpointIO}]"


def trainer_for(way, config, model):
    if way == "The kit":
        return build_trainer(config)
    sections, ours = {"trainer": config.trainer, "logger": config.logger}, config.callbacks
    if way.startswith("No callbacks"):
        if config.full:
            return build_trainer({**sections, "callbacks": [ours.best, ours.last]})
        return build_trainer({**sections, "trainer": {**config.trainer, "enable_checkpointing": False}})
    trainer = build_trainer(
        {**sections, "callbacks": [EMAWeightAveraging(decay=STOCK_DECAY), ours.best, ours.last]}
    )
    (wandb,) = (logger for logger in trainer.loggers if isinstance(logger, WandbLogger))
    # Without the graph, which the kit's defaults leave out too.
    wandb.watch(model, log=ours.watch.log, log_freq=ours.watch.log_freq, log_graph=False)
    return trainer


@hydra.main(config_path=str(EXAMPLES / "conf"), config_name="train", version_base="1.3")
def run_one_way(config):
    pl.seed_everything(config.seed, verbose=False)
    data = instantiate(config.data)
    training = {"optimizer": config.optimizer, "scheduler": config.scheduler}
    model = instantiate(config.model, **training, _recursive_=False, _convert_="all")
    if config.full:
        model.net = model.net.unload().requires_grad_(True)
    start = time.monotonic()
    trainer = trainer_for(config.way, config, model)
    trainer.fit(model, data)
    close_loggers(trainer.loggers)
    device = trainer.strategy.root_device
    result = {
        "fit": (start, time.monotonic()),
        "host": resident_memory("VmHWM"),
        "device": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0,
        "saved": sum(path.stat().st_size for path in Path().rglob("checkpoints/*")),
        "loss": trainer.callback_metrics["val/loss"].item(),
    }
    Path("result.json").write_text(json.dumps(result))


def measure(ways, overrides, root):
    """Run all ways in turns. A shared machine's speed drifts by more than the kit costs."""
    running = {}
    results = {}
    turns = {way: [] for way in ways}
    try:
        while len(results) < len(ways):
            for way in (each for each in ways if each not in results):
                folder, start = Path(root, way), time.monotonic()
                if way not in running:
                    running[way] = launch(way, overrides, folder)
                os.killpg(running[way].pid, signal.SIGCONT)
                try:
                    failed = running[way].wait(TURN_SECONDS)
                except subprocess.TimeoutExpired:
                    os.killpg(running[way].pid, signal.SIGSTOP)
                else:
                    if failed:
                        raise SystemExit(f"{way} failed:\n{(folder / 'output.txt').read_text()}")
                    results[way] = json.loads((folder / "result.json").read_text())
                turns[way].append((start, time.monotonic()))
    finally:
        for process in running.values():
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)

    def seconds(way, first=0, last=math.inf):
        return sum(max(0, min(end, last) - max(start, first)) for start, end in turns[way])

    return {
        way: {**results[way], "whole": seconds(way), "fit": seconds(way, *results[way]["fit"])}
        for way in ways
    }


def launch(way, overrides, folder):
    folder.mkdir()
    with (folder / "output.txt").open("w") as output:
        return subprocess.Popen(
            [sys.executable, Path(__file__).resolve(), f"+way={way}", "experiment=lora", *overrides],
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "2"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def compare():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--random-weights", action="store_true", help="distilgpt2's shapes, with no download")
    parser.add_argument("--full", action="store_true", help="train every weight, in place of LoRA")
    parser.add_argument("--background", action="store_true", help="save with AsyncCheckpointIO")
    parser.add_argument("overrides", nargs="*", help="for the experiment, such as trainer.max_steps=700")
    options = parser.parse_args()
    device = options.device
    overrides = [f"trainer.accelerator={device.type}", "+trainer.enable_progress_bar=false"]
    overrides += [f"+full={options.full}", *(FULL if options.full else ())]
    ways = WAYS
    if options.background:
        ways = WAYS[:-1]
        overrides.append(BACKGROUND)
    if device.index is not None:
        overrides.append(f"trainer.devices=[{device.index}]")

    with tempfile.TemporaryDirectory() as root:
        model = Path(root, "model")
        if options.random_weights:
            from random_gpt2 import save_random_gpt2

            save_random_gpt2(model, n_layer=6)
        else:  # Fetched here, so that no way's time holds the download.
            from transformers import AutoModelForCausalLM, AutoTokenizer

            for kind in (AutoTokenizer, AutoModelForCausalLM):
                kind.from_pretrained("distilbert/distilgpt2").save_pretrained(model)
        results = measure(ways, [f"model.name='{model}'", *overrides, *options.overrides], root)

    compared = {"fit": "Fit", "whole": "Whole job", "host": "Peak RAM"}
    if device.type == "cuda":
        compared["device"] = "Peak GPU memory"

    def cell(result, key):
        value, plain = result[key], results[WAYS[0]][key]
        text = f"{value:.1f} s" if key in ("fit", "whole") else f"{value / 1e6:,.0f} MB"
        return text if result is results[WAYS[0]] else f"{text} ({value / plain - 1:+.1%})"

    rows = [
        (way, *(cell(each, key) for key in compared), f"{each['saved'] / 1e6:,.1f} MB", f"{each['loss']:.3f}")
        for way, each in results.items()
    ]
    title = "All of distilgpt2" if options.full else "LoRA on distilgpt2"
    if options.background:
        title += ", saved in the background"
    table([title, *compared.values(), "Checkpoints", "Validation loss"], rows)


if __name__ == "__main__":
    sys.path.insert(0, str(EXAMPLES))
    is_child = any(argument.startswith("+way=") for argument in sys.argv)
    (run_one_way if is_child else compare)()
