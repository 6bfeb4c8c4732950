"""`lightning-kit inspect`."""

import json
from dataclasses import asdict
from typing import Any

import click

import lightning_kit
from lightning_kit.cli.terminal import for_json, json_option, print_json, print_lines, trusted_option
from lightning_kit.core.messages import first_names, format_size

_FIRST = (
    *("nonfinite", "diverged_at", "suspect_from", "step", "epoch", "scores", "sizes", "omitted", "base_file"),
    *("evaluated", "selected", "averages", "layout"),
)


@click.command()
@click.argument("path")
@json_option
@trusted_option
def inspect(path: str, as_json: bool, trusted: bool) -> None:
    """Describe a checkpoint, safetensors or an executable."""
    from lightning_kit.checkpoint.summary import quick_summary
    from lightning_kit.runs.scores import scores_of

    facts = quick_summary(path) or lightning_kit.read_metadata(path, trusted=trusted)
    facts.pop("rng", None)
    is_checkpoint = "omitted" in facts  # An executable has no such entry.
    if is_checkpoint:
        facts["scores"] = for_json([*map(asdict, scores_of(path))])
    if as_json:
        print_json(json.loads(json.dumps(facts, default=_to_plain)))
        return
    if is_checkpoint:
        facts = _in_words(facts)
    _print_tree({key: value for key, value in facts.items() if value not in (None, {}, [])})


def _in_words(facts: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's facts, with those first that are most asked for."""
    words = {**dict.fromkeys(_FIRST), **facts}
    omitted = facts["omitted"]
    total = f"{len(omitted)} tensors, {format_size(words.pop('base_size'))}"
    words["omitted"] = f"{total} ({first_names(omitted)})" if omitted else "nothing"
    words["scores"] = {score["monitor"]: f"{float(score['value']):.6g}" for score in facts["scores"]}
    words["sizes"] = {name: format_size(size) for name, size in facts["sizes"].items()}
    words["averages"] = {
        name: "updates not counted" if count is None else f"{count} updates"
        for name, count in facts["averages"].items()
    }
    words["versions"] = {name: version for name, version in facts["versions"].items() if version}
    if selected := facts.get("selected"):
        selected["trials"] = {trial["name"]: trial["score"] for trial in selected["trials"]}
    if nonfinite := facts["nonfinite"]:
        nonfinite["tensors"] = {which: first_names(keys) for which, keys in nonfinite["tensors"].items()}
    return words


def _to_plain(value: Any) -> Any:
    from lightning_kit.core.plain import to_plain

    return to_plain(value)


def _print_tree(tree: dict[Any, Any], indent: str = "") -> None:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            print_lines(f"{indent}{key}:")
            _print_tree(value, f"{indent}  ")
        else:
            print_lines(f"{indent}{key}: {value}")
