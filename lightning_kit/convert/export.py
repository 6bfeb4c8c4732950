"""Writing a checkpoint's weights in formats that need no kit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

from lightning_kit.checkpoint.descriptions.adapters import adapter_keys
from lightning_kit.checkpoint.descriptions.scores import without_scores
from lightning_kit.checkpoint.hyperparameters.init_arguments import lightnings_hyperparameters
from lightning_kit.checkpoint.hyperparameters.stand_ins import OPTIMIZATION
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import is_unmerged
from lightning_kit.checkpoint.weight_sets import label_of
from lightning_kit.convert.adapter_folder import choose_adapters, write_adapters
from lightning_kit.convert.casts import cast_on_disk
from lightning_kit.convert.diffusers_lora import write_lora
from lightning_kit.convert.pretrained_folder import PretrainedExport
from lightning_kit.core.arguments import choice, flag
from lightning_kit.core.messages import first_names
from lightning_kit.core.parallel_keys import with_parallel
from lightning_kit.core.state import renamed
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import BaseMismatchError, ConfigError
from lightning_kit.io.conventions import FORMAT, KEY
from lightning_kit.io.outputs import OUTPUT_MARK, check_file, check_suffix, format_of, refuse_inputs
from lightning_kit.io.storage import PathLike, atomic_write
from lightning_kit.io.tensor_file import is_native, save_tensors
from lightning_kit.io.torch_file import write_file
from lightning_kit.nonfinite.mark import check_export

FORMATS = ("safetensors", "peft", "diffusers", "pretrained", "lightning")


def export_weights(
    path: PathLike,
    out: PathLike,
    *,
    weights: str | None = None,
    submodule: str | None = None,
    format: str | None = None,
    overwrite: bool = False,
    trusted: bool = False,
    allow_nonfinite: bool = False,
) -> None:
    """Write one set of a checkpoint's weights in a format that needs no kit.

    Args:
        path: A checkpoint or a sharded folder.
        out: The file to write; for "peft", "diffusers" and "pretrained", the folder.
        weights: None for the weights that were evaluated, "training", or an average's name.
        submodule: Write only the part with this dotted name, with the prefix stripped. A folder holds one
            model, so name it here if the module has several, or if other parts trained too.
        format: "safetensors", "lightning", "peft", "pretrained" or "diffusers". By default `out` says which:
            .safetensors or .ckpt.
        overwrite: Replace whatever is at `out`. Otherwise only an earlier export or mean is replaced.
        trusted: Allow a file with pickled objects, which can run code as they load.
        allow_nonfinite: Export weights that went to NaN or inf, too.

    The checkpoint is mapped, not read into memory. If a run without `TrainableOnlyCheckpoint` may overwrite
    it meanwhile, export a copy: a file that is cut short can end the process, though no output is replaced.

    **"safetensors"** has every tensor, tied ones under each name. It needs the base file, unless `submodule`
    avoids the base.

    **"lightning"** is a full, ordinary checkpoint, and needs the base file too. That of an average has no
    optimizer's state, so to resume from it, choose `weights="training"`. The hyperparameters come along
    unmasked.

    **"peft"** is an adapter for `PeftModel.from_pretrained` or `load_adapter`, from a model with
    `get_peft_model` or `add_adapter`. Base weights that trained, running statistics, and resized or targeted
    embeddings are added. With `save_base=False`, such embeddings stay in each checkpoint. The adapter's
    config names the base as it was loaded, which may be a local path. Prompt learning is refused.

    **"pretrained"** is a folder for the `from_pretrained` of transformers or diffusers, which must be
    installed. The adapters that were active at the save are merged in fp32 and rounded once, so a bf16 or
    fp16 base loses a change below its precision. Each merged layer's output is checked. An adapter on one of
    two tied weights unties them, and the config says so, except for an encoder-decoder. The folder has no
    tokenizer, and leaves out the path that the model was loaded from and any setting whose key looks secret.
    Without a base file, the base is read from the folder or the cache that it was loaded from. Import a model
    class of your own first. Changes made in code that the config does not describe are lost, as with
    `save_pretrained`. A quantised base, prompt learning, aLoRA, mixed kinds of adapter on one layer, and a
    save with the adapter merged are refused.

    **"diffusers"** writes `pytorch_lora_weights.safetensors`, for a pipeline's `load_lora_weights`. It takes
    one active LoRA in each of diffusers' UNets and transformers, and in CLIP text encoders called
    `text_encoder` or `text_encoder_2` (also `text_encoder_1`, `text_encoder_one` and `text_encoder_two`). Not
    every pipeline loads a LoRA into its text encoder. What a pipeline would load wrongly is refused, such as
    trained base weights, `modules_to_save` or PiSSA. Use "pretrained" for those.
    """
    export = Export.checked(out, format, submodule, overwrite, allow_nonfinite)
    export.write(CheckpointReader(path, trusted=trusted, mapped=True), weights)


@dataclass(frozen=True)
class Export:
    """What to write, and where."""

    out: PathLike
    format: str
    submodule: str | None
    overwrite: bool
    allow_nonfinite: bool

    @classmethod
    def checked(
        cls, out: PathLike, format: str | None, submodule: str | None, overwrite: Any, allow_nonfinite: Any
    ) -> Self:
        format = format_of(out) if format is None else choice("format", format, FORMATS)
        check_suffix(out, format)
        if format == "lightning" and submodule:
            raise ConfigError(
                "A Lightning checkpoint holds a whole module. Use format='safetensors' for a submodule."
            )
        flags = flag("overwrite", overwrite), flag("allow_nonfinite", allow_nonfinite)
        return cls(out, format, submodule, *flags)

    def write(self, reader: CheckpointReader, weights: str | None) -> None:
        refuse_inputs(self.out, reader.files)
        if self.format in ("safetensors", "lightning"):
            with _suggesting_peft(reader, ConfigError):
                check_file(self.out, self.format, overwrite=self.overwrite)
        with cast_on_disk(reader, weights, self.out):
            self._write(reader, weights)

    def _write(self, reader: CheckpointReader, weights: str | None) -> None:
        out = self.out
        submodule = self.submodule
        notes = check_export(reader, weights, submodule, allow=self.allow_nonfinite)
        if self.format == "peft":
            adapters = choose_adapters(reader, submodule)
            state = reader.state(weights, only=adapter_keys(adapters))
            write_adapters(adapters, state, out, reader.check_unchanged, overwrite=self.overwrite)
        elif self.format == "diffusers":
            write_lora(reader, weights, submodule, out, overwrite=self.overwrite)
        elif self.format == "pretrained":
            PretrainedExport(reader, submodule).write(weights, out, overwrite=self.overwrite)
        elif self.format == "lightning":
            checkpoint = _ordinary_checkpoint(reader, weights, notes)
            write_file(checkpoint, out, is_output=True, last_check=reader.check_unchanged)
        else:
            with _suggesting_peft(reader, BaseMismatchError):
                state = reader.state(weights, submodule)
            _write_safetensors(state, out, reader.check_unchanged)


@contextmanager
def _suggesting_peft(reader: CheckpointReader, kind: type[Exception]) -> Iterator[None]:
    """Whoever meets these errors with an adapter's checkpoint has mostly forgotten to name its format."""
    try:
        yield
    except kind as error:
        if reader.checkpoint.get(KEY, {}).get("adapters"):
            error.add_note("For the adapter's own folder, pass format='peft' (--format peft).")
        raise


