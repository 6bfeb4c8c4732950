"""The tests that a system cannot run, by how their ids begin."""

import sys

_NEED_LINUX = (  # They fork a process that holds torch, or signal a group of processes.
    "tests/distributed/",
    "tests/io/test_storage.py::test_kill_or_full_disk",
    "tests/test_docs_recipes.py::test_slurm",
)
_NEED_POSIX = (  # They type into bash.
    "tests/test_docs.py::test_the_readmes_sample",
    "tests/test_docs.py::test_the_tutorial",
    "tests/test_docs.py::test_a_page_goes",
    "tests/test_docs.py::test_the_other_pages",
    "tests/test_docs_recipes.py",
)
CANNOT_RUN = {"linux": (), "win32": _NEED_LINUX + _NEED_POSIX}.get(sys.platform, _NEED_LINUX)
