"""The last release, built from this repository's history."""

import os
import re
import shutil
import sys

from harness import BUILD, REPO, run

COMMIT = "034d3366acca78598ddeb38f6fdbe86ed9f637df"


def is_in_history():
    return shutil.which("git") and run("git", "-C", REPO, "cat-file", "-e", COMMIT).returncode == 0


def _must(*command):
    done = run(*command, timeout=None)
    assert done.returncode == 0, done.stdout + done.stderr


def build():
    """Returns a build directory with its daemon and its Python package. The first call takes
    about a minute on two cores, and would take longer if anything were optimised."""
    home = BUILD / "released" / COMMIT[:7]
    source, binaries = home / "source", home / "build"
    if not (binaries / "build.ninja").exists():
        source.mkdir(parents=True, exist_ok=True)
        _must("git", "-C", REPO, "archive", "--output", home / "source.tar", COMMIT)
        _must("tar", "--extract", "--file", home / "source.tar", "--directory", source)
        cache = (BUILD / "CMakeCache.txt").read_text()
        headers = re.findall(r"(?m)^COMMPOOL_\w+_INCLUDE_DIR:.*", cache)
        settings = ["CMAKE_BUILD_TYPE=None", "COMMPOOL_TESTS=OFF", *headers]
        settings += [f"Python_EXECUTABLE={sys.executable}"]
        _must("cmake", "-GNinja", "-S", source, "-B", binaries, *(f"-D{s}" for s in settings))
    targets = "commpoold", "commpool_python"
    _must("cmake", "--build", binaries, "--parallel", os.cpu_count(), "--target", *targets)
    return binaries
