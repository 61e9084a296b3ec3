#!/usr/bin/env python3
"""Run commpool's GPU checks on this machine, and write a report.

This is `./run` in a folder made by make_bundle.py. Start it with the Python that has torch.
"""

import argparse
import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOTAL_SECONDS = 570
GRACE_SECONDS = 3


@dataclass
class Step:
    name: str
    seconds: float  # Its share of TOTAL_SECONDS. What it leaves goes to the steps after it.
    command: list[str | Path]
    gpus: int = 0  # It is skipped with fewer.
    needs: str | None = None  # A module, without which it is skipped.


@dataclass
class Outcome:
    step: Step
    verdict: str
    seconds: float
    output: str


def steps(simulation: Path | None) -> list[Step]:
    """The longest comes last, where it can have whatever time the others leave.

    On a simulated driver, whose speed means nothing, the benchmarks only show that they run.
    """
    daemon_flags = ["--device-nodes", simulation / "dev"] if simulation else []
    sizes = ["--mib", "1", "--repeats", "1"] if simulation else ["--mib", "1", "16", "256"]
    bench = [HERE / "tests/bench/gpu.py", *(["--quick"] if simulation else []), *daemon_flags]
    checks = [HERE / "tests/gpu/torch_checks.py", *(["--seconds", "300"] if simulation else [])]
    private = [HERE / "bin/commpoolctl", "run", *daemon_flags, "--"]
    bandwidth = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=gpu"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(HERE / "tests/gpu/collective_bandwidth.py", *sizes),
    ]
    turns = [
        *(HERE / "bin/commpoolctl", "run", *daemon_flags),
        *("--host-limit", "64MiB", "--gpu-limit", "64MiB"),
        *("--", sys.executable, HERE / "examples/take_turns.py"),
    ]
    return [
        Step("probe", 60, [HERE / "tests/bin/gpu_probe"]),
        Step("example-local", 15, [*private, HERE / "bin/collectives", "--local"]),
        Step("example-symmetric", 15, [*private, HERE / "bin/collectives", "--symmetric"]),
        Step("demo", 50, [*private, sys.executable, HERE / "examples/train_fsdp2.py"]),
        Step("turns", 40, turns),
        Step(
            "rl-loop", 100, [*private, sys.executable, HERE / "examples/rl_loop.py"], needs="vllm"
        ),
        Step("pytorch", 90, [*private, sys.executable, *checks]),
        Step("bandwidth", 30, [*private, *bandwidth], gpus=2),
        Step("bench", 70, [sys.executable, *bench]),
        Step("contract", 100, [HERE / "tests/bin/contract_test"]),
    ]


def limit_of(left: list[Step], seconds_left: float, scale: float) -> float:
    """For the first of the steps that are left: all the time but the shares of the others."""
    shares = [step.seconds * scale for step in left]
    # Stopping a step takes a moment, which those after it pay for together.
    return max(seconds_left - sum(shares[1:]), seconds_left * shares[0] / sum(shares))


def simulated_driver() -> Path | None:
    """The simulated driver's directory, if that is the libcuda.so.1 that the loader finds."""
    with contextlib.suppress(OSError):
        if hasattr(ctypes.CDLL("libcuda.so.1"), "commpool_sim_count"):
            mapped = re.findall(r"/.*/libcuda\.so\.1$", Path("/proc/self/maps").read_text(), re.M)
            return Path(mapped[0]).parent
    return None


