"""Leaving the base out of a checkpoint, and storing it once."""

import posixpath
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_kit.core.attached import attached
from lightning_kit.core.content import address, content_size, dtype_name, is_dense, is_dense_or_dtensor
from lightning_kit.core.messages import first_names, format_size, warn
from lightning_kit.core.names import matching, named_parameters, select
from lightning_kit.core.parallel_keys import parallel_parts, without_parallel
from lightning_kit.core.state import State
from lightning_kit.frozen.base import Base, BaseSection, Omitted, large_entries
from lightning_kit.frozen.base_file import BASE_FILE, BaseFiles, index_of
from lightning_kit.frozen.restore import BaseOptions
from lightning_kit.io.outputs import check_writable
from lightning_kit.io.storage import PathLike, absolute, folder_of, is_local, names_in, version_of, ways_to
from lightning_kit.io.tensor_file import aligned
from lightning_kit.trainer.backends import backend_of
from lightning_kit.trainer.log import KitLogger

log = KitLogger(__name__)

# Runs a job on the rank that writes, and a second one on all ranks; gives all ranks the first one's result.
OnWriter = Callable[..., Any]


def _here(job: Callable[[], Any], _: object = None) -> Any:
    return job()


def describe_omitted(value: Any, digest: str) -> Omitted:
    size = content_size(value)
    if not is_dense_or_dtensor(value):
        return Omitted(digest=digest, size=size, dtype=None, shape=None)
    return Omitted(digest=digest, size=size, dtype=dtype_name(value), shape=list(value.shape))


