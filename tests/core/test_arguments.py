import numpy as np
import pytest

from lightning_kit import ConfigError
from lightning_kit.core.arguments import flag, number, whole_number


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        *((typed, 1000) for typed in (1e3, "1e3", " 1000 ", "1_000", "01000", "1000.0", np.int32(1000))),
        *((typed, 2**53 + 1) for typed in (2**53 + 1, str(2**53 + 1), np.int64(2**53 + 1))),
        ("1e30", int(1e30)),
    ],
)
def test_whole_numbers_are_read_exactly(typed, expected):
    read = whole_number("n", typed, 0)
    assert (type(read), read) == (int, expected)


@pytest.mark.parametrize("typed", [True, "true", 1.5, "1,000", "", None, [1], -1, "nan", "inf"])
def test_what_is_no_whole_number_is_refused(typed):
    with pytest.raises(ConfigError, match=r"n=.* a whole number, 0 or more"):
        whole_number("n", typed, 0)


def test_numbers_and_flags():
    assert [number("x", typed, "", bool) for typed in (".5", "5e-1", np.float32(0.5))] == [0.5] * 3
    assert [flag("x", typed) for typed in ("False", "no", 0, "TRUE", np.True_)] == [False] * 3 + [True] * 2
    for read in (lambda: number("x", "0,5", "a number", bool), lambda: flag("x", 2), lambda: flag("x", None)):
        with pytest.raises(ConfigError, match="is not valid"):
            read()