def gpu_count() -> int:
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def nccl_directories() -> list[str]:
    """Where the wheels beside torch have NCCL."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else []
    return [str(path.parent) for root in roots for path in Path(root).glob("*/lib/libnccl.so.2")]


def environment() -> dict[str, str]:
    def joined(*parts: str | Path | None) -> str:
        return os.pathsep.join(str(part) for part in parts if part)

    inherited = {name: value for name, value in os.environ.items() if name != "COMMPOOL_DIR"}
    return {
        "NCCL_DEBUG": "WARN",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        **inherited,
        "PATH": joined(HERE / "bin", os.getenv("PATH")),
        "PYTHONPATH": joined(HERE / "python", HERE / "examples", os.getenv("PYTHONPATH")),
        "LD_LIBRARY_PATH": joined(os.getenv("LD_LIBRARY_PATH"), *nccl_directories()),
        "COMMPOOL_BUILD_DIR": str(HERE),
        "COMMPOOL_TEST_DEVICE": "cuda",
    }


def execute(step: Step, limit: float, log: Path) -> str:
    """Runs a step with its output added to `log`, and leaves none of its processes behind."""
    with log.open("a") as output:
        try:
            process = subprocess.Popen(
                step.command,
                env=environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return f"FAILED to start: {error}"
    try:
        status = process.wait(limit)
        return "passed" if status == 0 else f"FAILED with status {status}"
    except subprocess.TimeoutExpired:
        return f"FAILED to end within {limit:.1f} s"
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(GRACE_SECONDS)


def run_step(step: Step, limit: float, log: Path) -> Outcome:
    with log.open("a") as output:
        print(f"\n===== {step.name}: {' '.join(map(str, step.command))}", file=output)
    offset = log.stat().st_size
    start = time.monotonic()
    if step.gpus and gpu_count() < step.gpus:
        verdict = f"skipped: it needs {step.gpus} GPUs"
    elif step.needs and not importlib.util.find_spec(step.needs):
        verdict = f"skipped: it needs {step.needs}"
    elif limit > 0:
        verdict = execute(step, limit, log)
    else:
        verdict = "FAILED to run: no time was left"
    output = log.read_bytes()[offset:].decode(errors="replace")
    return Outcome(step, verdict, time.monotonic() - start, output)


def kernel_driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=10).split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return "unknown"


def torch_version() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return f"not installed for {sys.executable}"


def report(simulated: bool, driver: str, outcomes: list[Outcome], planned: int) -> str:
    output = "\n".join(outcome.output for outcome in outcomes)

    def first(pattern: str) -> str:
        return next(iter(re.findall(pattern, output)), "unknown")

    backend = first(r"Training with stock FSDP2: \d+ ranks, (\w+)")
    lines = ["# commpool GPU report", ""]
    if simulated:
        lines += ["**The driver and NCCL were SIMULATED. Nothing here is a GPU result.**", ""]
    if backend == "gloo":
        lines += ["**The demo ran on gloo and the host pool, as torch found no GPU.**", ""]
    lines += [
        f"- commit: {(HERE / '.commpool-bundle').read_text()}",
        f"- card: {first(r'finding: card: (.*)')}",
        f"- driver: {first(r'finding: driver: (.*)')}, version {driver}",
        f"- NCCL: {first(r'finding: NCCL: (.*)')}",
        f"- torch: {torch_version()}, on Python {platform.python_version()}",
        f"- demo back end: {backend}",
        f"- system: {platform.platform()}",
        "",
        "| Step | Result | Seconds |",
        "|---|---|---|",
        *(f"| {o.step.name} | {o.verdict} | {o.seconds:.1f} |" for o in outcomes),
    ]
    if len(outcomes) < planned:
        lines += ["", f"Unfinished: {len(outcomes)} of {planned} steps have run."]
    sections = {
        "The probe's findings": r"finding: (?!card|driver|NCCL:)(.*)",
        "The PyTorch checks": r"(?m)^check: (.*)",
        "The contract suite": r"(?m)^\[  (PASSED .*|SKIPPED \] \d+ tests?|FAILED  \] \w+\.\S+\w)",
    }
    for title, pattern in sections.items():
        found = dict.fromkeys(re.sub(r" +\] ", ": ", line) for line in re.findall(pattern, output))
        if found:
            lines += ["", f"## {title}", "", *(f"- {line}" for line in found)]
    titles = {"bandwidth": "Collective bandwidth", "bench": "The benchmark"}
    for outcome in outcomes:
        table = re.findall(r"(?m)^(?:\|[ -].*|Skipped: .*)", outcome.output)
        if table and outcome.step.name in titles:
            lines += ["", f"## {titles[outcome.step.name]}", "", *table]
    return "\n".join([*lines, "", "Every step's output is in log.txt.", ""])


def main() -> None:
    simulation = simulated_driver()
    plan = steps(simulation)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=Path("report"), metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=[step.name for step in plan])
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="for all the steps")
    arguments = parser.parse_args()
    plan = [step for step in plan if not arguments.only or step.name in arguments.only]

    # As an exception, so that the step in progress is stopped too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    deadline = time.monotonic() + arguments.seconds
    driver = "none" if simulation else kernel_driver()
    arguments.report.mkdir(parents=True, exist_ok=True)
    log, summary = arguments.report / "log.txt", arguments.report / "report.md"
    log.write_text("")
    outcomes = []
    scale = max(arguments.seconds, 1e-3) / sum(step.seconds for step in plan)
    for index, step in enumerate(plan):
        outcome = run_step(step, limit_of(plan[index:], deadline - time.monotonic(), scale), log)
        outcomes.append(outcome)
        print(f"{step.name}: {outcome.verdict} ({outcome.seconds:.1f} s)", flush=True)
        # After every step, in case the machine is taken away.
        summary.write_text(report(bool(simulation), driver, outcomes, len(plan)))
    print(f"\n{summary.read_text()}")
    sys.exit(any(outcome.verdict.startswith("FAILED") for outcome in outcomes))


if __name__ == "__main__":
    main()
