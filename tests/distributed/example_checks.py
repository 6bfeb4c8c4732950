"""The LoRA example under each engine. The first check ends with the death of its processes."""

import os
import signal
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist

from tests.distributed.engine_checks import under
from tests.examples.script import example, run_here


class Killer(pl.Callback):
    def on_before_backward(self, trainer, *_):
        if trainer.global_step == 5:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def run(engine, name, *overrides):
    option = "fsdp" if "fsdp" in engine else "deepspeed"
    settings = [
        *("experiment=lora", f"trainer={option}", f"run_name={name}", "logger=csv"),
        *(f"model.name={Path('gpt2').resolve()}", "data.length=16", "data.held_out=4"),
        *("trainer.max_steps=8", "trainer.accumulate_grad_batches=2", "trainer.val_check_interval=8"),
        *("callbacks.last.every_n_train_steps=3", "callbacks.watch.log_freq=2"),
        f"trainer.accelerator={engine.accelerator}",
    ]
    if engine.stage:
        settings.append(f"trainer.strategy.stage={engine.stage}")
    if engine.accelerator == "cpu":
        patched = "CpuFSDP" if "fsdp" in engine else "CpuDeepSpeed"
        settings.append(f"trainer.strategy._target_=tests.distributed.engines.{patched}")
    run_here(*settings, *overrides)
    dist.barrier()


@under("fsdp", "zero2", "zero3")
def check_one_run_ends_and_one_is_killed(make_trainer, engine):
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        example("random_gpt2").save_random_gpt2("gpt2", vocab_size=257, n_embd=64, n_layer=2, n_head=2)
    dist.barrier()
    run(engine, "whole")
    run(engine, "killed", f"+callbacks.killer._target_={__name__}.Killer")


@under("fsdp", "zero2", "zero3")
def check_the_killed_run_continues(make_trainer, engine):
    run(engine, "killed")
