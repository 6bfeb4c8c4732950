import copy
import io
import math
import signal
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch.profiler import profile

from lightning_kit import EMA, CheckpointError, ConfigError, LightningKitError, LightningKitWarning
from tests.averaging import assert_close, debiased, recursive
from tests.helpers import Model, assert_identical, weights


@torch.no_grad()
def walk(model, ema, steps, seed=0):
    """Move the trainable weights at random, and return every state."""
    generator, states = torch.Generator().manual_seed(seed), [weights(model)]
    for _ in range(steps):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn(parameter.shape, generator=generator).to(parameter) * 0.1
        ema.update()
        states.append(weights(model))
    return states


@given(decay=st.floats(0, 0.9999), every=st.integers(1, 3), start=st.integers(0, 3))
def test_debiased_average_is_the_weighted_mean_of_the_sampled_steps(decay, every, start):
    model = nn.Linear(3, 2)
    ema = EMA(model, decay, warmup="debias", every_n_steps=every, start_step=start)
    states = walk(model, ema, 10)
    assert_close(ema.shadow["weight"], debiased(states[start::every], "weight", decay**every))


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize(
    ("options", "decay_of"),
    [
        ({"warmup": "none"}, lambda n: 0.6),
        ({"warmup": "ratio"}, lambda n: min(0.6, (1 + n) / (10 + n))),
        ({"warmup": "inverse_power"}, lambda n: min(0.6, 1 - (1 + n) ** (-2 / 3))),
        ({"warmup": "inverse_power", "inv_gamma": 9, "power": 1}, lambda n: min(0.6, n / (9 + n))),
        ({"warmup": lambda n: 1 - 1 / n}, lambda n: min(0.6, 1 - 1 / n)),
    ],
)
@pytest.mark.filterwarnings("ignore:decay=0.6 caps the warmup function")
def test_warmups_follow_their_formulas(options, decay_of, start):
    model = nn.Linear(3, 2)
    ema = EMA(model, 0.6, start_step=start, **options)
    states = walk(model, ema, 20)
    assert_close(ema.shadow["weight"], recursive(states[start:], "weight", decay_of))


def test_before_start_step_the_average_is_the_training_weights():
    model = nn.Linear(3, 2)
    ema = EMA(model, start_step=5)
    states = walk(model, ema, 4)
    with ema.applied():
        assert_identical(weights(model), states[-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_model_does_not_stall(dtype):
    model = nn.Linear(1200, 500, dtype=dtype)  # more than one block
    nn.init.ones_(model.weight)
    ema = EMA(model, 0.9999, warmup="none")
    nn.init.constant_(model.weight, 2)
    for _ in range(200):
        ema.update()
    torch.testing.assert_close(
        ema.shadow["weight"], torch.full((500, 1200), 2 - 0.9999**200), rtol=2e-5, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_restore_is_bit_exact_and_leaves_the_average_alone(dtype):
    model = nn.Conv2d(250, 250, 3, dtype=dtype).to(memory_format=torch.channels_last)
    ema = EMA(model, 0.5)
    training = walk(model, ema, 3)[-1]
    held, average = ema.shadow["weight"], copy.deepcopy(ema.shadow)
    ema.apply_shadow()
    assert_identical(weights(model), {name: tensor.to(dtype) for name, tensor in average.items()})
    assert_identical(held, average["weight"])
    ema.restore()
    assert_identical(weights(model), training)
    assert_identical(ema.shadow, average)


def test_misuse_is_refused_and_loses_nothing():
    model = nn.Linear(3, 2)
    ema = EMA(model, 0.5)
    training = walk(model, ema, 3)[-1]
    with pytest.raises(LightningKitError, match="not applied"):
        ema.restore()
    with ema.applied():
        for call in (ema.apply_shadow, ema.update, lambda: ema.load_state_dict(ema.state_dict())):
            with pytest.raises(LightningKitError, match=r"restore\(\)"):
                call()
    assert_identical(weights(model), training)


def test_model_cast_while_applied_keeps_both_sets():
    model = nn.Linear(3, 2)
    ema = EMA(model, 0.5)
    training = walk(model, ema, 3)[-1]
    average = copy.deepcopy(ema.shadow)
    with ema.applied():
        model.half()
    assert_identical(model.weight.detach(), training["weight"].half())
    assert_identical(ema.shadow, average)


def test_state_dict_resumes_bit_for_bit():
    model = nn.Linear(3, 2)
    ema = EMA(model, 0.9, every_n_steps=2)
    walk(model, ema, 3)
    torch.save(ema.state_dict(), buffer := io.BytesIO())
    twin = copy.deepcopy(model)
    resumed = EMA(twin, 0.9, every_n_steps=2)
    resumed.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    walk(model, ema, 5, seed=1)
    walk(twin, resumed, 5, seed=1)
    assert_identical(resumed.shadow, ema.shadow)
    with pytest.raises(CheckpointError, match=r"another model.*weight"):
        EMA(nn.Linear(4, 2)).load_state_dict(ema.state_dict())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "head.1"}, ["1.weight", "1.bias", "1.running_mean", "1.running_var"]),
        ({"exclude": ["*.bias", "head.1"]}, ["0.weight", "3.weight"]),
        ({"include": "head.1", "buffers": []}, ["1.weight", "1.bias"]),
        ({"include": "head.3", "buffers": "*_var"}, ["3.weight", "3.bias", "1.running_var"]),
        ({"include": "head.3.bias", "buffers": "*"}, ["3.bias", "1.running_mean", "1.running_var"]),
    ],
)
def test_patterns_choose_the_tensors(options, expected):
    model = Model()
    model.head = torch.compile(model.head, backend="eager")
    assert set(EMA(model, **options).shadow) == {f"head.{name}" for name in expected}


