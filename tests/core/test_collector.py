import gc

import pytest

from lightning_kit.core.collector import without_collections


def test_collector_comes_back_after_an_error_in_a_nested_pause():
    @without_collections()
    def fail():
        with without_collections():
            assert not gc.isenabled()
        assert not gc.isenabled()
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert gc.isenabled()


def test_collector_that_the_user_turned_off_stays_off():
    gc.disable()
    try:
        with without_collections():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
