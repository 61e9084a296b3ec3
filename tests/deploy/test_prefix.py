"""`cmake --install` into a prefix of the user's own, which is then moved."""

import os

import pytest

from harness import BUILD, run
from node import HERE


def sh(script, directory, **variables):
    done = run("bash", "-ec", script, cwd=directory, env={**os.environ, **variables})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    top = tmp_path_factory.mktemp("prefix")
    sh(f"cmake --install '{BUILD}' --prefix first; mv first moved", top)
    return top / "moved"


def test_it_holds_no_python_and_no_path_of_the_checkout(prefix):
    assert sorted(os.listdir(prefix)) == ["bin", "include", "lib", "share"]
    for file in [*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")]:
        assert str(BUILD.parent) not in file.read_text()


def test_find_package_finds_it(prefix, tmp_path):
    sh(f"cmake -G Ninja '{HERE}/consumer' -DCMAKE_PREFIX_PATH={prefix}; ninja", tmp_path)
    assert f"{prefix}/lib/libcommpool.so.0" in sh("ldd steps", tmp_path)
    assert sh(f"{prefix}/bin/commpoolctl run -- ./steps", tmp_path) == "2"


def test_pkg_config_finds_it(prefix, tmp_path):
    paths = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    flags = "$(pkg-config --cflags --libs 'commpool >= 0.1')"
    sh(f"cc '{HERE}/consumer/steps.c' -o steps {flags}", tmp_path, **paths)
    assert sh(f"{prefix}/bin/commpoolctl run -- ./steps", tmp_path, **paths) == "2"
