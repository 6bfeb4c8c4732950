"""No message holds the credentials of a URL."""

import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from lightning_kit import CheckpointError
from lightning_kit.errors import without_passwords
from tests.cli.folders import run

TOKEN = "Zq8vN2xK7pLm4RtY"


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("ftp://me:{}@host:21/a.ckpt", "p@s/s:word"),
        ("ftp://me@example.com:{}@host/a.ckpt", "hunter2"),
        ("https://me:{}@host/a.ckpt", "aB3." * 400),
        ("git+https://{}@host/a.git", "hunter2"),
        ("zip://a.ckpt::simplecache::sftp://me:{}@host/a.zip", "hunter2"),
        ("zip://a.ckpt::https://host/a.zip?dl=1&api_key={}", "abc"),
        ("https://host/a?X-Amz-Credential={0}&X-Amz-Expires=60&X-Amz-Signature={0}", "a%2Fb"),
        ("https://host/a?sv=2024-11-04&sp=r&sig={}", "a/b+c="),
        ("https://host/a?Password={0}&client_secret={0}&auth={0}", "abc"),
        ("https://host/a#access_token={}", "abc"),
        ("https://host/a?code={}", TOKEN),
        ("FileNotFoundError('https://host/a?token={}') is all", "abc"),
    ],
    ids=lambda text: text[:40],
)
def test_only_the_credentials_of_a_url_are_masked(url, secret):
    assert without_passwords(url.format(secret)) == url.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "https://host:8080/a@b?rev=2&split=train&author=bob",
        "abfs://container@account.dfs.core.windows.net/a.ckpt",
        "zip://a.ckpt::s3://bucket/a@1.zip",
        "runs/epoch=3-val_loss=0.1234567890123456.ckpt",
    ],
)
def test_a_url_without_credentials_is_left_alone(text):
    assert without_passwords(text) == text


def test_a_traceback_has_none_in_its_notes_or_its_causes():
    url = f"https://host/a?token={TOKEN}"
    try:
        try:
            try:
                raise ValueError(url)
            except ValueError as error:
                raise PermissionError(13, "Denied", url) from error
        except OSError as error:
            raise CheckpointError(f"Cannot read {url}") from error
    except CheckpointError as error:
        error.add_note(f"Try {url} again.")
        report = "".join(traceback.format_exception(error))
    assert report.count("https://host/a?token=***") == 4


def test_a_command_prints_none_of_an_argument_that_it_refuses():
    for command in ("verify a.ckpt {}", "diff a b --top {}", "{}", "verify --path={}"):
        assert TOKEN not in run(command.format(f"ftp://me:{TOKEN}@host/a"), code=2)


def test_a_command_prints_none_of_a_storage_librarys_own_error():
    class Refusing(MemoryFileSystem):
        def exists(self, path, **_):
            raise RuntimeError(f"403 for https://store/a?sig={TOKEN}")

    fsspec.register_implementation("refusing", Refusing, clobber=True)
    assert "RuntimeError: 403 for https://store/a?sig=***" in run("verify refusing://a.ckpt", code=1)


@pytest.mark.parametrize("status", [403, 404, 500])
def test_a_command_prints_none_when_a_server_fails_a_download(status):
    pytest.importorskip("aiohttp")

    class FailsLater(BaseHTTPRequestHandler):
        requests = 0

        def do_GET(self):
            FailsLater.requests += 1
            self.send_response(200 if FailsLater.requests == 1 else status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), FailsLater) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            printed = run(f"verify http://127.0.0.1:{server.server_port}/a.ckpt?code={TOKEN}", code=1)
        finally:
            server.shutdown()
    assert "a.ckpt?code=***" in printed
    assert TOKEN not in printed
