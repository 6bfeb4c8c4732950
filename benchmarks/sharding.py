"""The average's memory on each rank under FSDP2, from one rank to two, and the bytes that a save sends."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from common import gpt2, options, resident_memory, table
from torch.distributed.fsdp import fully_shard

from lightning_kit import EMA, TrainableOnlyCheckpoint

SAVES = {"FSDP2, a folder": "fsdp2", "FSDP2, a file": "fsdp2-file", "`FSDPStrategy`, a file": "fsdp"}


def join(rank, ranks, device, path):
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(path, ranks), rank=rank, world_size=ranks)


def count_traffic(rank, device, folder):
    sys.path.append(str(Path(__file__).resolve().parents[1]))  # Only the tests can run FSDPStrategy on CPUs.
    from tests import helpers
    from tests.distributed.base_checks import Deep, traffic_of_a_save
    from tests.distributed.engines import Engine

    os.chdir(folder)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="0")  # The port only names the checks' folders.
    join(rank, 2, device, f"{folder}/traffic")
    make_trainer = partial(helpers.make_trainer, accelerator=device.type, devices=2)
    rows = []
    for label, name in SAVES.items():
        count = partial(traffic_of_a_save, make_trainer, Engine(name, device.type))
        omitted = [count(Deep(depth), TrainableOnlyCheckpoint()) for depth in (1, 10)]
        rows.append([label, *(f"{each:,}" for each in (*omitted, count(Deep(1)), count(Deep(10))))])
    if rank == 0:
        table(["Bytes of a save", "Base of 1x, omitted", "10x, omitted", "1x, kept", "10x, kept"], rows)
    dist.destroy_process_group()


def measure(rank, ranks, device, folder, results):
    join(rank, ranks, device, f"{folder}/{ranks}")
    in_use = torch.cuda.memory_allocated if device.type == "cuda" else resident_memory
    model = fully_shard(gpt2(), mesh=dist.device_mesh.init_device_mesh(device.type, (ranks,)))
    before = in_use()
    ema = EMA(model)
    ema.update()
    held = sum(tensor.nbytes for tensor in ema.shadow.values())
    results.put((ranks, rank, f"{held / 1e6:.0f} MB", f"{(in_use() - before) / 1e6:.0f} MB"))
    dist.destroy_process_group()


if __name__ == "__main__":
    device = options(__doc__).device
    counts = [n for n in (1, 2) if device.type == "cpu" or n <= torch.cuda.device_count()]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        for ranks in counts:
            torch.multiprocessing.spawn(measure, (ranks, device, folder, results), nprocs=ranks)
    rows = sorted(results.get() for _ in range(sum(counts)))
    table(["Ranks", "Rank", "GPT-2's average", "Growth of the process"], rows)
    if 2 in counts:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(count_traffic, (device, folder), nprocs=2)
