"""What a job with the callbacks must give, by Lightning alone or by float64 arithmetic."""

import csv
import math
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch
from omegaconf import OmegaConf
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import Tensor

import lightning_kit as kit
from lightning_kit.core.versions import NEEDS, is_at_least, require
from lightning_kit.selfcheck.job import BATCHES, EPOCHS, TOKENS, Job, Recorded, Weights, fit, weights_of
from lightning_kit.selfcheck.outcomes import Mismatch, Skipped, skipping_on_error

_DECAY = 0.8
_POWER = 3  # of the post-hoc average, whose relative width follows from it
_SIGMA_REL = math.sqrt((_POWER + 1) / ((_POWER + 2) ** 2 * (_POWER + 3)))
_LAST = f"run/step={EPOCHS * BATCHES}.ckpt"


def expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Mismatch(otherwise)


def expect_close(actual: Weights, expected: Weights, what: str, tolerance: float = 0) -> None:
    """The tolerance is a share of each tensor's largest value."""
    for name, tensor in expected.items():
        error = float((actual[name].cpu().double() - tensor.cpu().double()).abs().max())
        expect(error <= tolerance * float(tensor.abs().max()), f"{name} is {error:.1e} away from {what}")


def weighted_sum(history: list[Weights], shares: list[float]) -> Weights:
    """In float64, of the tensors that training changed. Each step has a share, and the start has none."""
    first = history[0]
    names = [name for name in first if first[name].is_floating_point()]
    stacks = {name: torch.stack([weights[name].double() for weights in history]) for name in names}
    vector = torch.tensor([0, *shares], dtype=torch.float64)
    return {
        name: torch.tensordot(vector, stack, 1) for name, stack in stacks.items() if stack.diff(dim=0).any()
    }


class Oracles:
    """Runs a job with Lightning alone and with the callbacks, in the working folder."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job = job
        self.device = device
        if job.executable == "model.onnx" and not (find_spec("onnxscript") and find_spec("onnxruntime")):
            raise Skipped("the extra is not installed: pip install onnxscript onnxruntime")
        with skipping_on_error("Lightning alone cannot run it"):
            self.alone = fit(Recorded(job, has_guard=False), device, "alone")
        self.module = fit(Recorded(job, has_guard=True), device, "run", *self._callbacks("run"))

    def all(self) -> list[Callable[[], None]]:
        always = [self.training, self.average, self.posthoc, self.logs, self.safetensors, self.resume]
        return [*always, self.executable] if self.job.executable else always

    def training(self) -> None:
        steps = len(self.module.history) - 1
        expect(steps == self.job.real_steps, f"{steps} steps changed the weights, not {self.job.real_steps}")
        try:
            expect_close(_training_weights(self.module), weights_of(self.alone), "Lightning alone")
        except Mismatch:
            again = fit(Recorded(self.job, has_guard=False), self.device, "again")
            with skipping_on_error("Lightning alone does not repeat itself"):
                expect_close(weights_of(again), weights_of(self.alone), "the first run")
            raise

    def average(self) -> None:
        powers = [_DECAY**age for age in reversed(range(len(self.module.history) - 1))]
        shares = [power / sum(powers) for power in powers]
        evaluated = weights_of(self.module)
        tolerance = 2**-8 + 1e-5 if self.job.precision == "bf16-true" else 1e-5  # The module rounds it.
        expect_close(evaluated, weighted_sum(self.module.history, shares), "float64", tolerance)
        expect_close(self.module.validated, evaluated, "the average in validation")

    def posthoc(self) -> None:
        steps = len(self.module.history) - 1
        totals = torch.linspace(0, 1, steps + 1, dtype=torch.float64) ** (_POWER + 1)
        expected = weighted_sum(self.module.history, totals.diff().tolist())
        expect_close(kit.reconstruct_ema("run/posthoc", _SIGMA_REL), expected, "float64", 1e-5)

    def logs(self) -> None:
        with open("run/metrics.csv", encoding="utf-8") as file:
            norms = [float(row["grad_norm/total"]) for row in csv.DictReader(file) if row["grad_norm/total"]]
        expected = self.module.gradient_norms
        expect(len(norms) == len(expected), f"{len(norms)} gradient norms were logged, not {len(expected)}")
        for logged, norm in zip(norms, expected, strict=True):
            expect(
                math.isclose(logged, norm, rel_tol=1e-4), f"a gradient norm of {norm} is logged as {logged}"
            )
        count = sum(each.numel() for each in self.module.parameters())
        config = OmegaConf.to_container(OmegaConf.load("run/hparams.yaml"))
        expect(isinstance(config, dict) and config["_num_params/total"] == count, "wrong parameter count")

    def safetensors(self) -> None:
        stored = torch.load(_LAST, weights_only=True)["state_dict"]
        expect(len(stored) < len(self.module.state_dict()), "the checkpoint holds the frozen embedding")
        kit.export_weights(_LAST, "model.safetensors")
        expect_close(safetensors.torch.load_file("model.safetensors"), weights_of(self.module), "the module")

    def resume(self) -> None:
        """From the middle of the first epoch, into a module with other weights."""
        with skipping_on_error("Lightning is too old"):
            require("ExactResume")
        whole = Recorded(self.job, has_guard=True)
        fit(whole, self.device, "whole", kit.ExactResume(0), *self._callbacks("whole"))
        resumed = Recorded(self.job, has_guard=True, seed=1)
        callbacks = kit.ExactResume(0), *self._callbacks("whole")
        fit(resumed, self.device, "resumed", *callbacks, ckpt_path="whole/step=3.ckpt")
        expect(len(resumed.history) < len(whole.history), "the run began anew")
        expect_close(_training_weights(resumed), _training_weights(whole), "the run that never stopped")
        expect_close(weights_of(resumed), weights_of(whole), "the average of the run that never stopped")

    def executable(self) -> None:
        """It is loaded on the CPU and on the device, and given another batch size than it was made with."""
        with skipping_on_error("torch is too old"):
            require("An executable")
        path = Path("run", self.job.executable or "")
        for device in {torch.device("cpu"), self.device} if path.suffix == ".pt2" else {torch.device("cpu")}:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                expected: Tensor = self.module.to(device).eval()(TOKENS.to(device))
            actual = kit.load_executable(path, device=device)(TOKENS)
            # cuDNN rounds to TF32, which is as coarse as fp16.
            tolerance = 1e-5 if device.type == "cpu" else 4e-3
            tolerance = max(tolerance, 2 * torch.finfo(expected.dtype).eps)
            name = f"the output on {device.type}"
            expect_close({name: actual}, {name: expected}, "the module's", tolerance)

    def _callbacks(self, folder: str) -> list[Callback]:
        """All but `ExactResume`, which draws other random numbers than Lightning alone by intent."""
        exports = self.job.executable and folder == "run" and is_at_least(*NEEDS["An executable"])
        return [
            kit.EMACallback(_DECAY, warmup="debias", device=self.job.average_on),
            kit.PostHocEMACallback(_SIGMA_REL, snapshot_every_n_steps=100),
            kit.TrainableOnlyCheckpoint(),
            kit.WatchCallback(["all", "activations"], log_freq=1),
            kit.HparamLogger({"precision": self.job.precision}),
            kit.ExecutableMetadataCallback(export_path=f"run/{self.job.executable}" if exports else None),
            # A diagnosis runs the step again, and the dropout of cuDNN's recurrent layers cannot be put back.
            kit.DivergenceGuard(diagnose=not self.job.is_recurrent),
            ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ]


def _training_weights(module: Recorded) -> Weights:
    with kit.use_weights(module, "training"):
        return weights_of(module)
