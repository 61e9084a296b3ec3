"""`commpoolctl run --turns`: jobs that do not fit on a GPU together finish as they do alone."""

import contextlib
import hashlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import in_step
from fault_client import Faults
from harness import BUILD, COMMPOOLCTL, REPO, SIM, SUPPORT, Daemon, MiB, run, simulate, wait_until
from launching import TORCHRUN

INJECTOR = BUILD / "tests/lib/libcommpool_fault_injector.so"
JOBS = SUPPORT / "unchanged_jobs.py"
CARD = {"COMMPOOL_SIM_GPU_BYTES": "64MiB", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
FORTY_MIB = "(x := torch.arange(10 * MiB, device='cuda', dtype=torch.int32))[-1].item()"
WHOLE_CARD = "(x := torch.ones(16 * MiB, device='cuda'))[0].item()"
INTACT = "torch.equal(x.cpu(), torch.arange(10 * MiB, dtype=torch.int32))"


def command_for(name):
    return [*(TORCHRUN if name == "sharded" else [sys.executable]), JOBS, name]


class Job:
    def __init__(self, command, env, errors):
        self._errors = errors
        with errors.open("w") as file:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
            self.process = subprocess.Popen(command, env=env, text=True, **pipes)

    def tell(self, line=""):
        print(line, file=self.process.stdin, flush=True)

    def hear(self):
        return self.process.stdout.readline().strip()

    def ask(self, line):
        self.tell(line)
        return self.hear()

    def said(self):
        return self._errors.read_text()

    def finish(self):
        output = self.process.communicate(timeout=120)[0]
        assert self.process.returncode == 0, self.said()
        return output.strip()

    def pauses(self):
        return [int(count) for count in re.findall(r"paused (\d+) time", self.said())]

    def stop(self):
        self.process.terminate()
        self.process.wait(60)


@pytest.fixture
def card(start_gpus):
    return start_gpus("--gpu-limit", "100%", **CARD)


@pytest.fixture
def start(card, tmp_path):
    """Starts jobs, and lets them go once all have imported torch. Keywords are variables."""
    with contextlib.ExitStack() as stack:

        def start(*names, flags=(), **env):
            env = card.env | simulate.torch_environment() | {"WAIT": "1"} | env
            jobs = []
            for name in names:
                command = [COMMPOOLCTL, "run", "--turns", *flags, "--", *command_for(name)]
                label = f"{name}-{len(list(tmp_path.iterdir()))}"
                jobs.append(Job(command, env | {"COMMPOOL_JOB": label}, tmp_path / label))
                stack.callback(jobs[-1].stop)
            for job in jobs:
                assert job.hear() == "ready", job.said()
            for job in jobs:
                job.tell()
            return jobs

        yield start


def alone(*command):
    with Daemon(sim=True, env=CARD) as daemon:
        done = run(*command, env=daemon.env | simulate.torch_environment())
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.oldest
def test_jobs_of_twice_the_card_take_turns_and_equal_their_solo_runs(start, tmp_path):
    names = ["train", "generate", "graph"]
    jobs = start(*names, COMMPOOL_TURNS_SLICE="0.01", **in_step.settings(tmp_path / "met", 3))
    assert [job.finish() for job in jobs] == alone(sys.executable, JOBS, *names)
    assert all(job.pauses()[0] >= 2 for job in jobs), [job.said() for job in jobs]


def test_ranks_pause_together_for_other_ranks_and_for_a_single_job(start, tmp_path):
    [single] = start("notebook", COMMPOOL_TURNS_SLICE="0.2")
    together = in_step.settings(tmp_path / "met", 4)
    jobs = start("sharded", "sharded", COMMPOOL_TURNS_SLICE="0.2", **together)
    for _ in range(2):
        assert single.ask(FORTY_MIB + ", (x := None)") == f"({10 * MiB - 1}, None)"
    assert [job.finish() for job in jobs] == alone(*command_for("sharded")) * 2
    for job in jobs:
        first, second = job.pauses()
        assert first == second > 0


@pytest.mark.oldest
def test_pauses_between_any_two_calls_of_busy_threads_lose_nothing(start, card):
    jobs = start("threads", "threads", COMMPOOL_TURNS_SLICE="0")
    wanted = int(os.environ.get("COMMPOOL_TEST_PAUSES", 100))

    def enough():
        assert not [job.said() for job in jobs if "Error" in job.said()]
        return card.ctl("history", "--kind", "resume").count("\n") > wanted

    wait_until(enough, 200)
    assert {job.ask("") for job in jobs} == {f"threads {hashlib.sha256(bytes([1, 1])).hexdigest()}"}
    for job in jobs:
        job.finish()
        assert "Error" not in job.said()
    assert sum(job.pauses()[0] for job in jobs) >= wanted


def test_an_idle_job_makes_way_and_only_its_tensors_are_copied(start, card):
    first, second = start("notebook", "notebook", COMMPOOL_TURNS_SLICE="60")
    first.ask("(x := torch.ones(2 * MiB, device='cuda')) is scratch(36)")
    assert second.ask("torch.ones(1, device='cuda').item()") == "1.0"
    assert "wait" not in card.ctl("history"), "so far they fit together"

    began = time.monotonic()
    assert second.ask("scratch(60).item()") == "1.0"
    assert time.monotonic() - began < 9, "it was paused as a busy job is"
    assert first.ask("x.sum().item()") == str(2.0 * MiB)
    first.finish()
    assert first.pauses() == [1]
    assert 6 <= float(re.search(r"moved (\S+) MiB to the host", first.said())[1]) < 9
    assert len(re.findall(r"waiting for a turn on the GPU: .*job notebook-1", first.said())) == 1
    assert "Wait longer" not in first.said()


def test_a_job_that_nobody_waits_for_sends_only_heartbeats(start, tmp_path):
    calls = Faults(tmp_path / "calls")
    preload = f"{INJECTOR}:{simulate.torch_environment()['LD_PRELOAD']}"
    [job] = start("notebook", LD_PRELOAD=preload, COMMPOOL_FAULTS=str(tmp_path / "calls"))
    assert job.ask(FORTY_MIB) == str(10 * MiB - 1)
    began = time.monotonic()
    calls.arm(1000, signal.SIGCONT, only="sendmsg")  # It only counts.
    wait_until(lambda: calls.countdown() <= 994, 30)
    assert time.monotonic() - began > 3.5


def test_jobs_outlive_a_restart_of_the_daemon_and_the_death_of_the_holder(start, card):
    first, second = start("notebook", "notebook", COMMPOOL_TURNS_SLICE="0.1")
    first.ask(FORTY_MIB)
    second.ask(FORTY_MIB)
    card.restart()
    assert first.ask(INTACT) == "True"

    pid = int(first.ask("__import__('os').getpid()"))
    os.kill(pid, signal.SIGSTOP)
    try:
        second.tell(INTACT)
        wait_until(card.waiters)
    finally:
        os.kill(pid, signal.SIGKILL)
    assert second.hear() == "True"


def test_a_higher_priority_goes_ahead_of_a_job_that_asked_earlier(start, card):
    [early], [urgent] = start("notebook"), start("notebook", flags=["--priority", "5"])
    claim = (
        "import commpool; c = commpool.connect().claim('60MiB', device='cuda:0'); print(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", claim], env=card.env, **pipes) as holder:
        assert holder.stdout.readline()
        for count, job in enumerate([early, urgent], 1):
            job.tell("scratch(40).item() * __import__('time').monotonic_ns()")
            wait_until(lambda: "waiting" in job.said() and len(card.waiters()) == count, 30)  # noqa: B023
        holder.communicate(b"\n")
    assert float(urgent.hear()) < float(early.hear())


