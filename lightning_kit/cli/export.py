"""`lightning-kit export`."""

import json
from typing import Any

import click

from lightning_kit.cli.terminal import print_lines, trusted_option, weights_option

submodule_option = click.option("--submodule", help="Only this part, with its prefix stripped.")
format_option = click.option(
    "--format",
    type=click.Choice(["safetensors", "peft", "diffusers", "pretrained", "lightning"]),
    help="[default: by OUT's suffix]",
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace whatever is at OUT, and not only an earlier export or mean."
)
nonfinite_option = click.option(
    "--allow-nonfinite", is_flag=True, help="Export weights that went to NaN or inf, too."
)


def _json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError(f"{text} is no JSON object")
    return value


@click.command()
@click.argument("path")
@click.argument("out")
@weights_option
@submodule_option
@format_option
@click.option("--model", metavar="MODULE:CLASS", help="For .pt2 and .onnx: the class to import and build.")
@click.option(
    "--init-args", type=_json_object, metavar="JSON", help="Its arguments, where not the hyperparameters."
)
@click.option(
    "--dynamic-shapes",
    type=_json_object,
    metavar="JSON",
    help="""The sizes that vary besides the batch, as in '{"input_ids": {"1": "length"}}'.""",
)
@overwrite_option
@nonfinite_option
@trusted_option
def export(path: str, out: str, format: str | None, overwrite: bool, **options: Any) -> None:
    """Write a checkpoint in a format that needs no kit.

    OUT is weights (.safetensors, .ckpt, or a folder with --format) or an executable (.pt2, .onnx).
    PATH may also be a .pt2 file, to be made into ONNX. That runs it, so name only one that you trust.
    """
    from lightning_kit.io.outputs import EXECUTABLE_SUFFIXES, suffix_of

    if format is None and suffix_of(out) in EXECUTABLE_SUFFIXES:
        _export_executable(path, out, overwrite, options)
    else:
        from lightning_kit.convert.export import export_weights

        for_a_class = {name: options.pop(name) for name in ("model", "init_args", "dynamic_shapes")}
        _refuse(for_a_class, "is only for an OUT that ends in .pt2 or .onnx, without --format")
        export_weights(path, out, format=format, overwrite=overwrite, **options)
    print_lines(f"Wrote {out}")


def _export_executable(path: str, out: str, overwrite: bool, options: dict[str, Any]) -> None:
    from lightning_kit.executable.from_checkpoint import export_checkpoint
    from lightning_kit.executable.from_executable import convert_to_onnx
    from lightning_kit.executable.tracing.write import check_export_path
    from lightning_kit.io.outputs import EXECUTABLE_SUFFIXES, check_file, suffix_of

    check_export_path("OUT", out)
    check_file(out, "executable", overwrite=overwrite)
    if suffix_of(path) not in EXECUTABLE_SUFFIXES:
        export_checkpoint(path, out, **options)
    elif (suffix_of(path), suffix_of(out)) == (".pt2", ".onnx"):
        _refuse(options | {"trusted": False}, "needs a checkpoint: an executable has all that settled")
        convert_to_onnx(path, out)
    else:
        raise click.UsageError("Of executables, only a .pt2 file can be exported again, and only to .onnx.")


def _refuse(options: dict[str, Any], why: str) -> None:
    for name, value in options.items():
        if value:
            raise click.UsageError(f"--{name.replace('_', '-')} {why}.")
