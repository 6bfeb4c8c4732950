"""A marker goes in by every route. Then all that the callbacks and commands wrote or printed is searched."""

import base64
import hashlib
import io
import logging
import pickle
import shlex
import sys
import warnings
import zipfile
import zlib
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import pytorch_lightning as pl
import torch
import xxhash
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader

import lightning_kit as kit
from lightning_kit.cli import main
from tests import wandb_log
from tests.contracts.kit import BUILDERS
from tests.helpers import make_trainer
from tests.versions import has

# Lightning keeps these in its own entries of a checkpoint.
LIGHTNINGS = {"module_key", "module_copy", "module_extra_key", "module_fetched", "datamodule_key", "unlogged"}
LIGHTNINGS |= {"folder_password"}
ROUTES = LIGHTNINGS | {"config_key", "config_url", "environment", "interpolation", "resolver", "extras"}
ROUTES |= {"command_line", "argument_password", "query", "batch_text", "buffer"}
RUNS = ("a", "b")  # Their markers differ, so that `ls` and `diff` have them to show.


def marker(route, run):
    return "Z9" + hashlib.sha256(f"{route} of {run}".encode()).hexdigest()[:18]


def disguises(text):
    """The marker, its usual encodings, and the digests against which a guess could be checked."""
    data = text.encode()
    yield from (data, text.encode("utf-16-le"), text.encode("utf-32-le"), data.hex().encode())
    for shift in range(3):
        yield base64.b64encode(bytes(shift) + data)[4:-4]
    digests = [hashlib.new(name, data).digest() for name in ("md5", "sha1", "sha256", "blake2b")]
    digests += [each(data).digest() for each in (xxhash.xxh32, xxhash.xxh64, xxhash.xxh3_64, xxhash.xxh3_128)]
    for digest in (*digests, zlib.crc32(data).to_bytes(4)):
        number = int.from_bytes(digest)
        yield from (digest[:8].hex().encode(), str(number).encode())
        # Four bytes alone would turn up among the weights by chance.
        yield from [digest[:8], digest[::-1][:8]] if len(digest) > 4 else [pickle.dumps(number, 2)[2:-1]]


def routes_in(data):
    found = {route for route in ROUTES for run in RUNS if any(each in data for each in DISGUISES[route, run])}
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            found = found.union(*(routes_in(archive.read(name)) for name in archive.namelist()))
    return found


DISGUISES = {(route, run): list(disguises(marker(route, run))) for route in ROUTES for run in RUNS}


class Captioned(pl.LightningModule):
    def __init__(self, queued, **settings):
        super().__init__()
        self.save_hyperparameters(ignore="queued")
        torch.manual_seed(0)
        self.base = nn.Linear(128, 128).requires_grad_(False)
        self.head = nn.Linear(128, 1)
        self.register_buffer("queue", torch.tensor(list(queued.encode()), dtype=torch.uint8))

    def forward(self, batch):
        return self.head(self.base(batch["x"]))

    def training_step(self, batch):
        return self(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self(batch).square().mean(), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.01)


class Data(pl.LightningDataModule):
    def __init__(self, caption, url, is_logged, **settings):
        super().__init__()
        self.save_hyperparameters(ignore=["caption", "url", "is_logged"], logger=is_logged)
        self.samples = [{"x": x, "caption": caption, "url": url} for x in torch.rand(8, 128) + is_logged]
        self.samples[5]["x"][0] = torch.nan  # The guard names its URL.

    def train_dataloader(self):
        return DataLoader(self.samples, batch_size=2)

    def val_dataloader(self):
        return DataLoader(self.samples[:2], batch_size=2)


def folder_of(run):
    return f"memory://me:{marker('folder_password', run)}@leaks-{run}"


