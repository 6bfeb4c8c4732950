"""An imported run goes on to the average that its own library reaches without a break."""

from pathlib import Path

import ema_pytorch
import lightning.pytorch
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_ema import ExponentialMovingAverage

from lightning_kit import (
    ConfigError,
    EMACallback,
    LightningKitWarning,
    TrainableOnlyCheckpoint,
    import_checkpoint,
    load_weights,
    read_metadata,
    use_weights,
)
from lightning_kit.cli import main
from tests.averaging import averaged
from tests.helpers import assert_identical, weights
from tests.others import Keeping, Plain, after, floats, holding, printed_callbacks, source_file, train
from tests.versions import EMAWeightAveraging, resumes_after_its_batch

SETTINGS = {"beta": 0.8, "update_after_step": 4, "update_every": 3, "inv_gamma": 2.0, "power": 0.75}


@pytest.fixture
def go_on(capsys):
    def go_on(path, old, expected, *, new=None, model=None, **settings):
        import_checkpoint(path, "ours.ckpt", model=model)
        new, text = new or Plain(), capsys.readouterr().out
        train(new, *printed_callbacks(text, **settings), ckpt_path="ours.ckpt")
        with use_weights(new, "training"):
            assert_identical(weights(new.net), weights(old))
        average = {k.removeprefix("net."): t for k, t in averaged(new).items() if k.startswith("net.")}
        torch.testing.assert_close(floats(average), floats(expected), rtol=1e-5, atol=1e-6)
        assert any(not torch.allclose(average[name], p, atol=1e-3) for name, p in old.named_parameters())
        return text

    return go_on


def with_ema_pytorch(*, base=Plain, name="ema", key=None, hook="on_train_batch_end", **settings):
    def build(module):
        return ema_pytorch.EMA(module.net, **{**SETTINGS, **settings})

    return holding(build, lambda ema, _: ema.update(), base=base, name=name, key=key, hook=hook)


def test_a_run_with_ema_pytorch_goes_on_as_if_it_had_never_left():
    trainer = train(old := with_ema_pytorch())
    result = CliRunner().invoke(main, "import epoch=1.ckpt ours.ckpt", catch_exceptions=False)
    assert "does not store these settings" in result.output
    resumed = train(new := Plain(), *printed_callbacks(result.output, **SETTINGS), ckpt_path="ours.ckpt")
    assert resumed.global_step == trainer.global_step
    with use_weights(new, "training"):
        assert_identical(weights(new.net), weights(old.net))
    assert_identical(*(each.optimizers[0].state_dict()["state"] for each in (resumed, trainer)))
    expected = {f"net.{key}": tensor for key, tensor in floats(old.ema.ema_model.state_dict()).items()}
    torch.testing.assert_close(floats(averaged(new)), expected, rtol=1e-5, atol=1e-6)
    facts = read_metadata("ours.ckpt")
    assert (facts["evaluated"], facts["layout"]) == ("ema", None)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("epoch=0.ckpt", {"update_after_step": 6}),  # while it still copies
        ("epoch=2.ckpt", {"name": "shadow", "include_online_model": False, "update_every": 1}),
        # Saved before the module's hook has updated.
        pytest.param("step=8.ckpt", {"update_every": 1}, marks=resumes_after_its_batch),
        pytest.param(
            "step=8.ckpt", {"update_every": 1, "hook": "optimizer_step"}, marks=resumes_after_its_batch
        ),
        ("epoch=1.ckpt", {"key": "once_more"}),
    ],
)
def test_ema_pytorch_however_it_is_held_and_whenever_it_is_saved(go_on, path, options):
    train(old := with_ema_pytorch(**options))
    expected = getattr(old, options.get("name", "ema")).ema_model.state_dict()
    assert "counted" not in go_on(path, old.net, expected, **{**SETTINGS, **options})


def test_ema_pytorch_in_a_callback(go_on):
    old = Plain()
    train(old, Keeping(ema := ema_pytorch.EMA(old.net, **SETTINGS), lambda ema, _: ema.update()))
    go_on("epoch=1.ckpt", old.net, ema.ema_model.state_dict(), **SETTINGS)
    assert "Keeping" not in torch.load("ours.ckpt")["callbacks"]


def test_the_same_arguments_follow_ema_pytorch_from_the_first_step():
    ours = EMACallback(0.8, warmup="ema_pytorch", start_step=4, every_n_steps=3, inv_gamma=2.0, power=0.75)
    train(old := with_ema_pytorch(), ours)
    torch.testing.assert_close(averaged(old)["net.2.weight"], old.ema.ema_model[2].weight)


