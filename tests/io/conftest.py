import pytest

from tests.servers import SERVERS


@pytest.fixture(params=SERVERS)
def url(request, tmp_path_factory):
    """A folder, not yet made, on each kind of server."""
    with request.param(tmp_path_factory.mktemp("served")) as root:
        yield f"{root}/run"
