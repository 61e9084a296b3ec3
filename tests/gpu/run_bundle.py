"""Run commpool's GPU checks on this machine, and write answers.json, report.md and log.txt.

This is `./run` in a folder made by make_bundle.py. Start it with the Python that has torch.
"""

import argparse
import contextlib
import datetime
import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import answers
import machine

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 3
OTHER_ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}


@dataclass
class Step:
    name: str
    seconds: float  # Its share of the time. What it leaves goes to the steps after it.
    command: list[str | Path]
    gpus: int = 1  # It is skipped with fewer.
    needs: str | None = None  # A module, without which it is skipped.
    simulated: bool = True  # Whether the simulated GPU can run it.
    env: dict[str, str] = field(default_factory=dict)


def stages(simulation: Path | None) -> dict[str, list[Step]]:
    """The most valuable come first. Each stage fits in ten minutes.

    On a simulated driver, whose speed means nothing, the sizes are small.
    """
    flags = ["--device-nodes", simulation / "dev"] if simulation else []
    small = ["--small"] if simulation else []

    def private(*command: str | Path, limits: tuple[str, ...] = ()) -> list[str | Path]:
        return [ROOT / "bin/commpoolctl", "run", *flags, *limits, "--", *command]

    def python(script: str, *arguments: str | Path) -> list[str | Path]:
        return [sys.executable, ROOT / script, *arguments]

    def sized(name: str, seconds: float, **options) -> Step:
        return Step(
            name, seconds, python("tests/gpu/real_sizes.py", name, *small, *flags), **options
        )

    checks = python("tests/gpu/torch_checks.py", *(["--seconds", "300"] if simulation else []))
    bandwidth = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=gpu"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(ROOT / "tests/gpu/collective_bandwidth.py", "--record"),
        *(["--mib", "1", "--repeats", "1"] if simulation else ["--mib", "1", "16", "256"]),
    ]
    room_for_one = "--host-limit", "64MiB", "--gpu-limit", "64MiB"
    return {
        "answers": [Step("probe", 180, [ROOT / "tests/bin/gpu_probe"])],
        "sizes": [
            Step("fsdp2", 150, private(*python("tests/bench/saving.py", *small))),
            sized("switch", 180),
            sized("weights", 80),
            sized("llama", 60, needs="transformers"),
            sized("across-chunks", 30),
            sized("malloc-async", 30, simulated=False, env=OTHER_ALLOCATOR),
        ],
        "unchanged": [Step("two-jobs", 240, python("tests/gpu/two_jobs.py", *small, *flags))],
        "checks": [
            Step("example-local", 15, private(ROOT / "bin/collectives", "--local")),
            Step("example-symmetric", 15, private(ROOT / "bin/collectives", "--symmetric")),
            Step("demo", 40, private(*python("examples/train_fsdp2.py"))),
            Step("turns", 40, private(*python("examples/take_turns.py"), limits=room_for_one)),
            Step("rl-loop", 80, private(*python("examples/rl_loop.py")), needs="vllm"),
            Step("pytorch", 90, private(*checks)),
            Step("bandwidth", 30, private(*bandwidth), gpus=2),
            Step("bench", 80, python("tests/bench/gpu.py", *small, *flags)),
            Step("contract", 180, [ROOT / "tests/bin/contract_test"]),
        ],
    }


def limit_of(left: list[Step], seconds_left: float, scale: float) -> float:
    """For the first of the steps that are left: all the time but the shares of the others."""
    shares = [step.seconds * scale for step in left]
    # Stopping a step takes a moment, which those after it pay for together.
    return max(seconds_left - sum(shares[1:]), seconds_left * shares[0] / sum(shares))