def test_contexts_that_nobody_has_leased_do_not_stop_a_switch(start):
    jobs = start(
        "notebook", "notebook", COMMPOOL_TURNS_SLICE="0.1", COMMPOOL_SIM_CONTEXT_BYTES="6MiB"
    )
    for job in jobs:
        assert job.ask(FORTY_MIB) == str(10 * MiB - 1)
    assert [job.ask(INTACT) for job in jobs] == ["True", "True"]
    assert jobs[0].ask("scratch(14)") == "OutOfMemoryError"


FOREIGN = "[foreign(mib) for mib in (30, 30, 10)]"
CAPTURE = "graph.capture_begin(capture_error_mode='relaxed')"


def make_a_tensor(job):
    assert job.ask("(x := torch.ones(3 * MiB, device='cuda'))[0].item()") == "1.0"


def make_a_graph(job):
    job.ask("(graph := torch.cuda.CUDAGraph()), torch.cuda.set_stream(torch.cuda.Stream())")


@contextlib.contextmanager
def on_a_full_card(start, *before, **environment):
    """A job that is given to each of `before`, and then another fills the card. Neither may lose
    its `x`."""
    [full] = start("notebook", COMMPOOL_TURNS_SLICE="0.1")
    [job] = start("notebook", COMMPOOL_TURNS_SLICE="0.1", **environment)
    for prepare in before:
        prepare(job)
    assert full.ask(WHOLE_CARD) == "1.0"
    yield job
    assert job.ask("x.cpu().sum().item()") == str(3.0 * MiB)
    job.finish()
    assert full.ask("x.cpu().sum().item()") == str(16.0 * MiB)


def test_a_job_gets_its_context_on_a_full_card(start):
    with on_a_full_card(start, COMMPOOL_SIM_CONTEXT_BYTES="6MiB") as job:
        make_a_tensor(job)


def test_a_job_gets_a_stream_on_a_full_card(start):
    with on_a_full_card(start, make_a_tensor) as job:
        assert job.ask("torch.cuda.Stream().query()") == "True"