class OnlyInside(Plain):
    def __init__(self):
        super().__init__()
        self.ema = ema_pytorch.EMA(self._modules.pop("net"), **SETTINGS)

    net = property(lambda self: self._modules.get("net") or self.ema.online_model)

    def on_train_batch_end(self, *_):
        self.ema.update()

    def __setattr__(self, name, value):
        self._modules.update(net=value) if name == "net" else super().__setattr__(name, value)


def test_a_network_that_stood_only_inside_the_average_goes_where_the_model_has_it(go_on):
    train(old := OnlyInside())
    with pytest.raises(ConfigError, match=r"only inside its old average.*model="):
        import_checkpoint("epoch=1.ckpt", "ours.ckpt")
    go_on("epoch=1.ckpt", old.net, old.ema.ema_model.state_dict(), model=Plain(), **SETTINGS)


class Frozen(Plain):
    def network(self):
        net = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 8), nn.Linear(8, 8), nn.Linear(8, 2))
        net[0].requires_grad_(False)
        return net


class Grouped(Frozen):
    def configure_optimizers(self):
        groups = [[p for p in self.parameters() if (p.dim() > 1) == is_matrix] for is_matrix in (True, False)]
        return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=0.02)


class Named(Grouped):
    def configure_optimizers(self):
        return torch.optim.Adam(sorted(self.named_parameters()), lr=0.02)


class Stateless(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class NetworkAlone(Frozen):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=0.02)


class WithHead(Frozen):
    """Its head trains too, is not averaged, and comes after the average in `parameters()`."""

    def setup(self, stage):
        self.head = nn.Linear(2, 2, bias=False)
        nn.init.eye_(self.head.weight)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.head(self.net(batch[0])), batch[1])


@pytest.mark.parametrize("base", [Frozen, Grouped, Named, Stateless, NetworkAlone, WithHead])
def test_the_old_copy_leaves_the_optimizer(go_on, base):
    train(old := with_ema_pytorch(base=base))
    go_on("epoch=1.ckpt", old.net, old.ema.ema_model.state_dict(), new=(new := base()), **SETTINGS)
    if base is WithHead:
        assert_identical(averaged(new)["head.weight"], old.head.weight.detach())


def test_an_optimizer_in_which_the_copy_cannot_be_found_is_refused():
    class Both(WithHead, Grouped):
        pass

    train(with_ema_pytorch(base=Both), epochs=1)
    with pytest.raises(ConfigError, match="also lists the old average's copy"):
        import_checkpoint("epoch=0.ckpt", "ours.ckpt")
    assert not Path("ours.ckpt").exists()


def test_a_small_checkpoint_is_imported_whole(go_on):
    train(old := with_ema_pytorch(base=NetworkAlone), TrainableOnlyCheckpoint())
    assert read_metadata("epoch=1.ckpt")["omitted"]
    go_on("epoch=1.ckpt", old.net, old.ema.ema_model.state_dict(), new=NetworkAlone(), **SETTINGS)


class WithCodebook(Plain):
    def network(self):
        net = super().network()
        net.register_buffer("usage", torch.zeros(2))
        return net

    def training_step(self, batch, batch_idx):
        self.net.usage += batch[1].mean(0)
        return super().training_step(batch, batch_idx)


def test_the_model_tells_which_buffers_were_averaged(go_on, capsys):
    train(old := with_ema_pytorch(base=WithCodebook))
    expected = old.ema.ema_model.state_dict()
    go_on("epoch=1.ckpt", old.net, expected, new=WithCodebook(), model=WithCodebook(), **SETTINGS)
    import_checkpoint("epoch=1.ckpt", "ours.ckpt")
    assert "name them in buffers=" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "counts"),
    [("epoch=1.ckpt", False), pytest.param("step=8.ckpt", True, marks=resumes_after_its_batch)],
)
def test_torch_ema(go_on, path, counts):
    def build(module):
        return ExponentialMovingAverage(module.parameters(), 0.6, use_num_updates=counts)

    train(old := holding(build, lambda ema, _: ema.update(), key="anything"))
    go_on(path, old.net, after(old.ema.copy_to, old))
    assert "anything" not in torch.load("ours.ckpt")
    with pytest.warns(LightningKitWarning, match="To keep its torch-ema average, use `lightning-kit import`"):
        train(Plain(), EMACallback(), ckpt_path=path, epochs=2)


def test_torch_ema_saved_with_the_average_swapped_in(go_on):
    old = Plain()
    ema = ExponentialMovingAverage(old.parameters(), 0.6)
    trainer = train(old, keeping := Keeping(ema, lambda ema, _: ema.update()), epochs=2)
    with ema.average_parameters():
        trainer.save_checkpoint("swapped.ckpt")
    assert read_metadata("swapped.ckpt")["evaluated"] == "ema"
    train(old, keeping, ckpt_path="epoch=1.ckpt")
    assert "collected_params" in go_on("swapped.ckpt", old.net, after(ema.copy_to, old))


