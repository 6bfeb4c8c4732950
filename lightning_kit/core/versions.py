"""Every difference between the supported versions of the libraries under us."""

import os
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from importlib.metadata import version as installed_version
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any

from packaging.version import Version

from lightning_kit.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

# The features that need more than the package does: a distribution, and its first version that will do.
NEEDS = {
    "ExactResume": ("pytorch-lightning", "2.6"),
    "An executable": ("torch", "2.9"),
    "A folder for transformers": ("transformers", "5"),
}


@cache
def is_at_least(distribution: str, version: str) -> bool:
    """A pre-release counts as its release."""
    return Version(installed_version(distribution)).release >= Version(version).release


def require(feature: str) -> None:
    distribution, version = NEEDS[feature]
    if not is_at_least(distribution, version):
        raise ConfigError(
            f"{feature} needs {distribution} {version} or later, and {installed_version(distribution)} is "
            "installed. Upgrade it, or do without: the rest of the kit works as it is."
        )


def takes_weights_only(lightning_version: str) -> bool:
    """Whether a Trainer's methods and its strategy's `load_checkpoint` have that argument."""
    return Version(lightning_version).release >= (2, 6)


def unpickles_checkpoints(lightning_version: str, weights_only: bool | None) -> bool:
    """Whether Lightning alone would run a file's code, given that argument and torch's two switches."""
    if _is_switched_on("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        return False
    if (2, 4) <= Version(lightning_version).release < (2, 6):
        return True
    if weights_only is None:
        return _is_switched_on("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    return not weights_only


def _is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


def preserving_versions(tensors: "tuple[Tensor, ...]") -> AbstractContextManager[Any]:
    """Autograd's private context manager, which takes one tensor at a time before torch 2.7."""
    from torch.autograd.grad_mode import _unsafe_preserve_version_counter

    stack = ExitStack()
    for each in [tensors] if is_at_least("torch", "2.7") else tensors:
        stack.enter_context(_unsafe_preserve_version_counter(each))
    return stack


def record_size(reader: Any, file: IO[bytes], name: str) -> int:
    """The unpacked size of a record of `torch.save`'s. An older PyTorchFileReader does not tell it."""
    if hasattr(reader, "get_record_size"):
        return int(reader.get_record_size(name))
    records = zipfile.ZipFile(file).infolist()
    return max(each.file_size for each in records if each.filename.partition("/")[2].lower() == name)


def uses_tf32() -> bool:
    """The older flag raises once a program has used the newer one."""
    from torch.backends.cuda import matmul

    return bool(matmul.fp32_precision == "tf32" if is_at_least("torch", "2.9") else matmul.allow_tf32)


def knows_instantiator(lightning_version: str) -> bool:
    """Whether Lightning's `load_from_checkpoint` acts on that hyperparameter."""
    return Version(lightning_version).release >= (2, 3)


def mlflow_checkpoint_prefix(logger: Any, lightning_version: str) -> str:
    """The folder among a run's artifacts in which MLFlowLogger gives each checkpoint a folder."""
    default = "" if Version(lightning_version).release >= (2, 5) else "model/checkpoints"
    return str(getattr(logger, "_checkpoint_path_prefix", default))


def register_resolver(name: str, resolver: Callable[..., Any]) -> None:
    """OmegaConf 2.4 deprecates the longer name, and gives the shorter one its meaning."""
    from omegaconf import OmegaConf

    method = "register_resolver" if is_at_least("omegaconf", "2.4") else "register_new_resolver"
    getattr(OmegaConf, method)(name, resolver, replace=True)


def provide_override_dirname() -> None:
    """Hydra 1.4 deprecates `hydra.job.override_dirname` for a resolver of the same value, which 1.3 lacks."""
    from omegaconf import OmegaConf

    if not OmegaConf.has_resolver("hydra_override_dirname"):
        register_resolver("hydra_override_dirname", lambda *, _root_: _root_.hydra.job.override_dirname)


def whitelisting(hydra_utils: ModuleType, target: str) -> AbstractContextManager[Any]:
    """Add a target to the app's whitelist for a block. Hydra has one since a late pre-release of 1.4."""
    return getattr(hydra_utils, "execution_whitelist", nullcontext)(target)


def copies_before_async_write(lightning_version: str) -> bool:
    """Whether AsyncCheckpointIO is known to copy the tensors, which training goes on to change."""
    return Version(lightning_version).release >= (2, 5, 6)


def cut_locally(tensor: "Tensor", mesh: Any, placements: Any) -> Any:
    """The DTensor of a tensor that every rank has. torch 2.6's `distribute_tensor` would communicate."""
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    if is_at_least("torch", "2.7"):
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    whole = DTensor.from_local(tensor.detach().to(mesh.device_type), mesh, [Replicate()] * mesh.ndim)
    return whole.redistribute(mesh, placements)
