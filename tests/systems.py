"""The tests that a system cannot run, by how their ids begin."""

import sys

_NEED_LINUX = (
    # Its base is drawn anew from a seed, and another system's torch may draw other numbers.
    "tests/nonfinite/test_last_finite.py::test_released_files_keep_their_mark",
    # They fork a process that holds torch, or signal a group of processes.
    "tests/distributed/",
    "tests/io/test_storage.py::test_kill_or_full_disk",
    "tests/test_docs_recipes.py::test_slurm",
)
_NEED_POSIX = (
    "tests/io/test_storage.py::test_a_replaced_file_keeps_its_permissions",
    "tests/io/test_storage.py::test_a_pipe",
    "tests/cli/test_ls.py::test_no_control_character",  # Windows forbids its files' names.
    # On Windows, Lightning puts a backslash between a URL and the name of a checkpoint.
    "tests/convert/test_posthoc.py::test_the_runs_nearest_checkpoint_supplies_the_rest[memory",
    # They type into bash.
    "tests/test_docs.py::test_the_readmes_sample",
    "tests/test_docs.py::test_the_tutorial",
    "tests/test_docs.py::test_a_page_goes",
    "tests/test_docs.py::test_the_other_pages",
    "tests/test_docs_recipes.py",
)
CANNOT_RUN = {"linux": (), "win32": _NEED_LINUX + _NEED_POSIX}.get(sys.platform, _NEED_LINUX)