def train(run, patch, *, with_kit):
    """A fit and its resume, from a config as Hydra would hand it over. Returns the callbacks."""
    mark = {route: marker(route, run) for route in ROUTES}
    patch.setenv("SERVICE_TOKEN", mark["environment"])
    patch.setenv("LOGIN", mark["interpolation"])
    patch.setattr(sys, "argv", ["train.py", f"db.password={mark['command_line']}", folder_of(run)])
    OmegaConf.register_new_resolver("vault", mark.get, replace=True)
    own = {"api_key": mark["module_key"], "source": f"from {mark['module_copy']}"}
    own |= {"patient": mark["module_extra_key"], "access": "${vault:module_fetched}"}
    config = OmegaConf.create(
        {
            "model": own,
            "credentials": {"id": mark["config_key"], "copied": mark["module_copy"]},
            "notes": [mark["environment"], mark["command_line"], "${oc.env:LOGIN}", "${vault:resolver}"],
            "data": f"zip://a::https://me:{mark['config_url']}@host/a.zip?sig={mark['query']}",
            "root": folder_of(run),
        }
    )
    is_logged = run == "a"
    settings = {"password": mark["datamodule_key"]} if is_logged else {"cohort": mark["unlogged"]}
    data = Data(mark["batch_text"], f"https://host/1.png?code={mark['query']}", is_logged, **settings)
    loggers = [pl.loggers.CSVLogger(f"logs/{run}"), pl.loggers.TensorBoardLogger(f"logs/{run}", "board")]
    loggers += [pl.loggers.WandbLogger(save_dir=Path.cwd())] if with_kit and is_logged else []
    for epochs in (1, 2) if with_kit else (1,):  # Lightning alone takes a config in a file only on trust.
        callbacks = [pl.callbacks.ModelCheckpoint(folder_of(run), monitor="val_loss", save_last=True)]
        if with_kit:
            elsewhere = f"memory://me:{mark['argument_password']}@leaks-{run}-out"
            callbacks += [build(elsewhere) for name, build in BUILDERS.items() if name != "hparams"]
            extras = {"hf_token": mark["extras"]}
            callbacks.append(kit.HparamLogger(config, extras=extras, extra_secret_keys="patient"))
        model = Captioned(mark["buffer"], **config.model, nested=OmegaConf.create({"at": "${oc.env:LOGIN}"}))
        options = {"logger": loggers, "default_root_dir": folder_of(run), "log_every_n_steps": 1}
        trainer = make_trainer(*callbacks, max_epochs=epochs, **options)
        trainer.fit(model, data, ckpt_path=f"{folder_of(run)}/last.ckpt" if epochs == 2 else None)
        config.root += "/moved"
    trainer.save_checkpoint(f"local/{run}.ckpt")
    kit.close_loggers(loggers)
    return callbacks[1:]


def commands():
    """Each with the exit code that shows that it did its work."""
    a, b = (f"{folder_of(run)}/last.ckpt" for run in RUNS)
    elsewhere = f"memory://me:{marker('argument_password', 'a')}@leaks-a-out"
    missing = f"memory://leaks-none/a.ckpt?access_token={marker('query', 'a')}"
    readers = [f"inspect {a}", f"verify {a}", f"ls {folder_of('a')}", "ls local", f"diff {a} {b}"]
    readers += [f"average {a} {b} --out out/mean.ckpt", "plot logs/a/lightning_logs/version_0"]
    readers += [f"{name} {elsewhere}/model.pt2" for name in ("inspect", "verify") if has("An executable")]
    working = [f"{command} {option}" for command in readers for option in ("", "--json")]
    working += [f"export {a} out/a.safetensors", f"export {a} out/a.ckpt --format lightning"]
    working += [f"posthoc {elsewhere}/posthoc out/posthoc.safetensors --sigma-rel 0.1"]
    working += ["import foreign.pt out/imported.ckpt", "check --only seeding"]
    failing = [f"{name} {missing}" for name in ("inspect", "verify", "ls")]
    failing += [f"{name} {missing} out/none.safetensors" for name in ("export", "diff")]
    return dict.fromkeys(working, 0) | dict.fromkeys(failing, 1) | {f"verify {a} {b}": 2}


def run_commands():
    Path("out").mkdir()
    foreign = torch.load("local/a.ckpt", weights_only=False)
    del foreign["lightning_kit"], foreign["optimizer_states"]
    torch.save({**foreign, "state_dict_ema": foreign["state_dict"]}, "foreign.pt")
    for command, code in commands().items():
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == code, result.output
        print(result.output)


