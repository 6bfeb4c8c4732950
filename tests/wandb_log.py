"""Read an offline W&B run back from its `.wandb` file, which is complete once the run has finished."""

import json
import struct
from pathlib import Path

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from lightning_kit.core.versions import is_at_least

FILE_HEADER, CHUNK_HEADER, BLOCK = 7, 7, 32768
FULL, LAST = 1, 4


def wait_for_files():
    if not is_at_least("wandb", "0.23"):
        wandb.teardown()  # Its service may still be writing.


def records(path):
    wait_for_files()
    data, position, pending = Path(path).read_bytes(), FILE_HEADER, b""
    while position + CHUNK_HEADER <= len(data):
        if (room := -position % BLOCK) and room < CHUNK_HEADER:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += CHUNK_HEADER + length
        pending += data[position - length : position]
        if kind in (FULL, LAST):
            yield Record.FromString(pending)
            pending = b""


def nest(items):
    tree = {}
    for item in items:
        *parents, leaf = item.nested_key or [item.key]
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = json.loads(item.value_json)
    return tree


def history(path):
    return [nest(record.history.item) for record in records(path) if record.HasField("history")]


def config(path):
    return nest(
        item for record in records(path) for item in (*record.run.config.update, *record.config.update)
    )


def summary(path):
    return nest(item for record in records(path) for item in record.summary.update)
