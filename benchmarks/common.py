"""What the benchmarks share: options, models, interleaved timing and tables."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
from torch import nn


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", type=torch.device)
    torch.set_num_threads(2)
    return parser.parse_args()


def gpt2(lora: bool = False) -> nn.Module:
    """GPT-2 124M with random weights."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(use_cache=False))
    config = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(model, config) if lora else model


def small_tensors(count: int = 2000) -> nn.Module:
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(count // 2)))


def seconds(jobs: dict[str, Callable[[], object]], rounds: int = 15, pause: float = 0) -> dict[str, float]:
    """Median time of each job. The jobs take turns, so that a busy moment costs all of them alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            job()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def resident_memory(field: str = "VmRSS") -> int:
    """Bytes of this process in RAM, now or ("VmHWM") at their peak. Linux only."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_memory(job: Callable[[], object]) -> int:
    """The most host memory that the job takes, beyond what was in use before it."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = resident_memory()
    job()
    return resident_memory("VmHWM") - before


def peak_own_memory(job: Callable[[], object]) -> int:
    """As `peak_memory`, without the pages of mapped files, which are the page cache's. It is sampled."""
    before = peak = resident_memory("RssAnon")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(job)
        while not wait([running], timeout=0.002).done:
            peak = max(peak, resident_memory("RssAnon"))
    running.result()
    return peak - before


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