def test_another_library_gets_the_room_that_it_would_have_had_alone(start):
    with on_a_full_card(start, make_a_tensor) as job:
        assert job.ask(FOREIGN) == "[True, False, True]"


def test_another_library_gets_that_room_during_a_capture(start):
    with on_a_full_card(start, make_a_tensor, make_a_graph) as job:
        job.ask(CAPTURE)
        assert job.ask(FOREIGN) == "[True, False, True]"
        job.ask("graph.capture_end()")


def test_ranks_get_their_contexts_and_communicators_on_a_full_card(start):
    [full] = start("notebook", COMMPOOL_TURNS_SLICE="0.1")
    assert full.ask(WHOLE_CARD) == "1.0"
    sizes = {"COMMPOOL_SIM_CONTEXT_BYTES": "4MiB", "COMMPOOL_SIM_COMMUNICATOR_BYTES": "8MiB"}
    [ranks] = start("sharded", STEPS="2", **sizes)
    assert ranks.finish().startswith("sharded ")
    assert full.ask("x.cpu().sum().item()") == str(16.0 * MiB)


def test_jobs_run_one_after_the_other_if_the_host_has_no_room_for_them(start, card):
    card.stop()
    card.start("--host-limit", "8MiB")
    first, second = start("notebook", "notebook", COMMPOOL_TURNS_SLICE="0.1")
    first.ask(FORTY_MIB)
    second.tell(FORTY_MIB)
    wait_until(lambda: "waiting for a turn" in second.said())
    assert first.ask(INTACT) == "True"
    first.finish()
    assert second.hear() == str(10 * MiB - 1)


def test_ranks_go_on_if_the_host_has_no_room_for_them(start, card):
    card.stop()
    card.start("--host-limit", "1MiB")
    sizes = {"STEPS": "60", "STATE_MIB": "12"}
    ranks, single = start("sharded", "notebook", COMMPOOL_TURNS_SLICE="0.2", **sizes)
    wait_until(lambda: any(int(lease["size_bytes"]) > 52 * MiB for lease in card.leases()), 60)
    single.tell("scratch(56).item()")
    ranks.finish()
    assert min(ranks.pauses()) > 0
    assert "moved 0 B" in ranks.said()
    assert single.hear() == "1.0"


def test_of_two_jobs_that_must_grow_and_cannot_leave_one_is_out_of_memory(start, card):
    card.stop()
    card.start("--host-limit", "2MiB")
    first, second = jobs = start("notebook", "notebook", COMMPOOL_TURNS_SLICE="0.1")
    for job in jobs:
        assert job.ask("(x := torch.ones(6 * MiB, device='cuda'))[0].item()") == "1.0"
    first.tell("scratch(30).item()")
    wait_until(lambda: "waiting for a turn" in first.said())
    second.tell("scratch(30).item()")
    assert first.hear() == "OutOfMemoryError"
    assert "Raise the host pool's limit" in first.said()
    first.finish()
    assert second.hear() == "1.0"


def test_what_cannot_be_served_is_an_ordinary_error_and_the_job_goes_on(start):
    [job] = start("notebook", flags=["--auto"], PYTORCH_ALLOC_CONF="expandable_segments:True")
    job.ask(FORTY_MIB)
    assert job.ask("scratch(40)") == "OutOfMemoryError"
    assert job.ask("x.untyped_storage()._share_cuda_()").endswith("Error")
    assert job.ask(INTACT) == "True"
    job.finish()
    assert "cannot share a GPU tensor through CUDA IPC" in job.said()
    assert "expandable_segments is turned off" in job.said()


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "needs torch's own allocator"),
        ({"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}, "2 of its 4 ranks"),
    ],
)
def test_a_job_that_cannot_take_turns_is_refused_at_once(daemon, env, why):
    command = [sys.executable, "-c", "import torch; print('ran')"]
    done = run(COMMPOOLCTL, "run", "--turns", "--", *command, env=daemon.env | env)
    assert (done.returncode, done.stdout) == (1, "")
    assert why in done.stderr


def test_the_manuals_recipe_runs_with_no_service(card, tmp_path):
    page = (REPO / "docs/unchanged-jobs.md").read_text()
    recipe = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    for name in "train", "generate":
        script = f"import unchanged_jobs\nprint(len(unchanged_jobs.{name}()))"
        (tmp_path / f"{name}.py").write_text(script)
    card.stop()
    env = card.env | simulate.torch_environment()
    env["PYTHONPATH"] += f":{SUPPORT}"
    env["PATH"] = f"{COMMPOOLCTL.parent}:{Path(sys.executable).parent}:{env['PATH']}"
    done = run(
        "sh",
        "-c",
        recipe.replace("--turns", f"--turns --device-nodes {SIM}/dev"),
        env=env,
        cwd=tmp_path,
    )
    assert sorted(done.stdout.split()) == ["1", "6"], done.stderr
    wait_until(lambda: not card.client_socket.exists())
