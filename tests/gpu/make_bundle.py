#!/usr/bin/env python3
"""Pack a build into a folder that runs on a GPU machine with no network, gRPC or Protobuf.

The folder has the build tree's layout, and `./run` at its top.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
LIMIT = 60 << 20
MARKER = ".commpool-bundle"

PROGRAMS = [
    "bin/commpoold",
    "bin/commpoolctl",
    "bin/collectives",
    "lib/libcommpool_turns.so",
    "tests/bin/gpu_probe",
    "tests/bin/contract_test",
]

# What the scripts of tests/bench and tests/gpu read.
BENCH_FILES = [
    "tests/e2e/support/harness.py",
    "tests/sim/simulate.py",
    "tests/traces/models.py",
    "tests/traces/llama3_8b_default.csv",
]

RUN = """#!/usr/bin/env python3
import pathlib, runpy, sys
sys.path[0] = str(pathlib.Path(__file__).resolve().parent / "tests/gpu")
runpy.run_module("run_bundle", run_name="__main__")
"""

# These must be the GPU machine's own: its C and C++ runtimes, its driver and its NCCL.
NOT_CARRIED = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cuda|nccl))\.so")


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def dependencies(program: Path) -> dict[str, Path]:
    """The libraries to carry for `program`, by the names that the loader asks for."""
    found = re.findall(r"^\s*(\S+) => (not found|.+(?= \(0x))", output_of("ldd", program), re.M)
    carried = {name: path for name, path in found if not NOT_CARRIED.match(name)}
    if missing := [name for name, path in carried.items() if path == "not found"]:
        sys.exit(f"{program} needs {', '.join(missing)}, which the loader cannot find")
    return {name: Path(path) for name, path in carried.items()}


def copy_binary(source: Path, target: Path, runpath: str) -> None:
    """Libraries are found by run path, as LD_LIBRARY_PATH would also give them to PyTorch."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
    subprocess.run(["patchelf", "--set-rpath", runpath, target], check=True)


def pack(build: Path, out: Path) -> None:
    libraries: dict[str, Path] = {}
    for program in PROGRAMS:
        libraries |= dependencies(build / program)
        copy_binary(build / program, out / program, "$ORIGIN/" + "../" * program.count("/") + "lib")
    for name, path in libraries.items():
        copy_binary(path, out / "lib" / name, "$ORIGIN")

    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(build / "python", out / "python", ignore=caches)
    shutil.copytree(REPO / "client/examples", out / "examples", ignore=caches)
    scripts = [*REPO.glob("tests/bench/*.py"), *REPO.glob("tests/gpu/*.py")]
    for file in [*scripts, *(REPO / name for name in BENCH_FILES)]:
        (out / file.parent.relative_to(REPO)).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, out / file.relative_to(REPO))
    (out / "run").write_text(RUN)
    (out / "run").chmod(0o755)

    describe = ["git", "-C", REPO, "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    (out / MARKER).write_text(commit or "unknown")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--build", type=Path, default=REPO / "build", help="default: build/")
    parser.add_argument("out", type=Path, help="a new or empty folder, or a bundle to replace")
    arguments = parser.parse_args()
    build, out = arguments.build, arguments.out

    for needed in [*PROGRAMS, "python/commpool/_native.abi3.so"]:
        if not (build / needed).exists():
            sys.exit(f"{build / needed} is missing: build everything first, with ./dev build")
    if not shutil.which("patchelf"):
        sys.exit("patchelf is not on PATH: install it")
    if (out / MARKER).exists():
        shutil.rmtree(out)
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        sys.exit(f"{out} exists and is not a bundle, so it will not be replaced")
    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).touch()  # So that a bundle that was left half made can be replaced too.

    pack(build, out)
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    if size >= LIMIT:
        sys.exit(f"{out} is {size / 2**20:.1f} MiB, and must be under {LIMIT >> 20} MiB")
    print(f"{out}: {size / 2**20:.1f} MiB. On the GPU machine: {out.name}/run --report DIR")


if __name__ == "__main__":
    main()