def _write_safetensors(state: Mapping[str, Any], out: PathLike, last_check: Callable[[], None]) -> None:
    """Tied tensors are written under each name, so that a strict `load_state_dict` takes the result."""
    if foreign := [key for key, value in state.items() if not is_native(value)]:
        raise ConfigError(f"safetensors cannot hold {first_names(foreign)}. Use format='lightning'.")
    with atomic_write(out) as file:
        save_tensors(file, state, made_as=OUTPUT_MARK)
        last_check()


def _descriptions(reader: CheckpointReader) -> dict[str, Any]:
    """What it takes to make a folder of the result. With all weights in it, no model needs its `source`."""
    ours = reader.checkpoint.get(KEY, {})
    models = {name: {**each, "source": ""} for name, each in ours.get("pretrained_models", {}).items()}
    descriptions = {"adapters": ours.get("adapters"), "pretrained_models": models}
    return {name: value for name, value in descriptions.items() if value}


def _ordinary_checkpoint(
    reader: CheckpointReader, weights: str | None, notes: dict[str, Any]
) -> dict[str, Any]:
    """It has an entry of ours only where a reader would otherwise take its weights for what they are not."""
    parallel = reader.sections.parallel
    held = reader.name_of(weights)
    state = renamed(reader.state(weights), lambda key: with_parallel(key, parallel))
    other_copies = (KEY, "current_model_state", "averaging_state")
    checkpoint = {key: value for key, value in reader.with_state(state).items() if key not in other_copies}
    checkpoint.setdefault("state_dict", state)  # No Trainer wrote a file that lacks one of these.
    checkpoint.setdefault("pytorch-lightning_version", version("pytorch-lightning"))
    if held != reader.evaluated:
        checkpoint = without_scores(checkpoint)
    ours: dict[str, Any] = {}
    if held != TRAINING:  # A file with no label is taken to hold the training weights.
        ours["averages"] = label_of(held).model_dump()
        for key in OPTIMIZATION:  # Their state belongs to the training weights.
            checkpoint.pop(key, None)
        # An executable that is made from this file takes its example from the record.
        if isinstance(record := reader.checkpoint.get(KEY, {}).get("metadata"), dict):
            ours["metadata"] = {**record, "purpose": "inference", "machine": {}}
    if is_unmerged(reader.checkpoint):  # Or a module in eval mode would take the adapters for merged.
        ours["unmerged"] = True
    if ours or notes:
        checkpoint[KEY] = {"format": FORMAT, "parallel": parallel, **_descriptions(reader), **ours, **notes}
    checkpoint.update(lightnings_hyperparameters(reader, with_optimizers=held == TRAINING))
    if "callbacks" in checkpoint:  # Lightning would ask for our callbacks by the state that they left.
        checkpoint["callbacks"] = {
            key: state for key, state in checkpoint["callbacks"].items() if KEY not in state
        }
    return checkpoint
