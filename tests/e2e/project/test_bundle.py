"""The GPU bundle, run on the simulated driver as if on a machine that has nothing of ours."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BUILD, COMMPOOLD, REPO, SIM, MiB, run, simulate

MAKE_BUNDLE = REPO / "tests/gpu/make_bundle.py"
STEPS = [
    "probe",
    "example-local",
    "example-symmetric",
    "demo",
    "turns",
    "pytorch",
    "bench",
    "contract",
]

# Covers each path before "--" in a private mount namespace, then runs the rest.
HIDE = """
while [ "$1" != -- ]; do
  if [ -d "$1" ]; then mount -t tmpfs none "$1"; else mount --bind /dev/null "$1"; fi
  shift
done
shift
exec "$@"
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A bundle that is not where it was made."""
    root = tmp_path_factory.mktemp("bundle")
    made = run(sys.executable, MAKE_BUNDLE, "--build", BUILD, root / "made")
    assert made.returncode == 0, made.stderr
    return (root / "made").rename(root / "moved")


@pytest.fixture
def two_gpus(tmp_path):
    """The environment of a machine with simulated GPUs, whose driver is outside the build."""
    driver = shutil.copytree(SIM, tmp_path / "driver", symlinks=True)
    (machine := tmp_path / "machine").mkdir()
    yield {
        "PATH": os.defpath,
        "OMP_NUM_THREADS": "1",
        **simulate.driver_environment(machine, driver),
        **simulate.torch_environment(driver),
    }
    assert simulate.violations(machine) == ""


@pytest.fixture
def one_gpu(two_gpus):
    """Its ranks pose as two hosts, so NCCL gives them no windows."""
    return two_gpus | {"CUDA_VISIBLE_DEVICES": "0"}


def out_of_reach():
    """A command prefix that hides the build, the sources and the daemon's main libraries."""
    unshare = ["unshare", "--mount", "--map-root-user"]
    if (tried := run(*unshare, "true")).returncode != 0:
        pytest.skip(f"cannot make a mount namespace here: {tried.stderr}")
    needed = r"lib(?:grpc|gpr|upb|protobuf|absl|re2|cares|spdlog|fmt)\S* => (\S+)"
    libraries = {Path(path).resolve() for path in re.findall(needed, run("ldd", COMMPOOLD).stdout)}
    hidden = [*libraries, BUILD, REPO / "client", REPO / "tests"]
    return [*unshare, "sh", "-ec", HIDE, "hide", *hidden, "--"]


def verdicts(report):
    return dict(re.findall(r"^\| (\S+) \| (.+) \| [\d.]+ \|$", report, re.M))


def test_bundle_is_small_and_has_no_links_driver_or_runtime(bundle):
    files = [path for path in bundle.rglob("*") if not path.is_dir()]
    assert sum(path.stat().st_size for path in files) < 60 * MiB
    assert not [path for path in bundle.rglob("*") if path.is_symlink()]
    foreign = re.compile(r"lib(cuda|nccl|nvidia-ml|c|stdc\+\+)\.so")
    assert not [path for path in files if foreign.match(path.name)]


@pytest.mark.timeout(1300)
def test_every_step_passes_on_one_card_with_the_build_and_the_system_grpc_out_of_reach(
    bundle, one_gpu, tmp_path
):
    hide = out_of_reach()
    unbundled = shutil.copy(COMMPOOLD, tmp_path)
    assert run(*hide, unbundled, "--help").returncode == 127, "the libraries are not hidden"

    command = [*hide, sys.executable, bundle / "run", "--report", "out", "--seconds", "1200"]
    done = subprocess.run(command, cwd=tmp_path, env=one_gpu, capture_output=True, text=True)
    assert (tmp_path / "out").exists(), done.stderr
    assert done.returncode == 0, (tmp_path / "out/log.txt").read_text()
    report = (tmp_path / "out/report.md").read_text()
    assert verdicts(report) == dict.fromkeys(STEPS, "passed") | {
        "bandwidth": "skipped: it needs 2 GPUs",
        "rl-loop": "skipped: it needs vllm",
    }
    assert len(re.findall(r"(?m)^- \S+: passed on nccl ", report)) == 25
    for words in ["SIMULATED", "1 x Simulated GPU", "NCCL: 2.", "torch: 2.", "window: null"]:
        assert words in report
    assert "| FSDP2 step" in report
    assert re.search(r"PASSED: [1-9]\d+ tests", report)
    assert sorted(os.listdir(tmp_path / "out")) == ["log.txt", "report.md"]


