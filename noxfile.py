"""`nox` runs the checks that every change must pass. `nox -l` lists the slower sessions too."""

import shutil
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")
PINNED = ("-c", str(Path("constraints.txt").resolve()))
NEWEST = ("--upgrade", "--upgrade-strategy", "eager")  # in a reused environment too
EVERYTHING = ("-e", ".[examples,lora]", *nox.project.dependency_groups(PROJECT, "test"))
PYTEST = ("pytest", "-n", "2", "--dist", "loadfile", "--no-loadscope-reorder")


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
    # Where Python is told to keep no bytecode, each process that a test starts would compile the package.
    session.run("python", "-m", "compileall", "-q", "lightning_kit")
    session.run(*PYTEST, *session.posargs)


@nox.session
def strategies(session):
    """The matrix of DDP, its launchers, FSDP and tensor parallelism, of which `tests` runs one case each."""
    session.install(*PINNED, *EVERYTHING)
    session.run(*PYTEST, "--matrix", "-m", "matrix", *session.posargs)


@nox.session
def libraries(session):
    """The tests that need users' own libraries, or an S3, FTP or SFTP server on this machine."""
    session.install(*PINNED, *EVERYTHING, *nox.project.dependency_groups(PROJECT, "libraries"))
    # Their torchvision does not import beside every torch. Of the last three, only an EMA class is run.
    session.install(*PINNED, "--no-deps", "litdata", "timm", "nemo-toolkit", "stable-diffusion-sdkit")
    files = [
        *("tests/io", "tests/frozen/test_bitsandbytes.py", "tests/contracts/test_zoo.py"),
        *("tests/resume/test_streams.py", "tests/hparams/test_config.py", "tests/guard/test_skipping.py"),
        *("tests/projects/test_forecasting.py", "tests/test_docs_recipes.py::test_s3"),
        *("tests/cli/test_ls.py", "tests/convert/test_pretrained_diffusers.py"),
        *("tests/importing/test_continuing.py", "tests/importing/test_layouts.py"),
    ]
    session.run(*PYTEST, "-rs", *(session.posargs or files))


@nox.session
def serving(session):
    """ONNX files in ONNX Runtime, and LoRAs in diffusers' pipelines. `-- -m network` has distilgpt2."""
    tools = nox.project.dependency_groups(PROJECT, "test")
    session.install(*PINNED, "-e", ".[examples,lora,onnx]", "diffusers", *tools)
    files = [
        *("tests/executable/test_onnx.py", "tests/executable/test_onnx_consumers.py"),
        *("tests/convert/test_diffusers_lora.py", "tests/test_docs_serving.py"),
    ]
    session.run(*PYTEST, "-rs", *files, *session.posargs)
    session.run("lightning-kit", "check", "--only", "ONNX")


@nox.session
def deepspeed(session):
    """ZeRO 1 to 3 on two CPU processes, and the LoRA example under both engines. It needs no compiler."""
    session.install(*PINNED, *EVERYTHING, *nox.project.dependency_groups(PROJECT, "deepspeed"))
    session.run(
        "pytest", "tests/distributed/test_engines.py", "-k", "zero or engine_feature", *session.posargs
    )
    session.run("pytest", "tests/examples/engines.py", *session.posargs)


@nox.session
def downstream(session):
    """Ordinary jobs of libraries built on Lightning. Its group has its own pins, for torchvision's sake."""
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, "downstream"))
    session.run("pytest", "-rs", "tests/downstream", *session.posargs)


@nox.session
def real(session):
    """ResNet-18 and distilgpt2, both downloaded, under four strategies; and tensors of 2 GiB."""
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, "real"))
    session.run("pytest", "-rP", "tests/real/models.py", "tests/real/large.py", *session.posargs)


@nox.session
def lowest(session):
    """The tests on the lowest version of each dependency that pyproject.toml allows."""
    extras = PROJECT["project"]["optional-dependencies"].values()
    declared = [*PROJECT["project"]["dependencies"], *(each for extra in extras for each in extra)]
    pins = [each.replace(">=", "==") for each in declared]
    session.install(*pins, "lightning==2.2.1", "setuptools<81", *EVERYTHING)  # It imports pkg_resources.
    session.run(*PYTEST, "--matrix", *session.posargs)


@nox.session(python="3.14")
def newest(session):
    """The tests on the newest release of everything, and the newest Python that torch supports."""
    session.install(*NEWEST, *EVERYTHING)
    session.run(*PYTEST, "--matrix", *session.posargs)


@nox.session
def prerelease(session):
    """The tests on pre-releases of Lightning, torch and Hydra. torch's need PIP_EXTRA_INDEX_URL."""
    session.install(*NEWEST, *EVERYTHING)
    session.install(
        "--upgrade", "--pre", "torch", "lightning", "pytorch-lightning", "hydra-core", "omegaconf"
    )
    session.run(*PYTEST, "--matrix", *session.posargs)


@nox.session
@nox.parametrize("source", ["wheel", "git"])
def installed(session, source):
    """A user's own Hydra app and the command line, in a clean environment outside the checkout."""
    checkout = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        package = f"git+{checkout.as_uri()}"
        if source == "wheel":
            session.install(*PINNED, "build")
            # It builds the sdist, and the wheel from that.
            session.run("python", "-m", "build", "--outdir", folder, silent=True)
            package = str(next(Path(folder).glob("*.whl")))
        session.install(*PINNED, package, "lightning")
        with session.chdir(shutil.copytree("tests/projects/template", f"{folder}/project")):
            session.run("lightning-kit", "--version")
            session.run("python", "src/train.py")
            for command in ("inspect", "verify"):
                session.run("lightning-kit", command, "run/epoch=0.ckpt")
            session.run("lightning-kit", "export", "run/epoch=0.ckpt", "model.safetensors")
            if source == "wheel":
                session.run("lightning-kit", "check")


@nox.session
def soak(session):
    """Kill the example at 20 random moments, and resume it each time."""
    session.install(*PINNED, *EVERYTHING)
    session.run("pytest", "tests/examples/soak.py", *session.posargs)


@nox.session
def benchmarks(session):
    """Print the tables behind docs/benchmarks.md. `-- --device cuda` runs them on a GPU."""
    session.install(*PINNED, *EVERYTHING, "torch-ema", "ema-pytorch")
    session.run("python", "benchmarks/all.py", *session.posargs)


@nox.session
def docs(session):
    """Build the site into site/."""
    session.install(*PINNED, *nox.project.dependency_groups(PROJECT, "docs"))
    session.run("mkdocs", "build", "--strict")
