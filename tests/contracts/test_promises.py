"""Adding the callbacks is all it takes; any subset works in any order; training is undisturbed."""

import copy
import itertools
import pickle
import random
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch

from lightning_kit import (
    ExactResume,
    ExecutableMetadataCallback,
    WatchCallback,
    load_executable,
    load_weights,
    read_metadata,
    reconstruct_ema,
)
from tests.averaging import averaged, training
from tests.contracts.kit import BUILDERS, Sensitive, kit, seed
from tests.helpers import Model, Steps, assert_identical, fit, loader, make_trainer, weights
from tests.versions import has


class UnifiedModel(Steps, lightning.pytorch.LightningModule):
    pass


class Noisy(Sensitive, Model):
    pass


class UnifiedNoisy(Sensitive, UnifiedModel):
    pass


MODELS = {pytorch_lightning: (Model, Noisy), lightning.pytorch: (UnifiedModel, UnifiedNoisy)}
SETS = {None: "training", "ema": "ema", "posthoc": "posthoc-0.1"}
X = next(iter(loader()))[0]

both_namespaces = pytest.mark.parametrize("namespace", MODELS, ids=lambda each: each.__name__)


def covering_cases(strength):
    """Cases in which any `strength` of the callbacks and the namespace occur in every combination."""
    factors = [*BUILDERS, "unified"]
    settings = (
        dict(zip(factors, row, strict=True)) for row in itertools.product((0, 1), repeat=len(factors))
    )
    covers = {}
    for setting in settings:
        if names := tuple(name for name in BUILDERS if setting[name]):
            namespace = list(MODELS)[setting["unified"]]
            covers[names, namespace] = set(itertools.combinations(setting.items(), strength))
    # Each alone and all together come first, as they are what most people run.
    cases = [((name,), pytorch_lightning) for name in BUILDERS] + [(tuple(BUILDERS), each) for each in MODELS]
    missing = set().union(*covers.values()).difference(*(covers[case] for case in cases))
    while missing:
        cases.append(max(covers, key=lambda case: len(covers[case] & missing)))
        missing -= covers[cases[-1]]
    return [pytest.param(names, each, id=f"{'+'.join(names)}-{each.__name__}") for names, each in cases]


