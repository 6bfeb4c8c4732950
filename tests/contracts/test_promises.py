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
    PostHocEMACallback,
    WatchCallback,
    load_executable,
    load_weights,
    read_metadata,
)
from tests.averaging import averaged
from tests.contracts.kit import BUILDERS, Sensitive, kit, seed
from tests.helpers import Model, Steps, assert_identical, fit, loader, make_trainer, weights


class UnifiedModel(Steps, lightning.pytorch.LightningModule):
    pass


class Noisy(Sensitive, Model):
    pass


class UnifiedNoisy(Sensitive, UnifiedModel):
    pass


MODELS = {pytorch_lightning: (Model, Noisy), lightning.pytorch: (UnifiedModel, UnifiedNoisy)}
SUBSETS = [names for size in range(1, 6) for names in itertools.combinations(BUILDERS, size)]
X = next(iter(loader()))[0]

both_namespaces = pytest.mark.parametrize("namespace", MODELS, ids=lambda each: each.__name__)


def run(namespace, model, folder, callbacks, **options):
    saver = namespace.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    logger = namespace.loggers.CSVLogger(folder, name="", version="logs")
    seed()
    return fit(
        model, *callbacks, saver, lightning=namespace, logger=logger, num_sanity_val_steps=1, **options
    )


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The training weights of a run without the kit, and the average of a run with EMACallback alone."""
    folder, plain, with_ema = tmp_path_factory.mktemp("expected"), Noisy(), Noisy()
    run(pytorch_lightning, plain, folder / "plain", [])
    run(pytorch_lightning, with_ema, folder / "ema", kit(folder, ["ema"]))
    assert not torch.equal(plain.head[3].weight, Noisy().head[3].weight)
    assert not torch.equal(plain.head[3].weight, averaged(with_ema)["head.3.weight"])
    return weights(plain), averaged(with_ema)


@both_namespaces
@pytest.mark.parametrize("subset", SUBSETS, ids="+".join)
def test_every_subset_in_a_shuffled_order(namespace, subset, expected):
    names = random.Random(f"{subset}{namespace.__name__}").sample(subset, len(subset))
    build = MODELS[namespace][1]
    trainer = run(namespace, model := build(), "run", kit("run", names))
    assert_identical(weights(model), expected[0])

    scored = build().eval()
    scored.load_state_dict(expected["ema" in names])
    score = make_trainer(lightning=namespace).test(scored, loader(1))
    assert trainer.test(model, loader(1)) == score
    other_base = build(seed=1)
    new_trainer = make_trainer(*kit("test", reversed(names)), lightning=namespace)
    assert new_trainer.test(other_base, loader(1), ckpt_path="run/epoch=1.ckpt") == score
    assert_identical(weights(other_base), expected[0])

    assert bool(read_metadata("run/epoch=1.ckpt")["omitted"]) == ("small" in names)
    if "small" not in names:
        assert_identical(weights(build.load_from_checkpoint("run/epoch=1.ckpt")), weights(scored))
    if "executable" in names:
        torch.testing.assert_close(load_executable("run/model.pt2")(X), scored(X).detach())


@both_namespaces
def test_order_changes_no_file_and_no_resume(namespace):
    build, results = MODELS[namespace][0], []
    for number in range(3):
        names, folder = random.Random(number).sample(list(BUILDERS), 5), f"run{number}"
        run(namespace, whole := build(), folder, kit(folder, names))
        run(
            namespace,
            resumed := build(seed=1),
            "resumed",
            kit(folder, names[::-1]),
            ckpt_path=f"{folder}/epoch=0.ckpt",
        )
        assert_identical((weights(resumed), averaged(resumed)), (weights(whole), averaged(whole)))

        checkpoint = torch.load(f"{folder}/epoch=1.ckpt", weights_only=True)
        ours = checkpoint["lightning_kit"]
        del ours["metadata"]["machine"]  # It names the folder.
        rows = sorted(Path(folder, "logs/metrics.csv").read_text().splitlines())
        results.append(
            (repr((checkpoint["state_dict"], ours)), rows, Path(folder, "logs/hparams.yaml").read_text())
        )
    assert results[0] == results[1] == results[2]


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
def test_all_seven_resume_exactly_in_either_order(namespace):
    def callbacks():
        posthoc = PostHocEMACallback(snapshot_every_n_steps=2, dirpath="posthoc")
        others = kit("run", ["ema", "small", "watch", "hparams"])
        return [*others, ExecutableMetadataCallback(), posthoc, ExactResume(), WatchCallback(None)]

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
