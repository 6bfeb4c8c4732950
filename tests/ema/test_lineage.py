"""A lineage in series, against the plain list of its names."""

import itertools
import random

from lightning_kit.ema.lineage import Name, as_series


def test_series_hold_exactly_their_names():
    generator = random.Random(0)
    everything = [str(Name(*each)) for each in itertools.product(("a", "b"), range(12), range(12))]
    for _ in range(200):
        names = []
        name = Name("a", 2, 0)
        for _ in range(generator.randrange(1, 7)):
            # An earlier release began anew at 1 in a folder that had been emptied.
            serial = max(name.serial + generator.choice((1, 1, 1, 2, 0, -1)), 0)
            name = Name("a", min(serial, 11), min(name.step + generator.choice((1, 2, 2)), 11))
            names.append(str(name))
        series = as_series(names)
        assert {text for text in everything if any(text in each for each in series)} == set(names)


def test_another_spelling_of_a_name_is_another_file():
    (series,) = as_series(["a-00001-step-2.pt", "a-00002-step-4.pt"])
    assert "a-00002-step-4.pt" in series
    assert "a-2-step-4.pt" not in series
    assert "notes.txt" not in series