@contextmanager
def listening():
    """Gathers both streams, the kit's log lines and its warnings."""
    printed = io.StringIO()
    logging.getLogger("lightning_kit").addHandler(handler := logging.StreamHandler(printed))
    try:
        with redirect_stdout(printed), redirect_stderr(printed), warnings.catch_warnings():
            warnings.simplefilter("always", kit.LightningKitWarning)
            warnings.showwarning = lambda message, *_, **__: print(message, file=printed)
            yield printed
    finally:
        logging.getLogger("lightning_kit").removeHandler(handler)


def everything(patch, *, with_kit):
    """Each file's bytes by its name, and what was printed."""
    patch.setattr(MemoryFileSystem, "store", remote := {})
    patch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    with listening() as printed:
        for run in RUNS:
            callbacks = train(run, patch, with_kit=with_kit)
            Path(f"callbacks-{run}.pkl").write_bytes(pickle.dumps(callbacks))
        if with_kit:
            run_commands()
    wandb_log.wait_for_files()
    found = {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    found |= {name.partition("@")[2]: file.getvalue() for name, file in remote.items()}
    for run_file in Path().glob("wandb/offline-run-*/*.wandb"):
        config = {key: value for key, value in wandb_log.config(run_file).items() if key != "_wandb"}
        found["the config in W&B"] = str(config).encode()
    return {**found, "names": str([*found]).encode(), "printed": printed.getvalue().encode()}


def without_lightnings_entries(data):
    checkpoint = torch.load(io.BytesIO(data), weights_only=False)
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        checkpoint.pop(key, None)
    states = checkpoint.get("callbacks", {})
    checkpoint["callbacks"] = {key: each for key, each in states.items() if "ModelCheckpoint" not in key}
    torch.save(checkpoint, file := io.BytesIO())
    return file.getvalue()


def may_hold(name):
    """What a file exists to hold, or gets from another library."""
    if "/guard/" in name:
        return {"batch_text", "query"}  # The bad batch.
    if name.startswith("wandb/"):
        return {"command_line", "folder_password"}  # W&B records the arguments, and what Lightning prints.
    if name.endswith(".pkl"):
        return {"argument_password"}  # A callback needs its own path.
    return {"buffer"} if name.endswith((".ckpt", ".safetensors", ".pt")) else set()  # Weights.


def test_no_marker_is_where_lightning_alone_would_not_put_it(monkeypatch):
    written = everything(monkeypatch, with_kit=True)
    checkpoints = [name for name in written if name.endswith((".ckpt", "foreign.pt"))]
    assert set().union(*(routes_in(written[name]) for name in checkpoints)) == LIGHTNINGS | {"buffer"}
    written |= {name: without_lightnings_entries(written[name]) for name in checkpoints}
    leaks = {name: routes_in(data) - may_hold(name) for name, data in written.items()}
    assert {name: routes for name, routes in leaks.items() if routes} == {}

    # The search had something to go through.
    for kind in ("hparams.yaml", "tfevents", "in W&B", "base-", "posthoc/", "/guard/", ".png", "mean.ckpt"):
        assert kind in written["names"].decode()
    assert ("leaks-a-out/model.pt2" in written) == has("An executable")
    for line in (
        "DivergenceGuard skipped",
        "The config has changed",
        "Wrote the frozen",
        "patient: *** -> ***",
    ):
        assert line in written["printed"].decode()
    assert {command.split()[0] for command in commands()} == set(main.commands)


def test_lightning_alone_writes_what_is_put_down_to_it(monkeypatch):
    written = everything(monkeypatch, with_kit=False)
    assert routes_in(written["local/a.ckpt"]) | routes_in(written["local/b.ckpt"]) == LIGHTNINGS | {"buffer"}
    logged = routes_in(written["logs/a/lightning_logs/version_0/hparams.yaml"])
    assert logged >= {"module_key", "datamodule_key", "interpolation"}


def test_the_search_finds_a_marker_that_is_packed_encoded_or_digested():
    def zipped(data):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("member", data * 3)
        return file.getvalue()

    secret = marker("extras", "b").encode()
    hidden = [zipped(secret), base64.b64encode(b"me:x" + secret), hashlib.sha256(secret).hexdigest().encode()]
    hidden += [pickle.dumps({(20, xxhash.xxh32_intdigest(secret))}), xxhash.xxh3_64_digest(secret)]
    for data in hidden:
        assert secret not in data
        assert routes_in(data) == {"extras"}
    assert routes_in(zipped(b"nothing")) == set()