class Trainable(Frozen):
    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.02)


@pytest.mark.parametrize(("base", "use_buffers"), [(Plain, False), (Plain, True), (Trainable, False)])
def test_averaged_model(go_on, base, use_buffers):
    def build(module):
        return AveragedModel(module.net, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=use_buffers)

    train(old := holding(build, lambda swa, module: swa.update_parameters(module.net), base=base, name="swa"))
    model = base() if base is Trainable else None
    go_on("epoch=1.ckpt", old.net, old.swa.module.state_dict(), new=base(), model=model, decay=0.7)


def test_the_advice_for_an_equal_average_holds(capsys):
    train(old := holding(lambda m: AveragedModel(m.net), lambda swa, m: swa.update_parameters(m.net)))
    import_checkpoint("epoch=1.ckpt", "ours.ckpt")
    advice = capsys.readouterr().out.split("an equal average, pass ")[1].split(".\n")[0]
    train(new := Plain(), *printed_callbacks(f"    EMACallback({advice})"), ckpt_path="ours.ckpt")
    torch.testing.assert_close(averaged(new)["net.2.weight"], old.ema.module[2].weight)


@pytest.mark.parametrize("every", [1, 3])
def test_lightnings_own(go_on, every):
    train(old := Plain(), EMAWeightAveraging(decay=0.7, update_every_n_steps=every))
    expected = weights(old.net)  # It leaves the average in the module.
    load_weights(old, "epoch=3.ckpt", weights="training")
    go_on("epoch=1.ckpt", old.net, expected, decay=0.7, update_every_n_steps=every)


class Forgetful(Plain):
    strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.1.num_batches_tracked"]


@pytest.mark.parametrize("is_imported", [False, True])
def test_lightnings_own_keeps_its_phase_with_or_without_an_import(is_imported):
    train(old := Forgetful(), EMAWeightAveraging(decay=0.7, update_every_n_steps=3))
    if is_imported:
        import_checkpoint("epoch=2.ckpt", "ours.ckpt")
    average = EMACallback(0.7 ** (1 / 3), warmup="none", every_n_steps=3)
    train(new := Forgetful(), average, ckpt_path="ours.ckpt" if is_imported else "epoch=2.ckpt")
    torch.testing.assert_close(floats(averaged(new)), floats(weights(old)))


def test_two_averages_keep_their_names(capsys):
    old = Plain()
    old.fast, old.slow = (ema_pytorch.EMA(old.net, **{**SETTINGS, "beta": beta}) for beta in (0.2, 0.8))
    old.on_train_batch_end = lambda *_: (old.fast.update(), old.slow.update())
    train(old)
    import_checkpoint("epoch=1.ckpt", "ours.ckpt")
    text = capsys.readouterr().out
    fast, slow = (
        printed_callbacks(text, **SETTINGS | {"beta": 0.2})[0],
        printed_callbacks(text, **SETTINGS)[1],
    )
    train(new := Plain(), fast, slow, ckpt_path="ours.ckpt")
    for name in ("fast", "slow"):
        torch.testing.assert_close(
            averaged(new, name)["net.2.weight"], getattr(old, name).ema_model[2].weight
        )


def test_an_average_that_was_not_updated_once_a_step_is_pointed_out(capsys):
    train(holding(lambda m: ema_pytorch.EMA(m.net), lambda ema, _: (ema.update(), ema.update())), epochs=1)
    import_checkpoint("epoch=0.ckpt", "ours.ckpt")
    assert "counted 8 calls in 4 steps" in capsys.readouterr().out


def test_nothing_to_import_and_nowhere_to_write_are_refused():
    train(Plain(), epochs=1)
    for out, message in (("ours.ckpt", "nothing to import"), ("epoch=0.ckpt", "no way back")):
        result = CliRunner().invoke(main, ["import", "epoch=0.ckpt", out])
        assert (result.exit_code, message in result.output) == (2, True)


# The libraries below are installed by `nox -s libraries`.


@pytest.mark.parametrize(
    ("path", "settings"),
    [
        ("epoch=0.ckpt", {"update_after_step": 6}),
        ("epoch=1.ckpt", {"update_after_step": 7}),
        pytest.param("step=8.ckpt", {"update_after_step": 6}, marks=resumes_after_its_batch),
        ("epoch=1.ckpt", {"update_after_step": 2, "use_ema_warmup": True, "inv_gamma": 3, "power": 0.75}),
        ("epoch=0.ckpt", {"min_decay": 0.5}),
    ],
)
def test_diffusers(go_on, path, settings):
    average = pytest.importorskip("diffusers.training_utils").EMAModel
    old = holding(
        lambda m: average(m.parameters(), 0.9, **settings), lambda ema, m: ema.step(m.parameters()), key="e"
    )
    train(old)
    go_on(path, old.net, after(lambda: old.ema.copy_to(old.parameters()), old))


