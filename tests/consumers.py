"""Running what an export is for, in a process that can import neither the kit nor a model's source."""

from tests.helpers import run_python

_ALONE = "import sys; sys.modules.update(dict.fromkeys({names!r}))\n"


def consume(script, *arguments, without=()):
    names = ["lightning_kit", "tests", "pytorch_lightning", "lightning", *without]
    return run_python("-c", _ALONE.format(names=names) + script, *arguments)
