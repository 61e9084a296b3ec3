"""Tests of the packages in build/packages, on throwaway machines. `./dev installed` runs them."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, REPO, run
from node import DEPENDENCIES, HERE, Node


def only(pattern):
    found = list((BUILD / "packages").glob(pattern))
    assert len(found) == 1, f"{BUILD}/packages should hold one {pattern}: run ./dev package"
    return found[0]


@pytest.fixture(scope="session")
def stage():
    """A directory outside the checkout that every node sees, and that any user may read."""
    with tempfile.TemporaryDirectory(prefix="commpool-stage-", dir="/tmp") as directory:
        stage = Path(directory)
        stage.chmod(0o755)
        for file in ["client/examples/llama.py", "tests/e2e/support/training.py"]:
            shutil.copy(REPO / file, stage)
        shutil.copy(HERE / "train.py", stage)
        shutil.copytree(HERE / "consumer", stage / "consumer")
        (stage / "tutorial").mkdir()
        yield stage


@pytest.fixture(scope="session")
def deb(stage):
    return Path(shutil.copy(only("*.deb"), stage))


@pytest.fixture(scope="session")
def wheel(stage):
    return Path(shutil.copy(only("*.whl"), stage))


@pytest.fixture(scope="session")
def pip_install(stage):
    """Installs into a new virtual environment, which on a node also finds torch. Returns it."""

    def install(name, *arguments, **options):
        venv = stage / name
        run(sys.executable, "-m", "venv", "--without-pip", venv, check=True)
        pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
        done = run(*pip, "install", *arguments, cwd=stage, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        (next(venv.glob("lib/*/site-packages")) / "dependencies.pth").write_text(DEPENDENCIES)
        torchrun = venv / "bin/torchrun"
        torchrun.write_text(f'#!/bin/sh\nexec {venv}/bin/python -m torch.distributed.run "$@"\n')
        torchrun.chmod(0o755)
        return venv

    return install


@pytest.fixture(scope="session")
def venv(pip_install, wheel):
    """The wheel, installed with no index, and with no compiler or any other program on PATH."""
    return pip_install("from-wheel", "--no-index", wheel, env={"PATH": "/nonexistent"})


@pytest.fixture(scope="session")
def python(venv):
    return venv / "bin/python"


@pytest.fixture
def bare_node(stage):
    """A node without commpool."""
    with Node(stage) as node:
        yield node


@pytest.fixture
def node(bare_node, deb):
    """A node on which the .deb has just been installed."""
    bare_node.sh(f"dpkg --install {deb}")
    return bare_node
