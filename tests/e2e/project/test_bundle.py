"""The GPU bundle, run on the simulated driver as if on a machine that has nothing of ours."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness import BUILD, COMMPOOLD, REPO, SIM, MiB, run, simulate, wait_until

sys.path.append(str(REPO / "tests/gpu"))
answers, runner = map(importlib.import_module, ["answers", "run_bundle"])

MAKE_BUNDLE = REPO / "tests/gpu/make_bundle.py"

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
    built = [each for each in BUILD.iterdir() if not Path(sys.prefix).is_relative_to(each)]
    hidden = [*libraries, *filter(Path.is_dir, built), REPO / "client", REPO / "tests"]
    return [*unshare, "sh", "-ec", HIDE, "hide", *hidden, "--"]


def results(directory):
    return answers.read(directory / "answers.json")


def verdicts(directory):
    return {step: said.partition(" (")[0] for step, said in results(directory)["steps"].items()}


def test_bundle_is_small_and_has_no_links_driver_or_runtime(bundle):
    files = [path for path in bundle.rglob("*") if not path.is_dir()]
    assert sum(path.stat().st_size for path in files) < 60 * MiB
    assert not [path for path in bundle.rglob("*") if path.is_symlink()]
    foreign = re.compile(r"lib(cuda|nccl|nvidia-ml|c|stdc\+\+)\.so")
    assert not [path for path in files if foreign.match(path.name)]


@pytest.mark.oldest
@pytest.mark.timeout(900)
def test_the_pytorch_checks_pass_with_the_build_and_the_system_grpc_out_of_reach(
    bundle, two_gpus, one_gpu, tmp_path
):
    """On one card under the oldest torch, and on two under the newest."""
    hide = out_of_reach()
    unbundled = shutil.copy(COMMPOOLD, tmp_path)
    assert run(*hide, unbundled, "--help").returncode == 127, "the libraries are not hidden"

    env = one_gpu if torch.__version__ < "2.12" else two_gpus
    command = [*hide, sys.executable, bundle / "run", "--only", "pytorch", "--seconds", "800"]
    done = run(*command, cwd=tmp_path, env=env, timeout=None)
    out = tmp_path / "report"
    assert out.exists(), done.stderr
    assert done.returncode == 0, (out / "log.txt").read_text()
    checks = results(out)["checks"].values()
    assert [said.partition(" (")[0] for said in checks] == 26 * ["passed on nccl"]
    assert "SIMULATED" in (out / "report.md").read_text()
    assert sorted(os.listdir(out)) == ["answers.json", "log.txt", "report.md"]


def test_two_unchanged_jobs_take_turns_from_the_bundle(bundle, one_gpu, tmp_path):
    command = [sys.executable, bundle / "run", "--report", tmp_path, "--only", "two-jobs"]
    assert run(*command, env=one_gpu).returncode == 0, (tmp_path / "log.txt").read_text()
    assert "paused" in results(tmp_path)["checks"]["two unchanged jobs equal their solo runs"]


def probed(bundle, env, directory):
    done = run(sys.executable, bundle / "run", "--report", directory, "--only", "answers", env=env)
    assert done.returncode == 0, (directory / "log.txt").read_text()
    return results(directory)


def test_the_probe_tells_two_drivers_apart_and_measures_costs_that_the_simulation_takes(
    bundle, one_gpu, tmp_path
):
    first = probed(bundle, one_gpu, tmp_path / "first")
    assert first["machine"]["simulated"]
    assert first["answers"]["map at an offset"] == "NOT_SUPPORTED"
    assert first["answers"]["pin what is pinned"] == "HOST_MEMORY_ALREADY_REGISTERED"
    other = {"COMMPOOL_SIM_REEXPORT": "fd", "COMMPOOL_SIM_COSTS": answers.costs(first)}
    assert (
        answers.differences(first, probed(bundle, one_gpu | other, tmp_path / "second")).items()
        >= {
            "an imported handle can be exported": (False, True),
            "mapped, imported memory can be exported again": (False, True),
        }.items()
    )
    assert answers.differences(first, first) == {}


def test_the_simulated_driver_answers_the_probe_as_a_real_card_did(bundle, one_gpu, tmp_path):
    card = answers.read()
    assert not card["machine"]["simulated"]
    major, minor, patch = map(int, card["machine"]["NCCL"].split("."))
    env = one_gpu | {"COMMPOOL_SIM_NCCL_VERSION": f"{major}{minor:02}{patch:02}"}
    found = answers.differences(probed(bundle, env, tmp_path), card)
    not_asked_yet = {"copy into what is pinned for reading, wait"} - card["answers"].keys()
    assert found.keys() == not_asked_yet, found


def test_the_daemons_libraries_stay_out_of_the_trainer(bundle, monkeypatch):
    monkeypatch.setattr(runner, "ROOT", bundle)
    environment = runner.environment()
    code = "import commpool; print(open('/proc/self/maps').read())"
    maps = run(sys.executable, "-c", code, env=environment, check=True).stdout
    assert f"{bundle}/python/commpool/libcommpool.so" in maps
    assert f"{bundle}/lib/" not in maps
    assert str(bundle) not in environment["LD_LIBRARY_PATH"]


def test_a_failed_step_fails_the_run_but_not_the_steps_after_it(bundle, two_gpus, tmp_path):
    broken = {**two_gpus, "COMMPOOL_SIM_FAIL": "ncclCommRegister"}
    only = ["--only", "example-local", "example-symmetric"]
    done = run(sys.executable, bundle / "run", "--report", tmp_path, *only, env=broken)
    assert done.returncode == 1
    assert verdicts(tmp_path) == {
        "example-local": "FAILED with status 1",
        "example-symmetric": "passed",
    }
    assert "ncclCommRegister failed" in (tmp_path / "log.txt").read_text()


def test_a_later_run_adds_to_the_results_unless_they_are_another_machines(
    bundle, two_gpus, tmp_path
):
    command = [sys.executable, bundle / "run", "--report", tmp_path, "--only"]
    for step in "example-local", "malloc-async":
        run(*command, step, env=two_gpus, check=True)
    both = {"example-local": "passed", "malloc-async": "skipped: it needs a real GPU"}
    assert verdicts(tmp_path) == both
    refused = run(*command, "example-local", env={"PATH": os.defpath, "CUDA_VISIBLE_DEVICES": ""})
    assert "has results with another 'simulated'" in refused.stderr
    assert (refused.returncode, verdicts(tmp_path)) == (1, both)


def test_results_are_written_while_their_step_runs_and_survive_its_end(bundle, one_gpu, tmp_path):
    # Its first pin then takes days, and the answers about the card come before that.
    env = one_gpu | {"COMMPOOL_SIM_COSTS": "first_pin_speed=1,later_pin_speed=1"}
    command = [sys.executable, bundle / "run", "--report", tmp_path, "--only", "probe"]
    with subprocess.Popen(command, env=env) as process:
        try:
            wait_until(lambda: (tmp_path / "answers.json").exists(), 60)
            wait_until(lambda: "granularity" in results(tmp_path).get("answers", {}), 60)
        finally:
            process.terminate()
    assert verdicts(tmp_path) == {"probe": "UNFINISHED"}
    assert results(tmp_path)["answers"]["granularity"] == 2 * MiB


def test_steps_are_stopped_when_the_time_is_up(bundle, one_gpu, tmp_path):
    # One of the probe's ranks is half a second late on purpose, so it cannot be done in time.
    limits = ["--only", "probe", "demo", "--seconds", "0.4"]
    done = run(sys.executable, bundle / "run", "--report", tmp_path, *limits, env=one_gpu)
    assert done.returncode == 1
    assert [said.startswith("FAILED to ") for said in verdicts(tmp_path).values()] == [True, True]


def test_contract_tests_are_counted_even_if_the_program_dies_before_its_totals():
    output = "[       OK ] A.B (3 ms)\n[  FAILED  ] Each/A.C/Local, where it = 1 (4 ms)\n"
    runner.add_contract_results(found := {}, output)
    assert found["checks"] == {
        "contract": "1 passed, 0 skipped",
        "contract: Each/A.C/Local": "FAILED",
    }


@pytest.mark.parametrize("stage", ["sizes", "checks"])
def test_steps_that_all_hang_each_get_their_share_and_a_stage_ends_in_ten_minutes(stage):
    plan = runner.stages(None)[stage]
    left = sum(step.seconds for step in plan)
    assert left + len(plan) * runner.GRACE_SECONDS < 600
    assert runner.limit_of(plan[1:], left, 1) == plan[0].seconds + plan[1].seconds
    for index, step in enumerate(plan):
        limit = runner.limit_of(plan[index:], left, 1)
        assert limit == pytest.approx(step.seconds)
        left -= limit
    assert left == pytest.approx(0)


def test_a_folder_that_is_not_a_bundle_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    refused = run(sys.executable, MAKE_BUNDLE, "--build", BUILD, tmp_path)
    assert refused.returncode == 1
    assert "is not a bundle" in refused.stderr
    assert os.listdir(tmp_path) == ["notes"]
