import copy
import io
import math
import pickle
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
import transformers
from hydra.utils import instantiate
from jsonargparse import ArgumentParser
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_kit import ConfigError, LightningKitWarning, WatchCallback
from tests.callbacks.test_watch import Gan, Plain, Rows, of_kind, scaled, watch
from tests.helpers import Model, assert_identical, loader, make_trainer, weights

LAYERS = ["base", "head", "head.0", "head.1", "head.2", "head.3"]


class Running(pl.LightningModule):
    """`loss(self, x)` is the training step, on the given layers. Their weights depend on the seed alone."""

    def __init__(self, loss, **layers):
        super().__init__()
        self.loss = loss
        torch.manual_seed(0)
        for name, build in layers.items():
            self.add_module(name, build())

    def training_step(self, batch):
        return self.loss(self, batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def run(model, *callbacks, **options):
    logger = Rows()
    torch.manual_seed(1)
    make_trainer(*callbacks, logger=logger, **{"max_steps": 1, **options}).fit(model, loader())
    return logger.rows


def first_row(model, modules=None, **options):
    return run(model, WatchCallback("activations", 1, modules=modules), **options)[0]


def described(outputs):
    """The row for these tensors, or lists of them, by name."""
    row = {}
    for name, each in outputs.items():
        tensors = each if isinstance(each, list) else [each]
        values = torch.cat([tensor.detach().abs().double().flatten() for tensor in tensors]).numpy()
        row[f"activation_rms/{name}"] = math.sqrt((values**2).mean())
        row[f"activation_max/{name}"] = values.max()
        row[f"activation_zeros/{name}"] = (values == 0).mean()
    return pytest.approx(row, rel=1e-6, abs=0, nan_ok=True)


def inputs(index=0):
    return list(loader())[index][0]


def mlp():
    return nn.Sequential(nn.Linear(128, 8), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(8, 2))


def hooked(model):
    return [name for name, part in model.named_modules() if part._forward_hooks or part._forward_pre_hooks]


def test_values_cover_every_call_in_an_accumulated_step_and_precede_in_place_layers():
    def build():
        layers = {"first": partial(nn.Linear, 128, 128), "relu": partial(nn.ReLU, inplace=True)}
        return Running(lambda self, x: self.relu(self.first(self.relu(self.first(x))[:3])).mean(), **layers)

    rows = run(build(), WatchCallback("activations", 2), accumulate_grad_batches=2, max_steps=2)
    run(model := build(), accumulate_grad_batches=2)
    once = [model.first(inputs(index)) for index in (2, 3)]
    outputs = once + [model.first(each.relu()[:3]) for each in once]
    assert rows == {1: described({"first": outputs, "relu": [each.relu() for each in outputs]})}


class Giving(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self):
        return self.output


def giving(output):
    def loss(self, x):
        self.part()
        return self.last(x).sum()

    return Running(loss, part=partial(Giving, output), last=partial(nn.Linear, 128, 1))


VALUES = torch.randn(6, 5, generator=torch.Generator().manual_seed(0)).relu()
LARGE = torch.arange(600_000.0).view(600, -1).T


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ((None, VALUES.long(), VALUES > 0, [VALUES], VALUES + 1), VALUES),
        ({"loss": VALUES.sum(), "logits": VALUES, "cache": object()}, VALUES),
        (-VALUES.sum(), VALUES.sum()),
        (torch.full((999,), -6e4).half(), torch.full((999,), 6e4)),
        (VALUES * 1e30, VALUES * 1e30),
        (VALUES * 1e-30, VALUES * 1e-30),
        (VALUES.to(torch.float8_e4m3fn), VALUES.to(torch.float8_e4m3fn).float()),
        (torch.complex(3 * VALUES, 4 * VALUES), 5 * VALUES),
        (VALUES.to_sparse(), VALUES),
        (torch.zeros(3).to_sparse(), torch.zeros(3)),
        (torch.nested.as_nested_tensor([VALUES[:2], VALUES[2:]]), VALUES),
        (torch.nested.as_nested_tensor([VALUES[:2], VALUES[2:]], layout=torch.jagged), VALUES),
        (LARGE, LARGE),
        (torch.tensor([0, 1, math.nan]), torch.tensor([0, 1, math.nan])),
        (torch.tensor([0, 1, -math.inf]), torch.tensor([0, 1, math.inf])),
        (VALUES.long(), None),
        (VALUES[:0], None),
        (None, None),
    ],
)
def test_outputs_of_every_kind(output, expected):
    row = {key: value for key, value in first_row(giving(output)).items() if key.endswith("/part")}
    assert row == described({} if expected is None else {"part": expected})


