"""The docs, followed as a reader follows them: files are saved, samples and commands run, output compared.

| A fenced block | Is |
|---|---|
| whose first comment is a file's name | saved under that name |
| that starts with `# Add to train.py` | put into that file, at its mark |
| `python`, `bash` | run; a page's Python samples share one namespace, which starts empty |
| `text` | looked for, line by line, in what was printed since the last one; `...` stands for anything |

tests/cli/ runs the commands of docs/cli.md, and test_docs_recipes.py says what follows the how-to pages.
"""

import inspect
import io
import logging
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import warnings
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import pytest
from pytorch_lightning.utilities.rank_zero import rank_zero_module

import lightning_kit as kit
from lightning_kit.cli import main as command_line
from tests.helpers import ROOT, Model, loader
from tests.versions import needs

GUIDE = ["ema.md", "checkpoints.md", "watch.md", "hparams.md", "executable.md", "resume.md", "guard.md"]
FOLLOWED = [*GUIDE, "how-to/runs.md", "distributed.md"]
MARK = "# Add each step's lines above this one.\n"
DECIMAL = r"\d+\.\d+"


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def recipe(page, heading):
    """The blocks under the one heading of a how-to page that ends in these words."""
    _, *found = re.split(rf"\n## (?:.* )?{re.escape(heading)}\n", read(f"how-to/{page}"))
    assert len(found) == 1, f"{page} has {len(found)} headings that end in {heading!r}"
    return blocks(found[0].partition("\n## ")[0])


def matches(shown, real):
    """Whether a line is as shown, but for its digests and for 2% or the last digit of its decimals."""
    pattern, numbers = "", []
    for index, part in enumerate(re.split(rf"(\.\.\.|\b[0-9a-f]{{16}}\b|{DECIMAL})", shown.rstrip())):
        if index % 2 == 0:
            pattern += re.escape(part)
        elif "." not in part:
            pattern += "[0-9a-f]{16}"
        elif part == "...":
            pattern += ".*"
        else:
            pattern += f"({DECIMAL})"
            numbers.append(pytest.approx(float(part), rel=0.02, abs=1.01 / 10 ** len(part.split(".")[1])))
    found = re.fullmatch(pattern, real.rstrip())
    return bool(found) and list(map(float, found.groups())) == numbers


def assert_shown(shown, printed):
    remaining = iter(printed.splitlines())
    for line in shown.splitlines():
        assert any(matches(line, real) for real in remaining), f"{line!r} is not in:\n{printed}"


def put_on_path(name, script):
    path = Path("bin", name).resolve()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@contextmanager
