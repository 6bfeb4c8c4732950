"""Recognising other libraries' averages in a checkpoint. One function reads one layout."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_kit.core.content import address, is_dense
from lightning_kit.core.names import clean_key
from lightning_kit.core.nested import tensors_in
from lightning_kit.ema.schedule import Progress

Entries = Mapping[str, Any]
Location = tuple[Any, ...]  # the keys that lead into a checkpoint, a dotted key counting as several


@dataclass
class Foreign:
    """An average as its library stored it."""

    layout: str
    tensors: Entries | list[list[Tensor]]  # by name, or in lists that each follow the model's order
    calls: int | None  # how many steps the library was told of
    arguments: dict[str, str]  # EMACallback's, as source text, in the library's words where they are unknown
    advice: str = ""  # what the file does not say
    progress: Progress | None = None  # by default, one update for each call
    is_copy: bool = False  # whether `tensors` is a whole state dict, buffers included
    has_begun: bool = True  # False before a first update that is a copy: it holds the initial weights.
    online: Entries = field(default_factory=dict)  # the model that it followed, if it stored that too
    # If the average stands in `state_dict`: the training weights, laid out as `tensors`, or empty if lost.
    training: Entries | list[list[Tensor]] | None = None
    locations: list[Location] = field(default_factory=list)

    def flat(self) -> list[Any]:
        return flattened(self.tensors)


def flattened(tensors: Entries | list[list[Tensor]]) -> list[Any]:
    return [t for group in tensors for t in group] if isinstance(tensors, list) else [*tensors.values()]


def _ema_pytorch(entries: Entries, name: str) -> Foreign | None:
    tensors = _beneath("ema_model.", entries)
    if not (tensors and _has_numbers(entries, "initted", "step")):
        return None
    arguments = {"decay": "beta", "warmup": "'ema_pytorch'", "start_step": "update_after_step"}
    arguments |= {"every_n_steps": "update_every", "inv_gamma": "inv_gamma", "power": "power"}
    advice = (
        "The file does not store these settings: fill in the ones that you gave ema-pytorch. Its defaults "
        "are beta=0.9999, update_after_step=100, update_every=10, inv_gamma=1.0, power=2/3."
    )
    calls = int(_number(entries["step"]))
    found = Foreign("ema-pytorch", tensors, calls, arguments, advice, is_copy=True, has_begun=calls > 0)
    return replace(found, online=_beneath("online_model.", entries))


def _lit_ema(entries: Entries, name: str) -> Foreign | None:
    tensors = {key: value for key, value in entries.items() if key not in ("decay", "num_updates")}
    is_flat = all(isinstance(value, Tensor) and "." not in str(key) for key, value in entries.items())
    if not (tensors and is_flat and _has_numbers(entries, "decay", "num_updates")):
        return None
    count = int(_number(entries["num_updates"]))
    arguments = {"decay": repr(_number(entries["decay"])), "warmup": "'none'" if count < 0 else "'ratio'"}
    return Foreign("LitEma", tensors, None if count < 0 else count, arguments)


def _torch_ema(entries: Entries, name: str) -> Foreign | None:
    if not (
        _is_list(entries.get("shadow_params")) and _has_numbers(entries, "decay") and "num_updates" in entries
    ):
        return None
    count = int(_number(entries["num_updates"])) if _has_numbers(entries, "num_updates") else None
    arguments = {"decay": repr(_number(entries["decay"])), "warmup": "'none'" if count is None else "'ratio'"}
    # `find_averages` keeps this only where the file was saved between `copy_to` and `restore`.
    stored = [entries["collected_params"]] if _is_list(entries.get("collected_params")) else None
    return Foreign("torch-ema", [entries["shadow_params"]], count, arguments, training=stored)


def _diffusers(entries: Entries, name: str) -> Foreign | None:
    keys = ("decay", "min_decay", "optimization_step", "update_after_step", "inv_gamma", "power")
    if not (_is_list(entries.get("shadow_params")) and _has_numbers(entries, *keys)):
        return None
    decay, least, calls, waited, inv_gamma, power = (_number(entries[key]) for key in keys)
    calls = int(calls)
    start = int(waited) + 1  # Its first update is a copy.
    arguments = {"decay": repr(decay), "warmup": "'ratio'"}
    ramp = "(1 + n) / (10 + n)"
    if entries.get("use_ema_warmup"):
        arguments |= {"warmup": "'inverse_power'", "inv_gamma": repr(inv_gamma), "power": repr(power)}
        ramp = f"1 - (1 + n / {inv_gamma}) ** -{power}"
    if least:
        arguments = {"decay": repr(max(decay, least)), "warmup": f"lambda n: max({least}, {ramp})"}
    if calls <= start:
        arguments["start_step"] = repr(start)
    count = max(calls - start, 0)
    progress = Progress(calls, count, count)
    return Foreign(
        "diffusers", [entries["shadow_params"]], calls, arguments, progress=progress, has_begun=calls > 0
    )


def _averaged_model(entries: Entries, name: str) -> Foreign | None:
    tensors = _beneath("module.", entries)
    if not (tensors and _has_numbers(entries, "n_averaged")):
        return None
    advice = (
        "The file does not store the averaging function: fill in the decay that you gave get_ema_avg_fn. "
        "For the default, an equal average, pass decay=1 - 1e-12, warmup=lambda n: 1 - 1 / n."
    )
    calls = int(_number(entries["n_averaged"]))
    arguments = {"decay": "decay", "warmup": "'none'"}
    return Foreign("AveragedModel", tensors, calls, arguments, advice, is_copy=True, has_begun=calls > 0)


def _timm(entries: Entries, name: str) -> Foreign | None:
    """It stores nothing of its own, so only the name tells it from any other copy of a model."""
    tensors = _beneath("module.", entries)
    is_module = len(tensors) == len(entries) and re.search("(?<![a-z])ema(?![a-z])", name.lower())
    if not ((is_module or name == "state_dict_ema") and any(isinstance(t, Tensor) for t in entries.values())):
        return None
    # Up to its start it copies the weights. That rule goes by the run's step, and so must ours.
    advice = (
        "The file stores neither the settings nor a count of updates: fill in the decay that you gave timm. "
        "If you gave a step to ModelEmaV3's update, pass warmup=lambda n: float(n > update_after_step + 1). "
        "With use_warmup, pass warmup='ema_pytorch', start_step=update_after_step, inv_gamma=warmup_gamma, "
        "power=warmup_power."
    )
    tensors = tensors if is_module else _beneath("", entries)
    return Foreign("timm", tensors, None, {"decay": "decay", "warmup": "'none'"}, advice, is_copy=True)


# Each gets some of the checkpoint's entries, such as a submodule's or a callback's state, and their name.
LAYOUTS: tuple[Callable[[Entries, str], Foreign | None], ...] = (
    _ema_pytorch,
    _lit_ema,
    _torch_ema,
    _diffusers,
    _averaged_model,
    _timm,
)


def weight_averaging(checkpoint: Entries) -> Foreign | None:
    if "current_model_state" not in checkpoint or "averaging_state" not in checkpoint:
        return None
    state = {f"module.{key}": value for key, value in checkpoint["state_dict"].items()}
    found = _averaged_model({**state, **checkpoint["averaging_state"]}, "")
    if not found:
        return None
    callbacks = [k for k, s in checkpoint.get("callbacks", {}).items() if set(s) == {"latest_update_step"}]
    current = _beneath("", checkpoint["current_model_state"])
    # The module's save hook runs later, and may drop or add keys in the average alone.
    found.training = {key: current.get(key, value) for key, value in _beneath("module.", state).items()}
    count = found.calls or 0
    steps = int(checkpoint.get("global_step", 0))
    found.layout = "WeightAveraging"
    found.progress = Progress(max(count, steps), count, count)
    found.locations = [("current_model_state",), ("averaging_state",), *(("callbacks", k) for k in callbacks)]
    if "EMAWeightAveraging" in callbacks and count:
        every = "update_every_n_steps"
        found.arguments = {"decay": f"decay ** (1 / {every})", "warmup": "'none'", "every_n_steps": every}
        found.advice = (
            "The file does not store these settings: fill in the ones that you gave EMAWeightAveraging. "
            f"Its defaults are decay=0.999, {every}=1."
        )
        # It updates at steps 1, k + 1, ..., and we at k, 2k, ...
        found.calls = steps
        found.progress = Progress(steps, steps - 1, count)
    return found


def _nemo(checkpoint: Entries, sibling: Entries | None) -> Foreign | None:
    """Its optimizers hold the average. NeMo's own saver writes it to a second file, under its names."""
    source = sibling or checkpoint
    settings = ("current_step", "decay", "every_n_steps")
    wrappers = (each for each in source.get("optimizer_states") or () if _is_nemos(each))
    optimizers = [each for each in wrappers if _has_numbers(each, *settings)]
    if not (optimizers or sibling) or "state_dict" not in source:
        return None
    state = _beneath("", source["state_dict"])
    groups = []
    for each in optimizers:
        remaining = iter(each["ema"])
        groups += [
            [tensor for _, tensor in zip(group["params"], remaining, strict=False)]
            for group in each["opt"]["param_groups"]
        ]
    advice = "The file does not store the settings: fill in the decay that you gave NeMo."
    found = Foreign("NeMo", groups, None, {"decay": "decay", "warmup": "'none'"}, advice)
    # In the second file, the optimizers hold the state dict's own tensors.
    averaged = set(map(address, found.flat())) & set(map(address, state.values()))
    if averaged or sibling:
        found.tensors = {key: t for key, t in state.items() if not averaged or address(t) in averaged}
        found.training = None if sibling else {}
    if optimizers:
        calls, decay, k = (optimizers[0][key] for key in settings)
        found.calls = calls
        found.advice = ""
        found.arguments["decay"] = repr(decay)
        if k > 1:
            found.arguments |= {"decay": f"{decay} ** (1 / {k})", "every_n_steps": repr(k)}
        # It updates at steps 1, k + 1, ..., and we at k, 2k, ...
        found.progress = Progress(calls, calls and calls - 1 + k, -(-calls // k))
    return found


def _is_nemos(optimizer: Any) -> bool:
    return isinstance(optimizer, dict) and {"opt", "ema"} <= optimizer.keys()


def plain_optimizers(checkpoint: Entries) -> list[Any]:
    """The optimizers' states, out of NeMo's wrapper."""
    return [each["opt"] if _is_nemos(each) else each for each in checkpoint.get("optimizer_states") or ()]


def is_same_save(checkpoint: Entries, sibling: Entries) -> bool:
    """Whether two files are from one step of one run, by the step and the optimizers' last tensor."""
    moments = [[*tensors_in(plain_optimizers(each)).values()][-1:] for each in (checkpoint, sibling)]
    is_equal = all(torch.equal(a, b) for a, b in zip(*moments, strict=False) if is_dense(a) and is_dense(b))
    return is_equal and checkpoint.get("global_step") == sibling.get("global_step")


def find_averages(
    checkpoint: Entries, state_key: str, sibling: Entries | None = None, *, is_sibling: bool = False
) -> dict[str, Foreign]:
    """A checkpoint's averages. One alone is called "ema"; several are called after where they stand.

    `sibling` is NeMo's `-EMA.ckpt` beside it, and `is_sibling` says that the checkpoint has such a name.
    """
    found = {each.layout: each for each in (weight_averaging(checkpoint), _nemo(checkpoint, sibling)) if each}
    for key, entries in checkpoint.items():
        if not isinstance(entries, dict) or key == "current_model_state":
            continue
        for each in _search(entries, (key,)):
            twin = next((other for other in found.values() if _addresses(other) == _addresses(each)), None)
            if twin:
                twin.locations += each.locations  # A submodule that a hook saved once more.
            else:
                location = each.locations[0][1:] if key in (state_key, "callbacks") else each.locations[0]
                found[".".join(map(str, location))] = _without_stale_backup(each, checkpoint[state_key])
    # A weights-only file of NeMo's has nothing but its name to show what it is.
    if is_sibling and not found and "optimizer_states" not in checkpoint:
        own = _nemo(checkpoint, checkpoint)
        return {"ema": replace(own, training={})} if own else {}
    return {"ema": next(iter(found.values()))} if len(found) == 1 else found


def _addresses(found: Foreign) -> list[Any]:
    return list(map(address, found.flat()))


def _search(entries: Entries, location: Location) -> Iterator[Foreign]:
    for read in LAYOUTS:
        if found := read(entries, str(location[-1])):
            yield replace(found, locations=[location])
            return
    children: dict[Any, dict[str, Any]] = defaultdict(dict)
    for key, value in entries.items():
        head, _, rest = clean_key(str(key)).partition(".")
        if rest and (isinstance(value, Tensor) or rest.endswith("_extra_state")):
            children[head][rest] = value
        elif isinstance(value, dict) and len(location) < 16:  # A dict may hold itself.
            yield from _search(value, (*location, key))
    for head, child in children.items():
        yield from _search(child, (*location, head))


def _without_stale_backup(found: Foreign, state: Entries) -> Foreign:
    """Keep the backup of the training weights only if the average stands in their place."""
    pairs = zip(found.flat(), flattened(found.training or []), strict=False)
    moved = next((average for average, backup in pairs if not torch.equal(average, backup)), None)
    is_swapped = moved is not None and any(is_dense(t) and torch.equal(t, moved) for t in state.values())
    return found if is_swapped else replace(found, training=None)


def _beneath(prefix: str, entries: Entries) -> dict[str, Any]:
    keys = {key: clean_key(key) for key in entries if isinstance(key, str)}
    return {clean[len(prefix) :]: entries[key] for key, clean in keys.items() if clean.startswith(prefix)}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(t, Tensor) for t in value)


def _has_numbers(entries: Entries, *keys: str) -> bool:
    values = map(entries.get, keys)
    return all(v.numel() == 1 if isinstance(v, Tensor) else isinstance(v, int | float) for v in values)


def _number(value: Any) -> float:
    return 0.0 if getattr(value, "is_meta", False) else float(value)  # Unread, in a sharded folder.
