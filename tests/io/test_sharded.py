import pytest

from tests import servers
from tests.distributed.launch import checks_of, launch


@pytest.mark.parametrize("url", [servers.s3, servers.ftp], indirect=True)
def test_sharded_checkpoints_on_two_ranks_and_a_server(url, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_STORAGE_URL", url)
    checks = checks_of("storage_checks")
    passed, output = launch("fsdp2", checks, tmp_path)
    assert passed == [checks, checks], output[-8000:]