def test_recurrent_layer_shows_its_sequence_and_a_call_in_vmap_is_passed_over():
    def loss(self, x):
        return self.rnn(x)[0].sum() + torch.vmap(self.mapped)(x).sum()

    def build():
        return Running(loss, rnn=partial(nn.LSTM, 128, 4), mapped=partial(nn.Linear, 128, 1))

    assert first_row(build()) == described({"rnn": build().rnn(inputs())[0]})


def tiny_gpt():
    config = transformers.GPT2Config(vocab_size=9, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config).train()


def test_language_model_shows_its_logits_and_not_its_loss_or_cache():
    kept = []

    def loss(self, x):
        tokens = x[:, :8].abs().long()
        kept.append(self.gpt(tokens, labels=tokens, use_cache=True, output_hidden_states=True))
        return kept[0].loss

    row = first_row(Running(loss, gpt=tiny_gpt))
    expected = {"gpt": kept[0].logits, "gpt.transformer.h.0": kept[0].hidden_states[1]}
    assert {key: value for key, value in row.items() if key.partition("/")[2] in expected} == described(
        expected
    )


def save_everything(*_, **__):
    return CheckpointPolicy.MUST_SAVE


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": partial(create_selective_checkpoint_contexts, save_everything),
        },
    ],
)
@pytest.mark.parametrize("automatic", [True, False])
def test_recomputed_call_counts_once_and_gives_the_same_gradients(options, automatic):
    def build(call):
        def loss(self, x):
            # One call of two is repeated, and the layers use the operations that the statistics do.
            block = lambda x: self.last(self.first(x).double().abs().float())  # noqa: E731
            total = call(block, x.clone().requires_grad_()).square().sum() + block(3 * x).sum()
            if automatic:
                return total
            self.manual_backward(total)
            return self.optimizers().step()

        model = Running(loss, first=partial(nn.Linear, 128, 4), last=partial(nn.Linear, 4, 4))
        model.automatic_optimization = automatic
        return model

    plain, checkpointed = build(lambda block, x: block(x)), build(partial(checkpoint, **options))
    assert first_row(checkpointed) == first_row(plain)
    assert_identical(weights(checkpointed), weights(plain))


@pytest.mark.parametrize("precision", [dict, lambda: {"precision": "bf16-mixed"}, scaled])
def test_training_is_bit_identical_and_hooks_exist_in_watched_steps_only(precision):
    def loss(self, x):
        seen.append(bool(hooked(self)))
        return self.net(x).float().square().mean()

    seen, models = [], [Running(loss, net=mlp) for _ in range(2)]
    rows = run(models[0], WatchCallback(["all", "activations"], 3), max_steps=6, **precision())
    assert seen == [False, False, True] * 2
    run(models[1], max_steps=6, **precision())
    assert_identical(*map(weights, models))
    assert of_kind(rows[5], "activation_zeros")["net.2"] > of_kind(rows[5], "activation_zeros")["net.1"] > 0


def test_step_that_overflowed_leaves_nothing_in_the_next_row():
    class Recording(Plain):
        def loss(self, batch):
            self.last_input = batch[0]
            return super().loss(batch)

    model = Recording(spoil={1: math.inf})
    rows = run(model, WatchCallback("activations", 2, modules="base"), max_steps=3, **scaled())
    with torch.autocast("cpu", torch.float16):
        assert rows == {2: described({"base": model.base(inputs(2))})}


def test_calls_by_validation_and_by_callbacks_do_not_count():
    class Sampling(pl.Callback):
        def on_train_batch_start(self, trainer, model, *_):
            model.base(torch.full((1, 128), 100.0))

        on_train_batch_end = on_train_batch_start

    model, logger = Model(), Rows()
    callbacks = Sampling(), WatchCallback("activations", 1, modules="base"), Sampling()
    trainer = make_trainer(
        *callbacks, logger=logger, accumulate_grad_batches=2, val_check_interval=1, max_steps=1
    )
    trainer.fit(model, loader(), loader(1, batch_size=5))
    assert logger.rows == {0: described({"base": [model.base(inputs(index)) for index in (0, 1)]})}


