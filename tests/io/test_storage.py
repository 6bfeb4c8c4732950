import os
import pickle
import stat
from pathlib import Path

import fsspec
import pytest
import torch

from lightning_kit import ConfigError, save_model_checkpoint
from lightning_kit.io.outputs import check_writable
from lightning_kit.io.storage import atomic_write, names_in
from tests.helpers import Model, run_python

# Forked, so that torch is imported once for all the writers that die.
KILLER = """
import errno, os, random, resource, signal, time, torch
from pathlib import Path
from lightning_kit import load_weights, save_model_checkpoint

model = torch.nn.Linear(2048, 1024)
def save(value):
    for parameter in model.parameters():
        parameter.data.fill_(value)
    save_model_checkpoint(model, "run/last.pt")
def check():
    load_weights(model, "run/last.pt")
    assert torch.cat([p.flatten() for p in model.parameters()]).unique().numel() == 1

save(0)
random.seed(0)
interrupted = 0
for _ in range(12):
    if not (pid := os.fork()):
        for value in range(1, 1000):
            save(value)
        os._exit(0)
    time.sleep(random.uniform(0.02, 0.2))
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    interrupted += len(os.listdir("run")) > 1
    check()
assert interrupted, "no writer died in the middle of a save"

save(-1)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
try:
    save(-2)
except OSError as error:
    assert error.errno == errno.EFBIG
check()
print(model.bias[0].item(), os.listdir("run"))
"""


def test_kill_or_full_disk_leaves_the_previous_file_whole_and_no_leftovers():
    Path("run").mkdir()
    assert run_python("-c", KILLER).stdout.strip() == "-1.0 ['last.pt']"


def test_clean_up_spares_a_living_writer():
    with atomic_write("slow.bin") as slow:
        slow.write(b"slow")
        with atomic_write("quick.bin") as quick:
            quick.write(b"quick")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {
        "slow.bin": b"slow",
        "quick.bin": b"quick",
    }


@pytest.mark.parametrize("path", ["model.pt", "memory://storage/model.pt"])
def test_failed_write_changes_nothing(path):
    save_model_checkpoint(Model(), path, epoch=1)
    with pytest.raises((AttributeError, pickle.PicklingError)):
        save_model_checkpoint(Model(), path, epoch=2, unpicklable=lambda: None)
    with fsspec.open(path) as file:
        assert torch.load(file)["epoch"] == 1


def test_files_get_the_usual_permissions():
    Path("usual").touch()
    save_model_checkpoint(Model(), "model.pt")
    assert stat.S_IMODE(os.stat("model.pt").st_mode) == stat.S_IMODE(os.stat("usual").st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_permissions_from_its_first_byte(mode):
    Path("a.bin").write_bytes(b"old")
    os.chmod("a.bin", mode)
    os.utime("a.bin", (0, 0))
    with atomic_write("a.bin") as file:
        assert stat.S_IMODE(os.stat(file.name).st_mode) == mode
    assert stat.S_IMODE(os.stat("a.bin").st_mode) == mode
    assert os.stat("a.bin").st_mtime > 0


@pytest.mark.parametrize("path", ["pipe", "link"])
def test_a_pipe_is_not_replaced(path):
    os.mkfifo("pipe")
    os.symlink("pipe", "link")
    with pytest.raises(ConfigError, match="it is a pipe, a socket or a device"):
        save_model_checkpoint(Model(), path)
    assert Path(path).is_fifo()


def test_a_place_that_can_be_written_passes_and_is_left_as_it_was():
    Path("there.bin").write_bytes(b"there")
    for path in ("there.bin", "new/deep/a.bin", "memory://probed/a.bin"):
        check_writable(path)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"there.bin": b"there"}
    assert names_in("memory://probed") == []


@pytest.mark.parametrize("path", ["folder", "file/a.bin", "file/deep/a.bin", "dangling/a.bin"])
def test_a_place_that_cannot_be_written_is_refused(path):
    Path("folder").mkdir()
    Path("file").touch()
    os.symlink("unmounted", "dangling")
    with pytest.raises(ConfigError, match=f"{path} cannot be written"):
        check_writable(path)
