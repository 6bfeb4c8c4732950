"""Run every benchmark in a process of its own, and print the tables behind docs/benchmarks.md.

A time is the median of jobs that take turns in one process. For GPUs, tests/callbacks/test_device_work.py
counts each kind of step's kernel launches and waits for the device.
"""

import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from common import options

from lightning_kit.cli import main

if __name__ == "__main__":
    device = options(__doc__).device
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = processor[1] if processor else platform.machine()
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "pytorch-lightning", "wandb"))
    print(f"{hardware}, two threads, Python {platform.python_version()}, {versions}\n")
    names = [
        "ema",
        "checkpoint",
        "folder",
        "memory",
        "watch",
        "guard",
        "divergence",
        "resume",
        "selection",
        "sharding",
        "job",
        "job --full",
        "job --full --background",
    ]
    for name in names:
        script, *flags = name.split()
        print(f"## benchmarks/{script}.py", *flags, end="\n\n", flush=True)
        subprocess.run(
            [sys.executable, Path(__file__).with_name(f"{script}.py"), *flags, *sys.argv[1:]], check=True
        )
    print("## lightning-kit check --only speed", end="\n\n", flush=True)
    main(["check", "--only", "speed", "--device", str(device)])
