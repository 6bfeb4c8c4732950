"""Run checks in real processes, under a wall-clock limit, and return each rank's results.

As a script, this is what each process runs: `launch.py STRATEGY DEVICES NODES`, beside `checks.txt`.
Where the strategy is "cpu" or "cuda", each check names its own, as in `engine_checks.check_it[zero3-bf16]`.
"""

import functools
import gc
import importlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_together(commands, folder, timeout):
    """Return each command's exit code and all their output. Nothing that they started outlives the call."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = {
        **os.environ,
        "PYTHONPATH": path,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    log, deadline = Path(folder, "launch.log"), time.monotonic() + timeout
    with log.open("w") as output:
        options = {
            "cwd": folder,
            "env": environment,
            "stdout": output,
            "stderr": output,
            "start_new_session": True,
        }
        processes = [
            subprocess.Popen([sys.executable, *map(str, command)], **options) for command in commands
        ]
    try:
        return [process.wait(max(deadline - time.monotonic(), 0)) for process in processes], log.read_text()
    except subprocess.TimeoutExpired:
        raise AssertionError(f"Still running after {timeout} s:\n{log.read_text()[-6000:]}") from None
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its workers' own groups.


def launch(strategy, checks, folder, *, ranks=2, timeout=300):
    """Return, for each process that ran checks, the names of those that passed; and the output."""
    Path(folder, "checks.txt").write_text("\n".join(checks))  # HparamLogger would cut so long a command.
    if strategy == "torchrun":
        options = ["--nnodes", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()]
        script = [__file__, "ddp", 1, ranks]
        commands = [
            ["-m", "torch.distributed.run", *options, "--node-rank", n, *script] for n in range(ranks)
        ]
    else:
        commands = [[__file__, strategy, ranks, 1]]
    for stale in Path(folder).glob("passed-*.json"):
        stale.unlink()
    _, output = run_together(commands, folder, timeout)
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("passed-*.json"))], output


def checks_of(*modules):
    found = {name: importlib.import_module(f"tests.distributed.{name}") for name in modules}
    return [f"{name}.{key}" for name in modules for key in vars(found[name]) if key.startswith("check_")]


def cases_of(*modules):
    """Each check with each of the set-ups that it names."""
    found = {name: vars(importlib.import_module(f"tests.distributed.{name}")) for name in modules}
    checks = [check.partition(".") for check in checks_of(*modules)]
    return [f"{name}.{key}[{each}]" for name, _, key in checks for each in found[name][key].engines]


class SharedProcesses:
    """Runs one strategy's checks in one launch. After a failure, the rest get another."""

    def __init__(self, strategy, folder, planned, reporters, ranks=2):
        self.strategy, self.folder, self.planned, self.reporters = strategy, folder, planned, reporters
        self.ranks, self._outcomes = ranks, {}

    def outcome(self, check):
        """Whether the check passed on every rank, and the output of its launch."""
        if self.strategy == "fsdp2":
            from tests.versions import ModelParallelStrategy

            ModelParallelStrategy()  # Skips under a Lightning that has none.
        while check not in self._outcomes:
            todo = [name for name in dict.fromkeys([*self.planned, check]) if name not in self._outcomes]
            results, output = launch(self.strategy, todo, self.folder, ranks=self.ranks)
            passed = min(map(len, results)) if len(results) == self.reporters else 0
            self._outcomes |= {
                name: (index < passed, output) for index, name in enumerate(todo[: passed + 1])
            }
        return self._outcomes[check]


def spread(accelerator, ranks):
    """The Trainer's devices and nodes. Where GPUs are too few, each rank is a node, and all share one."""
    import torch

    if accelerator == "cuda" and torch.cuda.device_count() < ranks:
        return {"devices": 1, "num_nodes": ranks}
    return {"devices": ranks, "num_nodes": 1}


def fork_ranks(accelerator, count, modules):
    """Import once for all ranks, which is most of what a launch costs. This process becomes rank zero."""
    from lightning_fabric.utilities import registry

    if hasattr(registry, "entry_points"):  # Each Trainer would search all packages.
        registry.entry_points = functools.cache(registry.entry_points)
    for name in modules:
        importlib.import_module(f"tests.distributed.{name}")
    gc.freeze()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(count))
    rank = next((rank for rank in range(1, count) if os.fork() == 0), 0)
    node, local_rank = divmod(rank, spread(accelerator, count)["devices"])
    # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"node-{node}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local_rank))


def main(strategy, devices, nodes):
    import torch

    from lightning_kit import LightningKitWarning
    from tests import helpers
    from tests.distributed.engines import Engine
    from tests.versions import ModelParallelStrategy

    def make_trainer(*callbacks, reference=False, **options):
        if reference and strategy == "ddp_spawn":
            options["strategy"] = "ddp_fork"  # The same training, without importing torch twice more.
        chosen = ModelParallelStrategy(int(devices), 1) if strategy == "fsdp2" else strategy
        defaults = {"strategy": chosen, "devices": int(devices), "num_nodes": int(nodes)}
        if strategy in ("cpu", "cuda"):
            defaults |= {"accelerator": strategy, **spread(strategy, int(devices))}
        return helpers.make_trainer(*callbacks, **{**defaults, **options})

    warnings.simplefilter("ignore")
    warnings.simplefilter("error", LightningKitWarning)
    rank, checks = 0, Path("checks.txt").read_text().splitlines()
    modules = {name.partition(".")[0] for name in checks}
    # From Python 3.14 on, each loader's worker would import torch and Lightning anew.
    multiprocessing.set_forkserver_preload([f"tests.distributed.{name}" for name in modules])
    if strategy in ("cpu", "cuda"):
        fork_ranks(strategy, int(devices), modules)
    if strategy in ("ddp", "fsdp2", "cpu", "cuda"):
        # Lightning starts the other ranks here, and they run this script from the top.
        first = make_trainer(strategy="ddp").strategy
        if first.launcher:
            first.launcher.launch(lambda: None)
        first.setup_environment()
        rank = torch.distributed.get_rank()
    passed = []
    for name in checks:
        path, _, engine = name.removesuffix("]").partition("[")
        module, _, function = path.partition(".")
        check = getattr(importlib.import_module(f"tests.distributed.{module}"), function)
        start = time.monotonic()
        try:
            check(make_trainer, Engine(engine, strategy) if engine else strategy == "fsdp2")
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # The other ranks are in the middle of a collective.
        print(f"rank {rank}: {name} took {time.monotonic() - start:.1f} s", flush=True)
        passed.append(name)
        Path(f"passed-{rank}.json").write_text(json.dumps(passed))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
