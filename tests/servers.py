"""Real storage servers on 127.0.0.1. Each yields the URL of an empty folder, or skips without its library."""

import asyncio
import os
import threading
import uuid
from contextlib import contextmanager
from unittest import mock

import fsspec
import pytest


@contextmanager
def memory(_):
    yield (url := f"memory://{uuid.uuid4().hex}")
    if fsspec.filesystem("memory").exists(url):
        fsspec.filesystem("memory").rm(url, recursive=True)


@contextmanager
def s3(_):
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    try:
        with mock.patch.dict(os.environ, settings):
            s3fs.S3FileSystem.clear_instance_cache()
            fsspec.filesystem("s3").mkdir(bucket := uuid.uuid4().hex)
            yield f"s3://{bucket}"
    finally:
        server.stop()


@contextmanager
def ftp(root, *, renames_over=True):
    pytest.importorskip("pyftpdlib")
    from pyftpdlib import authorizers, handlers, ioloop, servers

    class Handler(handlers.FTPHandler):
        authorizer = authorizers.DummyAuthorizer()

        def ftp_RNTO(self, path):
            if renames_over or not os.path.exists(path):
                return super().ftp_RNTO(path)
            return self.respond("550 File exists.")

    Handler.authorizer.add_user("user", "dummy", str(root), perm="elradfmw")
    server, stop = servers.FTPServer(("127.0.0.1", 0), Handler, ioloop.IOLoop()), threading.Event()

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.05, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    try:
        yield f"ftp://user:dummy@127.0.0.1:{server.address[1]}"
    finally:
        stop.set()
        thread.join()


def strict_ftp(root):
    """Like a server on Windows, it renames onto no existing file."""
    return ftp(root, renames_over=False)


@contextmanager
def sftp(root):
    asyncssh, _ = pytest.importorskip("asyncssh"), pytest.importorskip("paramiko")

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == "dummy"

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(root)),
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        with mock.patch.dict(fsspec.config.conf, sftp={"look_for_keys": False, "allow_agent": False}):
            yield f"sftp://user:dummy@127.0.0.1:{server.get_port()}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()


SERVERS = [memory, s3, ftp, strict_ftp, sftp]


def shown(url):
    """As the kit prints it."""
    return str(url).replace(":dummy@", ":***@")