def nccl_directories() -> list[str]:
    """Where the wheels beside torch have NCCL."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else []
    return [str(path.parent) for root in roots for path in Path(root).glob("*/lib/libnccl.so.2")]


def environment() -> dict[str, str]:
    def joined(*parts: str | Path | None) -> str:
        return os.pathsep.join(str(part) for part in parts if part)

    inherited = {name: value for name, value in os.environ.items() if name != "COMMPOOL_DIR"}
    modules = [ROOT / name for name in ("python", "examples", "tests/bench", "tests/gpu")]
    return {
        "NCCL_DEBUG": "WARN",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        **inherited,
        "PATH": joined(ROOT / "bin", os.getenv("PATH")),
        "PYTHONPATH": joined(*modules, os.getenv("PYTHONPATH")),
        "LD_LIBRARY_PATH": joined(os.getenv("LD_LIBRARY_PATH"), *nccl_directories()),
        "COMMPOOL_BUILD_DIR": str(ROOT),
        "COMMPOOL_TEST_DEVICE": "cuda",
    }


def obstacle(step: Step) -> str | None:
    if step.gpus > 1 and machine.gpu_count() < step.gpus:
        return f"{step.gpus} GPUs"
    if not step.simulated and machine.simulated_driver():
        return "a real GPU"
    return step.needs if step.needs and not importlib.util.find_spec(step.needs) else None


def execute(step: Step, limit: float, log: Path, meanwhile: Callable[[], None]) -> str:
    """Runs a step with its output added to `log`, and leaves none of its processes behind."""
    if machine.gpu_count() == 0:
        return "FAILED to run: there is no GPU"
    if limit <= 0:
        return "FAILED to run: no time was left"
    with log.open("a") as output:
        try:
            process = subprocess.Popen(
                step.command,
                env=environment() | step.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return f"FAILED to start: {error}"
    deadline = time.monotonic() + limit
    try:
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(min(left, 1))
                return "passed" if status == 0 else f"FAILED with status {status}"
            meanwhile()
        return f"FAILED to end within {limit:.1f} s"
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(GRACE_SECONDS)


def add_contract_results(found: answers.Answers, output: str) -> None:
    """From GoogleTest's line for each test, since it may not live to print its totals."""
    ends = re.findall(r"(?m)^\[ +(OK|SKIPPED|FAILED) +\] (\w[\w./]+).*\(\d+ ms\)$", output)
    if ends:
        words = [word for word, _ in ends]
        checks = found.setdefault("checks", {})
        checks["contract"] = f"{words.count('OK')} passed, {words.count('SKIPPED')} skipped"
        checks |= {f"contract: {test}": word for word, test in ends if word == "FAILED"}


def run_step(step: Step, limit: float, found: answers.Answers, directory: Path) -> None:
    log = directory / "log.txt"
    with log.open("a") as output:
        print(f"\n===== {step.name}: {' '.join(map(str, step.command))}", file=output)
    offset, start = log.stat().st_size, time.monotonic()

    def save() -> None:
        output = log.read_bytes()[offset:].decode(errors="replace")
        answers.add_results(found, output)
        add_contract_results(found, output)
        answers.write(found, directory)

    try:
        lack = obstacle(step)
        verdict = f"skipped: it needs {lack}" if lack else execute(step, limit, log, save)
        found["steps"][step.name] = f"{verdict} ({time.monotonic() - start:.1f} s)"
    finally:
        save()
    print(f"{step.name}: {found['steps'][step.name]}", flush=True)


def begin(directory: Path) -> answers.Answers:
    """A run adds to the results in `directory` if this bundle wrote them, on such a machine."""
    here = {"commit": (ROOT / ".commpool-bundle").read_text(), **machine.describe()}
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / "answers.json").exists():
        return {"machine": {"date": str(datetime.date.today()), **here}, "steps": {}}
    earlier = answers.read(directory / "answers.json")
    if other := [name for name in here if earlier["machine"].get(name) != here[name]]:
        sys.exit(f"{directory} has results with another {other[0]!r}: choose another --report")
    return earlier


def main() -> None:
    by_stage = stages(machine.simulated_driver())
    names = [*by_stage, *(step.name for steps in by_stage.values() for step in steps)]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=Path("report"), metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="stages or steps")
    parser.add_argument("--seconds", type=float, help="for all the steps together")
    arguments = parser.parse_args()
    plan = [
        step
        for stage, steps in by_stage.items()
        for step in steps
        if stage in arguments.only or step.name in arguments.only
    ]

    # As an exception, so that the step in progress is stopped too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    shares = sum(step.seconds for step in plan)
    seconds = shares if arguments.seconds is None else max(arguments.seconds, 1e-3)
    deadline = time.monotonic() + seconds
    found = begin(arguments.report)
    found["steps"] |= {step.name: "UNFINISHED" for step in plan}
    for index, step in enumerate(plan):
        limit = limit_of(plan[index:], deadline - time.monotonic(), seconds / shares)
        run_step(step, limit, found, arguments.report)
    print(f"The results are in {arguments.report / 'report.md'}.")
    sys.exit(any(found["steps"][step.name].startswith("FAILED") for step in plan))


if __name__ == "__main__":
    main()