def test_manual_optimization_counts_the_calls_for_every_optimizer():
    model, outputs = Gan(), defaultdict(list)
    for name, layer in model.named_children():
        layer.register_forward_hook(lambda _, __, output, name=name: outputs[name].append(output))
    assert first_row(model) == described(outputs)
    assert len(outputs["critic"]) == 2


@pytest.mark.parametrize("toggled", [False, True])
def test_encoder_layer_keeps_its_fast_path(toggled):
    def encoder():
        layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        return nn.TransformerEncoder(layer, 2).train(toggled)

    def loss(self, x):
        with torch.no_grad(), torch.profiler.profile() as profile:
            features = self.teacher.eval()(x.view(8, 8, 16))
        fused.append(sum(event.name == "aten::_transformer_encoder_layer_fwd" for event in profile.events()))
        return (self.student(x.view(8, 8, 16)) - features).square().mean()

    fused = []
    model = Running(loss, teacher=lambda: encoder().requires_grad_(False), student=encoder)
    names = of_kind(first_row(model), "activation_rms")
    assert fused == [2]
    assert [name for name in names if "teacher" in name] == ["teacher"]
    assert "student.layers.1.linear2" in names


class Breaking(nn.Module):
    """Has a hook and a `__call__` of its own, and splits the graph."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)
        self.inner.register_forward_hook(lambda module, inputs, output: output * 2)

    def __call__(self, x):
        return super().__call__(x)

    def forward(self, x):
        torch._dynamo.graph_break()
        return self.inner(x.sin()).cos()


class Block(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


def compiled(how, backend):
    def loss(self, x):
        return self.last(self.call(x) if how == "function" else self.net(x)).square().mean()

    def net():
        return (nn.Sequential if how == "torch's own" else Block)(mlp(), Breaking())

    model = Running(loss, net=net, last=partial(nn.Linear, 2, 2))
    if how == "part":
        model.net = torch.compile(model.net, backend=backend)
    elif how in ("in place", "torch's own"):
        model.net.compile(backend=backend)
    elif how == "function":
        start = torch.compile(lambda x: model.net[0](x), backend=backend, fullgraph=True)
        model.call = lambda x: model.net[1](start(x))
    return torch.compile(model, backend=backend) if how == "whole" else model


@pytest.mark.parametrize(
    ("how", "seen"),
    [
        ("part", {"net", "last"}),
        ("in place", {"net", "last"}),
        ("torch's own", {"last"}),
        ("function", {"net.1", "net.1.inner", "last"}),
        ("whole", set()),
    ],
)
@pytest.mark.parametrize("log_freq", [1, 2])
@pytest.mark.filterwarnings("ignore:log='activations' saw no")
def test_compiled_model_is_not_compiled_again(how, seen, log_freq):
    def train(*callbacks):
        torch.compiler.reset()
        counter = CompileCounter()
        torch._dynamo.utils.counters.clear()
        rows = run(model := compiled(how, counter), *callbacks, max_steps=4)
        counts = counter.frame_count, counter.op_count, torch._dynamo.utils.counters["frames"]["total"]
        return rows, counts, weights(model)

    rows, counts, trained = train(WatchCallback(["gradients", "activations"], log_freq))
    _, plain_counts, plain = train()
    assert counts == plain_counts
    assert counts[0]
    assert_identical(trained, plain)
    eager = run(compiled("not", None), WatchCallback("activations", 4), max_steps=4)[3]
    found = of_kind(rows[3], "activation_rms")
    assert found == {name: eager[f"activation_rms/{name}"] for name in seen}


def test_model_that_is_compiled_whole_warns_once():
    model = Running(lambda self, x: self.net(x).sum(), net=mlp)
    with pytest.warns(LightningKitWarning, match="cannot see inside torch.compile") as caught:
        run(torch.compile(model, backend="eager"), WatchCallback("activations", 1), max_steps=2)
    assert sum(each.category is LightningKitWarning for each in caught) == 1


def test_copies_and_pickles_made_in_a_watched_step_have_no_hook_of_ours():
    def loss(self, x):
        torch.save(self.net, file := io.BytesIO())
        assert b"lightning_kit" not in file.getvalue()
        copies.extend([copy.deepcopy(self.net), pickle.loads(pickle.dumps(self.net))])
        return self.net(x).sum() + self.scripted(x).sum()

    copies, model = [], Running(loss, net=mlp, scripted=lambda: torch.jit.script(nn.Linear(128, 1)))
    model.net[3].register_forward_hook(keep)
    callbacks = WatchCallback("activations", 1, modules="net"), WatchCallback("activations", 1)
    make_trainer(*callbacks, logger=pl.loggers.CSVLogger("logs"), max_steps=1).fit(model, loader())
    assert [hooked(each) for each in (*copies, model.net)] == [["3"]] * 3
    assert not any(vars(part._forward_hooks) for part in model.net.modules())


def keep(module, inputs, output):
    return output


@pytest.mark.parametrize("ending", ["error", "cancelled", "unwatched"])
def test_hooks_do_not_outlive_a_batch_that_never_ends(ending):
    class Ending(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if ending == "unwatched":
                return None if batch_idx else callback.unwatch()
            assert hooked(self) == LAYERS
            return -1 if ending == "cancelled" else 1 / 0

    model, callback = Ending(), WatchCallback("activations", 1)
    if ending == "error":
        with pytest.raises(ZeroDivisionError):
            run(model, callback)
    else:
        run(model, callback, max_epochs=1)
    assert not hooked(model)
    assert not torch._dynamo.callback_handler.start_callbacks


def test_a_step_makes_one_transfer_however_many_modules_ran(monkeypatch):
    calls = []
    for name in ("cpu", "item", "tolist", "__bool__", "__float__", "__int__"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, method=method: calls.append(1) or method(self))

    def count(log):
        calls.clear()
        run(Plain(), WatchCallback(log, 1), accumulate_grad_batches=2)
        return len(calls)

    assert count(["gradients", "activations"]) == count("gradients") + 1


def test_modules_may_name_a_layer_without_parameters_and_a_shared_one_is_logged_once():
    assert list(of_kind(first_row(Model(), "head.2"), "activation_rms")) == ["head.2"]
    with pytest.raises(ConfigError, match="matches nothing"):
        watch(Model(), modules="head.2")
    model = Model()
    model.again = model.base
    assert sorted(of_kind(first_row(model), "activation_rms")) == LAYERS


def test_a_metric_is_left_out_whether_or_not_its_call_changes_its_hash():
    class Steady(torchmetrics.MeanMetric):
        __hash__ = object.__hash__

    def loss(self, x):
        out = self.layer(x)
        self.stock(out.detach())
        self.steady(out.detach())
        return out.mean()

    model = Running(loss, layer=partial(nn.Linear, 128, 2), stock=torchmetrics.MeanMetric, steady=Steady)
    assert list(of_kind(first_row(model), "activation_rms")) == ["layer"]


def test_list_of_kinds_from_hydra_and_from_a_command_line():
    parser = ArgumentParser()
    parser.add_subclass_arguments(pl.Callback, "watch")
    typed = [
        "--watch=lightning_kit.WatchCallback",
        "--watch.log=[gradients, activations]",
        "--watch.log_freq=1",
    ]
    config = {"_target_": "lightning_kit.WatchCallback", "log": ["gradients", "activations"], "log_freq": 1}
    expected = first_row(Model()) | run(Model(), WatchCallback("gradients", 1))[0]
    for callback in (instantiate(config), parser.instantiate_classes(parser.parse_args(typed)).watch):
        assert b"omegaconf" not in pickle.dumps(callback)
        assert run(Model(), callback)[0] == expected
    assert not of_kind(run(Model(), WatchCallback("all", 1))[0], "activation_rms")
    with pytest.raises(ConfigError, match="log='activation' is not valid"):
        WatchCallback(["gradients", "activation"])


def test_a_compilation_in_another_thread_hides_no_output():
    is_compiling, has_run = threading.Event(), threading.Event()

    def slow_backend(graph, inputs):
        is_compiling.set()
        has_run.wait(100)
        return graph

    def loss(self, x):
        compiled = pool.submit(torch.compile(lambda x: x.sin(), backend=slow_backend), torch.ones(1))
        is_compiling.wait(100)
        result = self.layer(x).mean()
        has_run.set()
        compiled.result()
        return result

    with ThreadPoolExecutor() as pool:
        rows = run(Running(loss, layer=nn.PReLU), WatchCallback("activations", 1))
    assert "activation_rms/layer" in str(rows)