def run(namespace, model, folder, callbacks, **options):
    saver = namespace.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    logger = namespace.loggers.CSVLogger(folder, name="", version="logs")
    seed()
    return fit(
        model, *callbacks, saver, lightning=namespace, logger=logger, num_sanity_val_steps=1, **options
    )


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Each set of weights from a run with at most one callback, and the same beside ExactResume."""
    results = {}
    for beside in ([], ["resume"]) if has("ExactResume") else ([],):
        folder, found = tmp_path_factory.mktemp("alone"), {}
        for name, which in SETS.items():
            run(
                pytorch_lightning,
                model := Noisy(),
                folder / which,
                kit(folder, filter(None, [name, *beside])),
            )
            found[which] = averaged(model, which)
        heads = [each["head.3.weight"] for each in (*found.values(), weights(Noisy()))]
        assert not any(torch.equal(*pair) for pair in itertools.combinations(heads, 2))
        results[bool(beside)] = found
    return results


@pytest.mark.parametrize(("subset", "namespace"), covering_cases(4))
def test_any_subset_in_a_shuffled_order(subset, namespace, alone):
    names = random.Random(f"{subset}{namespace.__name__}").sample(subset, len(subset))
    build, expected = MODELS[namespace][1], alone["resume" in names]
    trainer = run(namespace, model := build(), "run", kit("run", names))
    assert_identical(training(model), expected["training"])
    for name in SETS.keys() & names:
        assert_identical(averaged(model, SETS[name]), expected[SETS[name]])

    scored = build().eval()
    scored.load_state_dict(expected["ema" if "ema" in names else "training"])
    score = make_trainer(lightning=namespace).test(scored, loader(1))
    assert trainer.test(model, loader(1)) == score
    other_base = build(seed=1)
    new_trainer = make_trainer(*kit("test", reversed(names)), lightning=namespace)
    assert new_trainer.test(other_base, loader(1), ckpt_path="run/epoch=1.ckpt") == score
    assert_identical(training(other_base), expected["training"])
    assert_identical([weights(model), weights(other_base)], [weights(scored)] * 2)

    assert bool(read_metadata("run/epoch=1.ckpt")["omitted"]) == ("small" in names)
    if "small" not in names:
        assert_identical(weights(build.load_from_checkpoint("run/epoch=1.ckpt")), weights(scored))
    if "executable" in names and has("An executable"):
        torch.testing.assert_close(load_executable("run/model.pt2")(X), scored(X).detach())


def leaves(value, path=()):
    if not isinstance(value, dict | list | tuple) or not value:
        return [(path, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, child in items for leaf in leaves(child, (*path, key))]


@both_namespaces
def test_order_changes_no_file_and_no_resume(namespace):
    build, results = MODELS[namespace][0], []
    for number in range(3):
        names, folder = random.Random(number).sample(list(BUILDERS), len(BUILDERS)), f"run{number}"
        run(namespace, whole := build(), folder, kit(folder, names))
        run(
            namespace,
            resumed := build(seed=1),
            "resumed",
            kit(folder, names[::-1]),
            ckpt_path=f"{folder}/epoch=0.ckpt",
        )
        for which in SETS.values():
            assert_identical(averaged(resumed, which), averaged(whole, which))

        checkpoint = torch.load(f"{folder}/epoch=1.ckpt", weights_only=True)
        ours = checkpoint["lightning_kit"]
        del ours["metadata"]["machine"]  # It names the folder.
        for progress in ours["averages"]["progress"].values():
            del progress["run"], progress["snapshots"]  # Each run has a random id.
        stored = dict(
            leaves({key: checkpoint[key] for key in ("state_dict", "optimizer_states", "lightning_kit")})
        )
        tensors = {key: stored.pop(key) for key in list(stored) if isinstance(stored[key], torch.Tensor)}
        tensors |= {"post-hoc": reconstruct_ema(f"{folder}/posthoc", 0.08)}
        if has("An executable"):
            tensors |= {"executable": load_executable(f"{folder}/model.pt2")(X)}
        rows = sorted(Path(folder, "logs/metrics.csv").read_text().splitlines())
        results.append(
            (tensors, (list(tensors), stored, rows, Path(folder, "logs/hparams.yaml").read_text()))
        )
    for tensors, plain in results[1:]:
        assert_identical(tensors, results[0][0])
        assert plain == results[0][1]


@both_namespaces
def test_module_stays_picklable_copyable_compilable_and_exportable_during_the_run(namespace):
    outputs = []

    def use(trainer, module, *_):
        if trainer.global_step == 1 or trainer.validating:
            data = pickle.dumps(module)
            twin = copy.deepcopy(module).eval()
            assert len(data) < 1.1 * len(pickle.dumps(MODELS[namespace][0]())) + 20_000
            assert b"lightning_kit." not in data
            module.eval()
            outputs.append([each(X) for each in (twin, pickle.loads(data).eval())])
            outputs[-1].append(torch.compile(module.forward, backend="eager", fullgraph=True)(X))
            outputs[-1].append(torch.export.export(module, (X,)).module()(X))
            module.train(trainer.training)

    user = namespace.callbacks.LambdaCallback(on_train_batch_end=use, on_validation_batch_end=use)
    run(namespace, MODELS[namespace][0](), "run", [*kit("run"), user], max_epochs=1)
    assert len(outputs) == 2
    for first, *others in outputs:
        assert_identical(others, [first] * 3)


@both_namespaces
def test_all_callbacks_resume_exactly_in_either_order(namespace):
    def callbacks():
        others = kit("run", [name for name in BUILDERS if name not in ("executable", "resume")])
        return [*others, ExecutableMetadataCallback(), ExactResume(), WatchCallback(None)]

    build = MODELS[namespace][1]
    saver = namespace.callbacks.ModelCheckpoint("steps", "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = run(namespace, whole := build(), "run", [*callbacks(), saver])
    assert pickle.loads(pickle.dumps(trainer)).global_step == 8
    for order in (1, -1):
        run(
            namespace,
            resumed := build(seed=1),
            "resumed",
            callbacks()[::order],
            ckpt_path="steps/step=3.ckpt",
        )
        for name in ("training", "ema", "posthoc-0.1"):
            assert_identical(averaged(resumed, name), averaged(whole, name))
    load_weights(loaded := build(), "run/epoch=1.ckpt", weights="posthoc-0.1")
    assert_identical(weights(loaded), averaged(whole, "posthoc-0.1"))