@pytest.mark.timeout(900)
def test_the_pytorch_steps_pass_on_two_cards(bundle, two_gpus, tmp_path):
    """ctest runs the other steps on two, and the benchmark needs only one."""
    steps = ["demo", "turns", "pytorch", "bandwidth"]
    command = [sys.executable, bundle / "run", "--report", tmp_path, "--seconds", "800", "--only"]
    done = subprocess.run([*command, *steps], env=two_gpus, capture_output=True, text=True)
    log = (tmp_path / "log.txt").read_text()
    assert verdicts(done.stdout) == dict.fromkeys(steps, "passed"), log
    assert len(re.findall(r"(?m)^- \S+: passed on nccl ", done.stdout)) == 25
    assert done.stdout.count("| reduce-scatter (AVG) |") == 3
    for words in ["NCCL are SIMULATED", "2 ranks, nccl, cuda", "all-gather: yes", "bit for bit"]:
        assert words in log


def test_the_daemons_libraries_stay_out_of_the_trainer(bundle):
    environment = runpy.run_path(str(bundle / "run"))["environment"]()
    code = "import commpool.torch; print(open('/proc/self/maps').read())"
    maps = run(sys.executable, "-c", code, env=environment, check=True).stdout
    assert f"{bundle}/python/commpool/libcommpool.so" in maps
    assert f"{bundle}/lib/" not in maps
    assert str(bundle) not in environment["LD_LIBRARY_PATH"]


def test_a_failed_step_fails_the_run_but_not_the_steps_after_it(bundle, two_gpus, tmp_path):
    broken = {**two_gpus, "COMMPOOL_SIM_FAIL": "ncclCommRegister"}
    only = ["--only", "example-local", "example-symmetric"]
    done = run(sys.executable, bundle / "run", "--report", tmp_path, *only, env=broken)
    assert done.returncode == 1
    assert verdicts((tmp_path / "report.md").read_text()) == {
        "example-local": "FAILED with status 1",
        "example-symmetric": "passed",
    }
    assert "ncclCommRegister failed" in (tmp_path / "log.txt").read_text()


def test_steps_are_stopped_when_the_time_is_up(bundle, one_gpu, tmp_path):
    # One of the probe's ranks is half a second late on purpose, so it cannot be done in time.
    limits = ["--only", "probe", "demo", "--seconds", "0.4"]
    done = run(sys.executable, bundle / "run", "--report", tmp_path, *limits, env=one_gpu)
    assert done.returncode == 1
    found = verdicts(done.stdout)
    assert [found[step].startswith("FAILED to ") for step in ("probe", "demo")] == [True, True]


def test_steps_that_all_hang_each_get_their_share_and_no_more_than_the_total():
    runner = runpy.run_path(str(REPO / "tests/gpu/run_bundle.py"))
    plan, left = runner["steps"](None), runner["TOTAL_SECONDS"]
    assert runner["limit_of"](plan[1:], left, 1) == plan[0].seconds + plan[1].seconds
    for index, step in enumerate(plan):
        limit = runner["limit_of"](plan[index:], left, 1)
        assert limit == pytest.approx(step.seconds)
        left -= limit
    assert left == pytest.approx(0)


def test_a_folder_that_is_not_a_bundle_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    refused = run(sys.executable, MAKE_BUNDLE, "--build", BUILD, tmp_path)
    assert refused.returncode == 1
    assert "is not a bundle" in refused.stderr
    assert os.listdir(tmp_path) == ["notes"]
