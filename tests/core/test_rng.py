import json
import random
from unittest import mock

import numpy as np
import pytest
import torch

from lightning_kit.core.rng import get_rng_state, isolated_rng, set_rng_state

CPU = torch.device("cpu")


def draw(device=CPU):
    # An odd number of Gaussians leaves one cached, which is part of the state.
    return random.gauss(0, 1), np.random.randn(), torch.randn(1).item(), torch.randn(1, device=device).item()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_state_that_went_through_json_repeats_the_draws(device):
    device = torch.device(device)
    draw(device)
    state = json.loads(json.dumps(get_rng_state(device)))
    expected = [draw(device) for _ in range(3)]
    set_rng_state(state, device)
    assert [draw(device) for _ in range(3)] == expected


def test_another_numpy_bit_generator_is_kept_too():
    stock = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        torch.save(get_rng_state(CPU), "state.pt")
        expected = draw()
        set_rng_state(torch.load("state.pt", weights_only=True), CPU)
        assert draw() == expected
    finally:
        np.random.set_bit_generator(stock)


def test_a_state_from_an_accelerator_restores_on_a_cpu():
    state = get_rng_state(CPU)
    expected = draw()
    set_rng_state({**state, "cuda": state["torch"]}, CPU)
    assert draw() == expected


def test_an_accelerators_generator_is_set_only_if_it_has_moved():
    """Setting it restarts the dropout of cuDNN's recurrent layers. A generator stands in for the device."""
    generator = torch.Generator()
    accelerator = mock.Mock()
    accelerator.get_rng_state.side_effect = lambda _: generator.get_state()
    accelerator.set_rng_state.side_effect = lambda state, _: generator.set_state(state)
    before = generator.get_state()
    with mock.patch("torch.get_device_module", return_value=accelerator):
        with isolated_rng(torch.device("cuda")):
            torch.rand(1)
        accelerator.set_rng_state.assert_not_called()
        with isolated_rng(torch.device("cuda")):
            torch.rand(1, generator=generator)
    assert generator.get_state().equal(before)