def shell(script):
    """Start bash, with this Python as `python`. Nothing that it starts outlives the block."""
    put_on_path("python", f'exec {shlex.quote(sys.executable)} "$@"')
    environment = {**os.environ, "PATH": f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(["bash", "-ec", script], env=environment, process_group=0, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process):
    printed, _ = process.communicate(timeout=240)
    assert process.returncode == 0, printed
    return printed


class Reader:
    """Follows blocks in the working folder.

    Commands run in this process, which spares the imports, unless they need a shell or start ranks.
    """

    def __init__(self):
        self.namespace, self.printed = {"__name__": "__main__"}, io.StringIO()

    def follow(self, some_blocks):
        for language, body in some_blocks:
            if named := re.match(r"(?:#!.*\n)?# (\S+\.\w+)\n", body):
                Path(named[1]).parent.mkdir(exist_ok=True)
                Path(named[1]).write_text(body, encoding="utf-8")
            elif body.startswith("# Add to train.py\n"):
                script = Path("train.py").read_text(encoding="utf-8")
                assert MARK in script
                Path("train.py").write_text(script.replace(MARK, body + MARK), encoding="utf-8")
            elif language == "text":
                self.compare(body)
            else:
                with self.listening():
                    {"python": self.run_sample, "bash": self.run_commands}[language](body)
        self.compare("")

    def compare(self, shown):
        printed, self.printed = self.printed.getvalue(), io.StringIO()
        assert_shown(shown, printed)
        assert printed.count("LightningKitWarning") == shown.count("LightningKitWarning"), printed

    def run_sample(self, body):
        exec(compile(body, "sample", "exec"), self.namespace)

    def run_commands(self, body):
        for line in re.split(r"(?<!&)\n", body.strip()):  # A background job shares the next line's shell.
            program, *arguments = shlex.split(line)
            if program == "lightning-kit":
                assert not command_line(arguments, standalone_mode=False)
            elif program == "python" and "&" not in arguments and "ddp" not in Path(arguments[0]).read_text():
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(sys, "argv", arguments)
                    runpy.run_path(str(Path(arguments[0]).resolve()), run_name="__main__")
            else:
                with shell(line) as process:
                    print(finish(process))

    @contextmanager
    def listening(self):
        """Gather what a terminal would show: prints, log lines and the kit's warnings."""
        handler = logging.StreamHandler(self.printed)
        loggers = [logging.getLogger("lightning_kit"), rank_zero_module.log]
        with warnings.catch_warnings(), redirect_stdout(self.printed), pytest.MonkeyPatch.context() as patch:
            for logger in loggers:
                patch.setattr(logger, "handlers", [handler])
            warnings.simplefilter("always", kit.LightningKitWarning)
            warnings.showwarning = lambda text, kind, *_: self.printed.write(f"\n{kind.__name__}: {text}\n")
            yield


@contextmanager
def reader(*, with_model):
    """A reader in the working folder, which is empty or holds the tutorial's model.py."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        if with_model:
            Reader().follow(blocks(read("tutorial.md"))[:1])
        try:
            yield Reader()
        finally:
            sys.modules.pop("model", None)
            kit.close_loggers()


def test_the_readmes_sample_runs_as_pasted():
    (sample,) = (block for block in blocks(read("../README.md")) if block[0] == "python")
    with reader(with_model=False) as person:
        person.follow([sample, ("text", "torch.Size([3, 1])")])
    assert len(list(Path().rglob("base-*.safetensors"))) == 1


@needs("pytorch-lightning", "2.6")  # It ends with ExactResume.
def test_the_tutorial_goes_as_told():
    steps = blocks(read("tutorial.md"))
    (killed,) = (index + 1 for index, (_, body) in enumerate(steps) if "kill -9" in body)
    with reader(with_model=False) as person:
        person.follow(steps[:killed])
        assert 0 < kit.read_metadata("runs/killed/last.ckpt")["step"] < 500
        person.follow(steps[killed:])


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=pytest.mark.matrix if page == "distributed.md" else ()) for page in FOLLOWED],
)
def test_a_page_goes_as_told(page):
    with reader(with_model="tutorial.md)'s `model.py`" in read(page)) as person:
        person.follow(blocks(read(page)))


def test_the_other_pages_samples_run():
    """Pages for contributors may take a module and its loaders for granted."""
    for page in {path.name for path in ROOT.glob("docs/*.md")} - {*FOLLOWED, "tutorial.md"}:
        with reader(with_model=False) as person:
            person.namespace.update(model=Model(), train_loader=loader(), val_loader=loader(1))
            person.follow(block for block in blocks(read(page)) if block[0] == "python")


@pytest.mark.parametrize(
    "real", ["val_loss 0.1115 at a/b", "val_loss 0.1043 at a/c", "loss 0.1043 at a/b", ""]
)
def test_other_output_is_noticed(real):
    assert_shown("val_loss 0.1043 at .../b", "val_loss 0.1044 at a/b")
    with pytest.raises(AssertionError):
        assert_shown("val_loss 0.1043 at .../b", real)


def documented_callables():
    """Each public function and class but the exceptions, and the methods that the reference shows."""
    for name in kit.__all__:
        public = getattr(kit, name)
        if not (inspect.isclass(public) and issubclass(public, Exception)):
            yield public
    for name, members in re.findall(
        r"^::: lightning_kit\.(\w+)\n.*\n +members: \[(.*)]", read("api.md"), re.M
    ):
        shown = (getattr(getattr(kit, name), member) for member in members.split(", "))
        yield from filter(inspect.isfunction, shown)


@pytest.mark.parametrize("public", list(documented_callables()), ids=lambda each: each.__qualname__)
def test_a_docstring_explains_every_argument(public):
    section = inspect.cleandoc(public.__doc__).partition("\nArgs:\n")[2].partition("\n\n")[0]
    explained = re.findall(r"^    \**(\w+): \S", section, re.MULTILINE)
    passed_on = ("self", "args", "kwargs")  # CheckpointSection takes whatever its subclass does.
    assert explained == [name for name in inspect.signature(public).parameters if name not in passed_on]


def test_api_reference_lists_every_public_name():
    assert sorted(re.findall(r"^::: lightning_kit\.(\w+)", read("api.md"), re.MULTILINE)) == kit.__all__