def test_tied_weights_are_averaged_once_and_aliased_memory_survives_a_swap():
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(model[0].weight.data.T)
    ema = EMA(model, 0.5, warmup="debias")
    states = walk(model, ema, 4)
    assert list(ema.shadow) == ["0.weight", "2.weight"]
    with ema.applied():
        assert_close(model[1].weight, debiased(states, "0.weight", 0.5))
    assert_identical(weights(model), states[-1])


def test_unusual_tensors():
    model = nn.ParameterDict(
        {
            "mask": torch.tensor([0.0, -math.inf, math.inf]),
            "scalar": torch.tensor(1.0),
            "empty": torch.empty(0, 3),
            "integer": nn.Parameter(torch.arange(3), requires_grad=False),
        }
    )
    ema = EMA(model, 0.9, warmup="debias")
    states = walk(model, ema, 5)
    with ema.applied():
        assert model["mask"][1:].tolist() == [-math.inf, math.inf]
        assert_close(model["scalar"], debiased(states, "scalar", 0.9))
    model["sparse"] = nn.Parameter(torch.eye(2).to_sparse())
    with pytest.warns(LightningKitWarning, match="Sparse.*sparse"):
        ema.update()


@pytest.mark.parametrize("how", ["parameter", "data", "layer", "assign"])
def test_replaced_tensors_are_followed(how):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    ema = EMA(model, 0.5, warmup="debias")
    states = walk(model, ema, 2)
    if how == "parameter":
        model[0].weight = nn.Parameter(model[0].weight.detach().clone())
    elif how == "data":
        model[0].weight.data = model[0].weight.data.clone()
    elif how == "layer":
        model[0] = copy.deepcopy(model[0])
    else:
        model.load_state_dict(weights(model), assign=True)
    states += walk(model, ema, 3, seed=1)[1:]
    assert_close(ema.shadow["0.weight"], debiased(states, "0.weight", 0.5))


def test_pruned_parameter_keeps_its_average_and_resized_one_starts_again():
    model = nn.Linear(2, 2)
    ema = EMA(model, 0.5)
    walk(model, ema, 3)
    average = ema.shadow["weight"].clone()
    prune.identity(model, "weight")
    model.bias.data = torch.ones(1)
    assert_identical(ema.shadow, {"weight_orig": average, "bias": torch.ones(1)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_model_sized_temporary(dtype):
    model = nn.Linear(2048, 2048, dtype=dtype)
    ema = EMA(model, 0.5)
    with profile(profile_memory=True) as profiler:
        ema.update()
        if dtype == torch.float32:
            ema.apply_shadow()
            ema.restore()
    assert max(event.self_cpu_memory_usage for event in profiler.events()) <= model.weight.nbytes / 8


def test_ctrl_c_in_the_middle_of_a_swap_waits_for_its_end():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    ema = EMA(model, 0.5)
    training = walk(model, ema, 3)[-1]
    average = copy.deepcopy(ema.shadow)

    def interrupt_after_first_tensor(frame, event, _):
        if event == "return" and frame.f_code.co_name == "exchange":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(interrupt_after_first_tensor)
    with pytest.raises(KeyboardInterrupt), ema.applied():
        pytest.fail("the interrupt was lost")
    assert_identical(weights(model), training)
    assert_identical(ema.shadow, average)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decay": 1}, "decay=1 .*less than 1"),
        ({"decay": math.nan}, "decay=nan"),
        ({"every_n_steps": 0}, "every_n_steps=0 .*1 or more"),
        ({"start_step": 1.5}, "start_step=1.5 .*whole"),
        ({"warmup": "linear"}, "warmup='linear' .*'debias'"),
        ({"power": -1}, "power=-1 .*greater than 0"),
        ({"device": "gpu"}, "device='gpu'"),
        ({"include": "haed"}, "include='haed' matches nothing.*head"),
        ({"buffers": "head.0"}, "buffers='head.0' matches nothing"),
        ({"buffers": 0}, r"buffers=0 .* \[\] for none"),
        ({"decy": 0.9}, "no argument 'decy'.*'decay'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        EMA(Model(), **options)
