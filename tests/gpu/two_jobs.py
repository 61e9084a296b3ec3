"""The bundle's step for `commpoolctl run --turns`: two unchanged jobs that do not fit together."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from answers import record

MiB, GiB = 1 << 20, 1 << 30
COMMPOOLCTL = Path(os.environ["COMMPOOL_BUILD_DIR"]) / "bin/commpoolctl"


def job(size: int, steps: int) -> None:
    """Two fifths of its peak last from step to step. It multiplies matrices, eagerly."""
    torch.manual_seed(0)
    kept = torch.zeros(size * 2 // 5 // 4, dtype=torch.int32, device="cuda")
    model = torch.nn.Linear(256, 256).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    # torch keeps cuBLAS's workspaces. Made later, one would split the large block, which is then
    # of no use to the next step.
    model(torch.ones(8, 256, device="cuda")).sum().backward()
    print("ready", flush=True)
    sys.stdin.readline()
    for _ in range(steps):
        loss = model(torch.randn(8, 256, device="cuda")).square().mean()
        kept += torch.ones(size * 3 // 5 // 4, dtype=torch.int32, device="cuda")[: len(kept)]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        time.sleep(0.25)
    assert kept.min().item() == kept.max().item() == steps
    print(model.weight.double().sum().item().hex())


def fill() -> None:
    """Takes all of the card that it can get, and is then idle."""
    blocks, size = [], GiB
    while size >= 2 * MiB:
        try:
            blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 2
    print("ready", flush=True)
    sys.stdin.readline()


@contextlib.contextmanager
def taking_turns(*flags: str) -> Iterator[list[str | Path]]:
    """What to put before each command. They share a daemon, which has ended afterwards."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield [COMMPOOLCTL, "run", "--turns", "--dir", f"{directory}/run", *flags, "--"]
        while Path(directory, "run/control.sock").exists():
            time.sleep(0.05)


def start_on_a_full_card(flags: list[str], small: bool) -> None:
    """Only a real card shows that the CUDA runtime makes its context where --turns can see it."""
    sizes = {"COMMPOOL_SIM_GPU_BYTES": "64MiB", "COMMPOOL_SIM_CONTEXT_BYTES": "6MiB"}
    options = {"env": os.environ | (sizes if small else {}), "text": True}
    newcomer = "import torch; print(torch.ones(8, 8, device='cuda').matrix_power(2)[0, 0].item())"
    with taking_turns(*flags) as turns:
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        with subprocess.Popen(
            [*turns, sys.executable, __file__, "--fill"], **pipes, **options
        ) as holder:
            assert holder.stdout.readline() == "ready\n"
            printed = subprocess.check_output([*turns, sys.executable, "-c", newcomer], **options)
    assert (printed, holder.returncode) == ("8.0\n", 0)
    record("checks", "an unchanged job starts on a full card", "passed")


def together(command: list[str | Path], count: int) -> tuple[list[tuple[str, str]], float]:
    """What each printed, and the seconds from when all were ready."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    jobs = [subprocess.Popen(command, text=True, **pipes) for _ in range(count)]
    for each in jobs:
        assert each.stdout.readline() == "ready\n", each.communicate()
    start = time.monotonic()
    for each in jobs:
        print(file=each.stdin, flush=True)
    printed = [each.communicate() for each in jobs]
    assert not any(each.returncode for each in jobs), printed
    return printed, time.monotonic() - start


def main(flags: list[str], small: bool) -> None:
    """Each has 50 GiB, or five eighths of a smaller card."""
    size = 30 * MiB if small else min(50 * GiB, torch.cuda.mem_get_info()[1] * 5 // 8)
    limit = "50MiB" if small else str(size * 8 // 5 - GiB)
    command = [sys.executable, __file__, "--job", str(size), "12" if small else "24"]
    [(expected, _)], alone = together(command, 1)
    with taking_turns("--gpu-limit", limit, *flags) as turns:
        printed, both = together([*turns, *command], 2)
    assert [output for output, _ in printed] == [expected] * 2, (expected, printed)
    reports = re.findall(r"this job (paused .*)", "".join(errors for _, errors in printed))
    assert reports, f"neither job paused: {printed}"
    record("checks", "two unchanged jobs equal their solo runs", " ".join(reports))
    record("times", "an unchanged job alone", alone)
    record("times", "two unchanged jobs in turns", both)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the daemon.")
    parser.add_argument("--small", action="store_true", help="for the simulated GPU")
    parser.add_argument("--job", nargs=2, type=int, metavar=("BYTES", "STEPS"), help="be one job")
    parser.add_argument("--fill", action="store_true", help="be a job that fills the card")
    options, daemon_flags = parser.parse_known_args()
    if options.job:
        job(*options.job)
    elif options.fill:
        fill()
    else:
        main(daemon_flags, options.small)
        start_on_a_full_card(daemon_flags, options.small)
