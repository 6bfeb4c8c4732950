"""The cases, and the table of their outcomes."""

import platform
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import chdir
from functools import partial
from importlib.metadata import version
from typing import TextIO

import torch

from lightning_kit import __version__
from lightning_kit.errors import ConfigError
from lightning_kit.selfcheck.job import Job
from lightning_kit.selfcheck.oracles import Oracles
from lightning_kit.selfcheck.outcomes import Outcome, outcome_of
from lightning_kit.selfcheck.speed import reseeding_cost, step_cost, update_cost

JOBS = {
    "fp32, .pt2": Job(executable="model.pt2"),
    "bf16-mixed": Job("bf16-mixed"),
    "bf16-true, .pt2": Job("bf16-true", executable="model.pt2"),
    "fp16 with a scaler": Job("16-mixed"),
    "fused, fp32": Job(is_fused=True),
    "fused, fp16 with a scaler, .pt2": Job("16-mixed", is_fused=True, executable="model.pt2"),
    "average on the CPU, bf16-true": Job("bf16-true", average_on="cpu"),
    "average on the CPU, fused, fp16": Job("16-mixed", is_fused=True, average_on="cpu"),
    "background save": Job(saves_in_background=True),
    "LSTM with dropout, .pt2": Job(is_recurrent=True, executable="model.pt2"),
    "W&B offline": Job(logs_to_wandb=True),
    "ONNX": Job(executable="model.onnx"),
    "compiled, .pt2": Job(is_compiled=True, executable="model.pt2"),
}


def check_job(job: Job, device: torch.device) -> Outcome:
    oracles = Oracles(job, device).all()
    problems = {}
    for oracle in oracles:
        try:
            oracle()
        except Exception as error:
            problems[oracle.__name__] = outcome_of(error)
    passed = ", ".join(each.__name__ for each in oracles if each.__name__ not in problems)
    notes = [f"{name} {result}: {details}" for name, (result, details) in problems.items()]
    has_failed = any(each.result == "FAILED" for each in problems.values())
    return Outcome("FAILED" if has_failed else "passed", "; ".join(filter(None, [passed, *notes])))


CASES: dict[str, Callable[[torch.device], Outcome]] = {
    **{name: partial(check_job, job) for name, job in JOBS.items()},
    "speed of an EMA update": update_cost,
    "speed of ExactResume's seeding": reseeding_cost,
    "speed of a step with five callbacks": step_cost,
}


def run_case(name: str, device: torch.device) -> Outcome:
    # W&B may still have its files open, which Windows would not let go.
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with folder, chdir(folder.name):
        try:
            return CASES[name](device)
        except Exception as error:
            return outcome_of(error)


def choose_device(wanted: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(wanted, wanted)
    if name not in ("cpu", *gpus):
        raise ConfigError(f"torch finds no device {wanted!r} here. Choose from: {', '.join(['cpu', *gpus])}.")
    return torch.device(name)


def _header(device: torch.device) -> str:
    hardware = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        cudnn = torch.backends.cudnn.version()
        hardware = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, cuDNN {cudnn}"
    return (
        f"lightning-kit {__version__}, torch {torch.__version__}, Lightning {version('pytorch-lightning')}, "
        f"Python {platform.python_version()}, {platform.system()}, {hardware}"
    )


def print_table(device: torch.device, words: Sequence[str], out: TextIO) -> bool:
    """Run the cases with one of these words in their names, or all. Return whether none failed."""
    names = [name for name in CASES if not words or any(word.lower() in name.lower() for word in words)]
    if not names:
        raise ConfigError(f"--only matches no case. Give a part of one of these: {'; '.join(CASES)}.")
    print(f"{_header(device)}\n\n| Case | Result | Seconds | Details |\n|---|---|---|---|", file=out)
    results = []
    for name in names:
        start = time.perf_counter()
        result, details = run_case(name, device)
        print(f"| {name} | {result} | {time.perf_counter() - start:.0f} | {details} |", file=out)
        results.append(result)
    return "FAILED" not in results
