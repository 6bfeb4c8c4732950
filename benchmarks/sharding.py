"""The average's memory on each rank under FSDP2, from one rank to two."""

import tempfile

import torch
import torch.distributed as dist
from common import gpt2, options, resident_memory, table
from torch.distributed.fsdp import fully_shard

from lightning_kit import EMA


def measure(rank, ranks, device, folder, results):
    store = dist.FileStore(f"{folder}/{ranks}", ranks)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=ranks
    )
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