@dataclass
class FrozenFilter:
    """What to leave out of checkpoints, where to store it, and what to do when it cannot be found."""

    keep: tuple[str, ...]
    save_base: bool | str
    on_base_mismatch: str
    _sound_versions: dict[str, str | None] = field(default_factory=dict)  # of the files known to be whole
    _is_base_storable: bool = True
    _reported: set[str] = field(default_factory=set)

    @property
    def folder(self) -> str | None:
        return absolute(self.save_base) if isinstance(self.save_base, str) else None

    def load_options(self, files: BaseFiles) -> BaseOptions:
        """How a load of this run's treats the base."""
        return BaseOptions(self.on_base_mismatch, self.folder, files, will_omit=True)

    def check(self, module: nn.Module) -> None:
        """Refuse a pattern that matches nothing."""
        keys = backend_of(module).state_dict(module).keys()
        parts = parallel_parts(module)
        select("keep", self.keep, [*keys, *(without_parallel(key, parts) for key in keys)])

    def check_folder(self) -> None:
        """Refuse a folder that cannot be written, unless it has a base file: a sweep may only read that."""
        if self.folder and not any(map(BASE_FILE.fullmatch, names_in(self.folder))):
            check_writable(posixpath.join(self.folder, "base.safetensors"))

    def omit(
        self,
        state: State,
        module: nn.Module,
        path: PathLike,
        default_folder: str,
        files: BaseFiles,
        on_writer: OnWriter = _here,
        *,
        exported: Collection[str] = (),
    ) -> BaseSection:
        """Delete the base from `state`, once it is safe in a base file. With shards, all ranks call this.

        The keys of `state` are canonical. The tensors named in `exported` must be had without the model, so
        they stay if there is no base file.
        """
        if not self._is_base_storable:
            return BaseSection()
        base = attached(module, Base)
        frozen = self._frozen_entries(state, module, () if self.save_base else exported)
        base.record()
        digests = base.digests_of(frozen, backend_of(module))
        # The writer decides, as the ranks' buffers may differ. What is unchanged needs no message.
        changed = on_writer(lambda: [key for key, found in digests.items() if found not in base])
        omitted = {key: found for key, found in digests.items() if key not in changed}
        self._report_changed({key: frozen[key] for key in changed if key in frozen})
        section = BaseSection(tensors={key: describe_omitted(state[key], omitted[key]) for key in omitted})
        if omitted and self.save_base:
            folder = self.folder or default_folder
            section.file = self._store(state, omitted, base, folder, files, on_writer)
            if section.file is None:
                self._is_base_storable = False
                return BaseSection()
            base.adopt(section.digests(), section.file)
            if folder != folder_of(path) and is_local(folder) and is_local(path):
                section.folders = ways_to(folder, folder_of(path))
        _delete(state, set(omitted))
        return section

    def _store(
        self,
        state: State,
        digests: dict[str, str],
        base: Base,
        folder: str,
        files: BaseFiles,
        on_writer: OnWriter,
    ) -> str | None:
        """The name of a base file with these digests, written now if need be. None if that fails."""
        index = index_of(digests)
        name: str | None = on_writer(lambda: self._find_file(files, base, folder, set(index)))
        if name is not None:
            return name
        name = files.name_for(index)
        keys = on_writer(lambda: [key for key, found in digests.items() if index[found] == key])
        values = aligned({key: state[key] for key in keys})
        full_tensors = map(backend_of(base.model).gathered, values.values())
        write = partial(self._write_file, files, posixpath.join(folder, name), values, index, full_tensors)
        # Every rank goes through every gather, even if the writer's disk is full.
        is_safe = on_writer(write, lambda: deque(full_tensors, maxlen=0))
        return name if is_safe else None

    def _frozen_entries(self, state: State, module: nn.Module, needed: Collection[str]) -> State:
        parts = parallel_parts(module)
        names = {key: without_parallel(key, parts) for key in state}
        # By name and by memory: an average may stand in for a parameter, and a hook may have renamed one.
        trainable = {name: address(p) for name, p in named_parameters(module) if p.requires_grad}
        addresses = {*trainable.values(), *(address(state[key]) for key in state if names[key] in needed)}
        frozen = large_entries(
            {k: v for k, v in state.items() if names[k] not in trainable and address(v) not in addresses}
        )
        kept = matching(self.keep, {*frozen, *(names[key] for key in frozen)})
        return {key: value for key, value in frozen.items() if not kept & {key, names[key]}}

    def _report_changed(self, changed: State) -> None:
        if changed.keys() - self._reported:
            self._reported.update(changed)
            size = format_size(sum(map(content_size, changed.values())))
            log.info(
                f"{len(changed)} frozen tensors ({size}) stay in the checkpoint, because they were trained, "
                f"loaded, added or changed after the base was recorded: {first_names(sorted(changed))}. "
                "If they are pretrained, load them in __init__, setup or configure_model."
            )

    def _find_file(self, files: BaseFiles, base: Base, folder: str, needed: set[str]) -> str | None:
        """A sound base file that has all that is needed. After an unfreeze, the earlier one still does."""
        known = {name: digests for name, digests in base.files.items() if digests >= needed}
        for name, digests in {**known, files.name_for(needed): needed}.items():
            path = posixpath.join(folder, name)
            if (path, version_of(path)) in self._sound_versions.items():
                return name
            if files.is_sound(path, digests):
                self._sound_versions[path] = version_of(path)
                return name
        return None

    def _write_file(
        self, files: BaseFiles, path: str, values: State, index: dict[str, str], full_tensors: Iterator[Any]
    ) -> bool:
        if not files.write(path, values, index, full_tensors):
            warn(
                "The CheckpointIO did not give the frozen base back as it was saved, so every checkpoint "
                "keeps it. If you can always build the same base, pass save_base=False."
            )
            return False
        self._sound_versions[path] = version_of(path)
        log.info(
            f"Wrote the frozen base ({format_size(sum(map(content_size, values.values())))}) once, to "
            f"{path}. Keep it with the checkpoints. For a pretrained base, save_base=False skips it."
        )
        return True


def _delete(state: State, keys: set[str]) -> None:
    """Delete entries. torch.save writes a view's whole storage, so views of their memory become copies."""
    storages = {_storage(state.pop(key)) for key in keys} - {None}
    for key, value in state.items():
        if _storage(value) in storages:
            state[key] = value.clone()


def _storage(value: Tensor) -> int | None:
    return value.untyped_storage().data_ptr() if is_dense(value) else None
