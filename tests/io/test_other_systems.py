"""Windows' rules for paths and open files, which other systems play here."""

import atexit
import errno
import ntpath
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from fsspec.implementations import local

from lightning_kit import ConfigError, average_checkpoints, export_weights, save_model_checkpoint
from lightning_kit.checkpoint.formats.dcp_folder import read_index
from lightning_kit.frozen import base_file
from lightning_kit.frozen.base import BaseSection
from lightning_kit.io import storage
from tests.helpers import ROOT, Model


@pytest.fixture
def windows_paths(monkeypatch):
    """The real fsspec and the real ntpath, in the folder C:\\work."""
    windows = SimpleNamespace(**{**vars(os), "sep": "\\", "path": ntpath, "getcwd": lambda: "C:\\work"})
    for module in (local, storage, base_file):
        monkeypatch.setattr(module, "os", windows)
    monkeypatch.setattr(local, "osp", ntpath)


@pytest.fixture
def windows_files(monkeypatch):
    """Yield the files that count as open: they can be written, but neither replaced nor deleted."""
    held = set()

    def refusing(function):
        def call(*paths, **options):
            if any(Path(path).name in held for path in paths):
                raise PermissionError(errno.EACCES, "It is being used by another process")
            return function(*paths, **options)

        return call

    monkeypatch.setattr(storage, "sys", SimpleNamespace(platform="win32"))
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    return held


@pytest.mark.parametrize(
    ("checkpoint", "base_folder", "expected"),
    [
        (r"run\a.ckpt", r"C:\work\bases", ["C:/work/run", "C:/work/bases"]),
        (r"c:\run\a.ckpt", "C:/run/bases", ["c:/run", "c:/run/bases", "C:/run/bases"]),
        (r"C:\a.ckpt", r"C:\bases", ["C:", "C:/bases"]),
        ("C:/run/a.ckpt", r"D:\bases", ["C:/run", "D:/bases"]),
        (r"\\nas\x\run\a.ckpt", r"\\nas\x\b", ["//nas/x/run", "//nas/x/b"]),
        (r"\\nas\x\a.ckpt", r"D:\bases", ["//nas/x", "D:/bases"]),
        (r"C:\run\a.ckpt", r"\\nas\x\bases", ["C:/run"]),  # The user has not named this server.
    ],
)
@pytest.mark.usefixtures("windows_paths")
def test_a_base_is_looked_for_where_it_was_written(checkpoint, base_folder, expected, monkeypatch):
    monkeypatch.setattr(ntpath, "realpath", ntpath.normpath)  # On Windows it would ask the server.
    ways = storage.ways_to(base_folder, storage.folder_of(checkpoint))
    section = BaseSection(tensors={}, file="b.st", folders=ways)
    assert base_file.base_paths(section, checkpoint) == [f"{folder}/b.st" for folder in expected]


@pytest.mark.usefixtures("windows_paths")
def test_a_recorded_name_stays_in_its_folder():
    assert base_file.base_paths(BaseSection(tensors={}, file=r"..\b.st"), "C:/run/a.ckpt") == ["C:/run/b.st"]


@pytest.mark.usefixtures("windows_paths")
def test_a_real_path_has_forward_slashes():
    assert storage.real_path(r"run\..\other\a.ckpt") == "C:/work/other/a.ckpt"


@pytest.mark.parametrize("write", [export_weights, lambda path, out: average_checkpoints([path], out)])
def test_a_checkpoint_is_not_overwritten_under_another_spelling(write):
    save_model_checkpoint(Model(), "best.ckpt")
    if not Path("BEST.ckpt").exists():  # On macOS and Windows it is the same file already.
        os.link("best.ckpt", "BEST.ckpt")
    with pytest.raises(ConfigError, match="Choose another path"):
        write("best.ckpt", "BEST.ckpt")


@pytest.mark.parametrize("kind", [b"PosixPath", b"WindowsPath"])
def test_a_sharded_folder_of_either_system_is_read(kind):
    index = read_index(ROOT / "tests/fixtures/format1/sharded.ckpt/.metadata", "index", trusted=False)
    written = pickle.dumps(index, protocol=2)  # It names classes as lines of text.
    assert type(Path()).__name__.encode() in written
    Path("index").write_bytes(written.replace(type(Path()).__name__.encode(), kind))
    assert read_index(Path("index"), "index", trusted=False).storage_data == index.storage_data


def overwrite(path):
    """Return whether the new file came by a rename."""
    Path(path).write_bytes(b"old")
    before = os.stat(path).st_ino
    with storage.atomic_write(path) as file:
        file.write(b"new")
    assert {each.name: each.read_bytes() for each in Path().iterdir()} == {path: b"new"}
    return os.stat(path).st_ino != before


def test_a_save_waits_for_a_reader(windows_files):
    windows_files.add("last.ckpt")
    threading.Timer(0.05, windows_files.clear).start()
    assert overwrite("last.ckpt")


def test_a_reader_that_stays_does_not_end_the_run(windows_files, monkeypatch):
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=lambda _: None))
    windows_files.add("last.ckpt")
    assert not overwrite("last.ckpt")


@pytest.mark.usefixtures("windows_files")
def test_without_locks_only_an_old_leftover_is_deleted():
    with storage.atomic_write("a") as file:
        young = Path(file.name)
    old = young.with_name(young.name.replace(".kit-tmp", "0.kit-tmp"))
    young.touch()  # As if its writer had just closed it, to rename it.
    old.touch()
    os.utime(old, (0, time.time() - 7200))
    with storage.atomic_write("a"):
        assert (young.exists(), old.exists()) == (True, False)


def test_a_download_that_is_still_mapped_is_deleted_at_exit(windows_files, monkeypatch):
    at_exit = []
    monkeypatch.setattr(atexit, "register", lambda *call, **options: at_exit.append((call, options)))
    with storage.atomic_write("memory://other-systems/a") as file:
        file.write(b"tensors")
    with storage.local_copy("memory://other-systems/a") as copy:
        windows_files.add(copy.name)
    assert copy.exists()
    windows_files.clear()
    for (function, *arguments), options in at_exit:
        function(*arguments, **options)
    assert not copy.parent.exists()


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere an open file can be replaced")
def test_a_file_that_is_really_open_is_replaced_once_it_is_closed():
    Path("last.ckpt").touch()
    threading.Timer(0.3, Path("last.ckpt").open("rb").close).start()  # noqa: SIM115
    assert overwrite("last.ckpt")
