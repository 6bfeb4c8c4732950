"""`nox` runs the checks that every change must pass. `nox -l` lists the slower sessions too."""

import re
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")
PINNED = ("-c", str(Path("constraints.txt").resolve()))
EVERYTHING = ("-e", ".[examples,lora]", *nox.project.dependency_groups(PROJECT, "test"))
PYTEST = ("pytest", "-n", "2", "--dist", "loadfile")


@nox.session
def lint(session):
    """Style, formatting and the layers."""
    session.install(*PINNED, *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def tests(session):
    """Types and tests, which share one installation of torch. Arguments after `--` go to pytest."""
    session.install(*PINNED, *EVERYTHING)
    session.run("mypy")
    session.run(*PYTEST, *session.posargs)


@nox.session
def lowest(session):
    """The tests on the lowest version of each dependency that pyproject.toml allows."""
    extras = PROJECT["project"]["optional-dependencies"].values()
    declared = [*PROJECT["project"]["dependencies"], *(each for extra in extras for each in extra)]
    pins = [re.sub(">=", "==", each) for each in declared]
    session.install(*pins, "lightning==2.6.0", *EVERYTHING)
    session.run(*PYTEST, *session.posargs)


@nox.session(python="3.14")
def newest(session):
    """The tests on the newest Python that torch supports."""
    session.install(*PINNED, *EVERYTHING)
    session.run(*PYTEST, *session.posargs)


@nox.session
def benchmarks(session):
    """Print the tables of docs/benchmarks.md. `-- --device cuda` runs them on a GPU."""
    session.install(*PINNED, *EVERYTHING, "torch-ema", "ema-pytorch")
    session.run("python", "benchmarks/all.py", *session.posargs)


@nox.session
def docs(session):
    """Build the site into site/."""
    session.install(*PINNED, *nox.project.dependency_groups(PROJECT, "docs"))
    session.run("mkdocs", "build", "--strict")