@pytest.mark.parametrize("counts", [True, False])
def test_latent_diffusion(go_on, counts):
    average = source_file("ldm", "modules/ema.py").LitEma
    train(old := holding(lambda m: average(m.net, 0.6, counts), lambda ema, m: ema(m.net), name="model_ema"))
    go_on("epoch=1.ckpt", old.net, after(lambda: old.model_ema.copy_to(old.net), old))


def test_timm_as_a_submodule_and_in_a_callback(go_on):
    average = source_file("timm", "utils/model_ema.py").ModelEmaV2
    train(old := holding(lambda m: average(m.net, 0.7), lambda ema, m: ema.update(m.net), name="model_ema"))
    go_on("epoch=1.ckpt", old.net, old.model_ema.module.state_dict(), decay=0.7)
    old = Plain()
    train(old, Keeping(ema := average(old.net, 0.7), lambda ema, m: ema.update(m.net), "state_dict_ema"))
    go_on("epoch=1-v1.ckpt", old.net, ema.module.state_dict(), decay=0.7)


def test_the_advice_for_timms_warmup_holds(capsys):
    settings = {"update_after_step": 2, "warmup_gamma": 2.0, "warmup_power": 0.75}
    average = source_file("timm", "utils/model_ema.py").ModelEmaV3
    old = holding(
        lambda m: average(m.net, 0.9, use_warmup=True, **settings),
        lambda ema, m: ema.update(m.net, m.global_step),
    )
    train(old)
    import_checkpoint("epoch=1.ckpt", "ours.ckpt")
    advice = capsys.readouterr().out.split("With use_warmup, pass ")[1].split(".\n")[0]
    train(
        new := Plain(),
        *printed_callbacks(f"    EMACallback(0.9, {advice})", **settings),
        ckpt_path="ours.ckpt",
    )
    torch.testing.assert_close(averaged(new)["net.2.weight"], old.ema.module[2].weight)


@pytest.mark.parametrize("waited", [2, 11])
def test_timms_wait_counts_without_its_warmup(waited, capsys):
    """The file is from step 8."""
    average = source_file("timm", "utils/model_ema.py").ModelEmaV3
    old = holding(
        lambda m: average(m.net, 0.9, update_after_step=waited),
        lambda ema, m: ema.update(m.net, m.global_step),
    )
    train(old)
    import_checkpoint("epoch=1.ckpt", "ours.ckpt")
    advice = capsys.readouterr().out.split("update, pass ")[1].split(". ")[0]
    imported = printed_callbacks(f"    EMACallback(0.9, {advice})", update_after_step=waited)
    train(new := Plain(), *imported, ckpt_path="ours.ckpt")
    train(fresh := Plain(), EMACallback(0.9, warmup="none", start_step=waited + 1))  # as the docs have it
    for module in (new, fresh):
        torch.testing.assert_close(averaged(module)["net.2.weight"], old.ema.module[2].weight)


@pytest.mark.parametrize(("every", "has_sibling"), [(1, True), (3, True), (3, False)])
def test_nemo(go_on, every, has_sibling):
    callback = source_file("nemo", "collections/common/callbacks/ema.py").EMA(0.7, every_n_steps=every)

    class Old(lightning.pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Plain().net

        training_step, configure_optimizers = Plain.training_step, Plain.configure_optimizers

    class Saver(lightning.pytorch.callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            """The two saves of NeMoModelCheckpoint, which needs all of NeMo."""
            with callback.save_original_optimizer_state(trainer):
                super()._save_checkpoint(trainer, filepath)
            with callback.save_ema_model(trainer):
                super()._save_checkpoint(trainer, filepath.replace(".ckpt", "-EMA.ckpt"))

    saver = Saver(".", "nemo{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    trainer = train(old := Old(), callback, saver, lightning=lightning.pytorch)
    with callback.save_ema_model(trainer):
        expected = weights(old.net)
    go_on("nemo1.ckpt" if has_sibling else "epoch=1.ckpt", old.net, expected)
    for path in ("nemo3.ckpt", "nemo3-EMA.ckpt", "epoch=3.ckpt"):
        load_weights(new := Plain(), path, weights="ema")
        assert_identical(weights(new.net), expected)
    with pytest.raises(ConfigError, match="name the file without -EMA"):
        import_checkpoint("nemo1-EMA.ckpt", "ours.ckpt")
