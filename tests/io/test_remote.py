"""Files at URLs, on real servers where their libraries are installed, and on mounts without rename."""

import errno
import os
import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFile

from lightning_kit import CheckpointError, read_metadata
from lightning_kit.checkpoint.formats import local_checkpoint, set_aside
from lightning_kit.executable.metadata import verify
from lightning_kit.io.outputs import check_writable
from lightning_kit.io.storage import atomic_write, kind_of, make_folder, names_in
from tests import servers
from tests.helpers import ROOT


def write(path, data):
    with atomic_write(path) as file:
        file.write(data)


def read(path):
    with local_checkpoint(path) as local_path:
        return local_path.read_bytes()


def test_a_file_is_replaced_and_nothing_else_is_left(url):
    make_folder(url)
    for data in (b"first", b"second", b"3"):
        write(f"{url}/a[1].bin", data)
        assert read(f"{url}/a[1].bin") == data
    assert names_in(url) == ["a[1].bin"]


@pytest.mark.parametrize("url", [servers.ftp, servers.sftp], indirect=True)
def test_an_upload_that_is_cut_short_leaves_the_previous_file(url, monkeypatch):
    write(f"{url}/a.bin", b"previous")
    filesystem = type(fsspec.url_to_fs(url)[0])
    put_file = filesystem.put_file

    def cut_short(self, source, target):
        Path("part").write_bytes(Path(source).read_bytes()[:2])
        put_file(self, "part", target)
        raise KeyboardInterrupt

    monkeypatch.setattr(filesystem, "put_file", cut_short)
    with pytest.raises(KeyboardInterrupt):
        write(f"{url}/a.bin", b"next")
    assert (names_in(url), read(f"{url}/a.bin")) == (["a.bin"], b"previous")


@pytest.mark.parametrize("url", [servers.strict_ftp], indirect=True)
def test_a_failure_between_two_renames_leaves_the_previous_file_readable(url, monkeypatch):
    write(f"{url}/a.bin", b"previous")
    filesystem = type(fsspec.url_to_fs(url)[0])
    mv = filesystem.mv

    def only_aside(self, source, target):
        if not target.endswith(".old"):
            raise ConnectionError
        mv(self, source, target)

    with monkeypatch.context() as patch:
        patch.setattr(filesystem, "mv", only_aside)
        with pytest.raises(ConnectionError):
            write(f"{url}/a.bin", b"next")
    assert (names_in(url), read(f"{url}/a.bin")) == ([".a.bin.old"], b"previous")
    write(f"{url}/a.bin", b"next")
    assert names_in(url) == ["a.bin"]


@pytest.mark.parametrize("url", [servers.s3], indirect=True)
def test_s3_gets_one_upload_and_no_copy_or_delete(url, caplog):
    write(f"{url}/a.bin", b"first")
    caplog.clear()
    with caplog.at_level("DEBUG", "s3fs"):
        write(f"{url}/a.bin", b"second")
    assert [line.split()[1] for line in caplog.messages if line.startswith("CALL:")] == ["put_object"]


def test_a_sharded_folder_is_read_at_a_url(url):
    folder = ROOT / "tests/fixtures/format1"
    filesystem, inner = fsspec.url_to_fs(url)
    for file in (*folder.glob("sharded.ckpt/*"), *folder.glob("base-*")):
        filesystem.put_file(str(file), f"{inner}/{file.relative_to(folder)}")
    assert read_metadata(f"{url}/sharded.ckpt") == read_metadata(folder / "sharded.ckpt")
    assert verify(f"{url}/sharded.ckpt", trusted=False) == ("verified", None, True)
    with pytest.raises(CheckpointError, match="/run is a folder, but no whole sharded checkpoint"):
        read_metadata(url)


def refuse_renames(monkeypatch, number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "rename", refuse)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM])
def test_a_mount_without_rename_is_written_in_place(number, monkeypatch):
    refuse_renames(monkeypatch, number)
    write("a.bin", b"first")
    write("a.bin", b"2")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"a.bin": b"2"}


def test_a_failed_copy_on_such_a_mount_names_the_whole_file(monkeypatch):
    refuse_renames(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(shutil, "copyfileobj", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        write("a.bin", b"whole")
    assert Path(caught.value.__notes__[0].rpartition(" is ")[2][:-1]).read_bytes() == b"whole"


def test_another_failure_of_the_rename_leaves_the_previous_file(monkeypatch):
    write("a.bin", b"previous")
    refuse_renames(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        write("a.bin", b"next")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"a.bin": b"previous"}


def test_an_interrupted_upload_to_an_object_store_commits_nothing(monkeypatch):
    write("memory://interrupted/a.bin", b"previous")
    put = MemoryFile.write

    def half(self, data):
        put(self, data[:2])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFile, "write", half)
        with pytest.raises(KeyboardInterrupt):
            write("memory://interrupted/a.bin", b"next")
    assert read("memory://interrupted/a.bin") == b"previous"


@pytest.mark.parametrize("url", [servers.memory, servers.s3], indirect=True)
def test_an_upload_leaves_the_users_transaction_open(url):
    filesystem, inner = fsspec.url_to_fs(url)
    with filesystem.transaction:
        write(f"{url}/ours.bin", b"ours")
        with filesystem.open(f"{inner}/theirs.bin", "wb") as file:
            file.write(b"theirs")
        assert "theirs.bin" not in names_in(url)
    assert (read(f"{url}/ours.bin"), read(f"{url}/theirs.bin")) == (b"ours", b"theirs")


def test_a_check_before_training_leaves_nothing_on_a_server(url):
    check_writable(f"{url}/a.bin")
    assert names_in(url) == []


def test_a_folder_that_was_set_aside_is_read_until_its_replacement_is_there(url):
    make_folder(path := f"{url}/last.ckpt")
    write(f"{path}/meta.pt", b"previous")
    set_aside(path)
    assert kind_of(path) is None
    with local_checkpoint(path) as folder:
        assert (folder / "meta.pt").read_bytes() == b"previous"
    write(path, b"next")
    assert read(path) == b"next"


def test_a_file_that_was_set_aside_is_read_while_its_replacement_is_not_whole(url):
    make_folder(url)
    write(path := f"{url}/last.ckpt", b"previous")
    set_aside(path)
    make_folder(path)
    write(f"{path}/__0_0.distcp", b"a shard")
    assert read(path) == b"previous"
