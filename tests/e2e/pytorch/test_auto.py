"""COMMPOOL_AUTO and `commpoolctl run --auto`, on scripts that do not name commpool."""

import re
import signal
import subprocess
import sys

import pytest
import torch

from harness import COMMPOOLCTL, REPO, run, wait_until
from launching import with_and_without_auto

ALONE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
"""


def auto(source, flag="--auto"):
    return run(COMMPOOLCTL, "run", flag, "--", sys.executable, "-c", source)


@pytest.mark.oldest
@pytest.mark.parametrize("where", ["daemon", "gpus"])
def test_each_trained_model_gets_a_pool_and_stocks_results(request, where):
    daemon = request.getfixturevalue(where)
    script = REPO / "tests/e2e/support/unchanged_script.py"
    (stock, quiet), (ours, errors) = with_and_without_auto(daemon, script)
    assert ours == stock
    assert len(ours.split()) == 4
    assert "commpool " not in quiet
    # None is the teacher's, and the layers that have no root share one.
    rooted, rootless, *ddp = re.split(r"(?m)^commpool ", errors)[1:]
    for report, each_step in (rooted, 9), (rootless, 6):  # But for the first.
        assert report.startswith("saves about" if daemon.sim else "saves no memory"), report
        planned, buffers = map(int, re.search(r"(\d+) of (\d+) buffers", report).groups())
        assert 3 * each_step < buffers < 5 * each_step, report
        assert planned >= 2 * each_step, report
    expected = "takes no more memory" if torch.__version__ >= "2.16" else "left this model to"
    assert [report[: len(expected)] for report in ddp] == [expected] * 2
    wait_until(lambda: not daemon.leases())


def test_without_the_switch_torch_imports_nothing_of_commpool_but_the_switch():
    source = ALONE + "import sys; print(*(name for name in sys.modules if 'commpool' in name))"
    assert run(sys.executable, "-c", source).stdout.split() == ["_commpool_auto"]


def test_a_script_that_installs_by_itself_gets_the_same_pool():
    done = auto(f"""{ALONE}
import commpool.torch, pytest
pool = commpool.torch.install(model)
for _ in range(2):
    model(torch.ones(2)).sum().backward()
assert pool.stats().acquires == 1
with pytest.raises(commpool.InvalidArgument, match="turn it off to choose options"):
    commpool.torch.install(model, check=True)
pool.close()
""")
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


def test_the_report_says_what_was_left_alone():
    assert "found no FSDP2 or DDP model" in auto(ALONE.rpartition("model =")[0]).stderr
    fake = ALONE.replace('"gloo", store=dist.HashStore()', '"fake", store=FakeStore()')
    done = auto("from torch.testing._internal.distributed.fake_pg import FakeStore" + fake)
    assert done.returncode == 0, done.stderr
    assert "left Linear to stock PyTorch: the ranks of torch's fake backend" in done.stderr


def test_the_switch_without_a_daemon_is_an_error_that_says_how_to_start_one(monkeypatch, tmp_path):
    monkeypatch.setenv("COMMPOOL_AUTO", "1")
    monkeypatch.setenv("COMMPOOL_DIR", str(tmp_path))
    done = run(sys.executable, "-c", ALONE)
    assert done.returncode == 1
    assert "put `commpoolctl run --` before your command" in done.stderr


def test_the_switch_takes_the_options_of_install():
    source = ALONE + "for _ in range(2): model(torch.ones(2)).sum().backward()"
    plain = auto(source).stderr
    assert "pool          default_pg[1] holds" in plain
    assert not re.search("departures|deposited|buffers in", plain)
    chosen = auto(source, "--auto=name=mine, split-reductions=off,details").stderr
    assert "pool          mine holds" in chosen
    assert "departures" in chosen


@pytest.mark.parametrize(
    ("options", "complaint"),
    [("symmetric", "the options are registration, "), ("registration=windows", "one of none, ")],
)
def test_an_option_that_it_cannot_use_is_named(options, complaint):
    done = auto(ALONE, f"--auto={options}")
    assert done.returncode == 1
    assert f"cannot use '{options}' in --auto or COMMPOOL_AUTO" in done.stderr
    assert complaint in done.stderr


STUCK = """
import ctypes
for _ in range(2):
    model(torch.ones(2)).sum().backward()
print(flush=True)
ctypes.PyDLL(None).sleep(100)  # As in a collective, no handler in Python can run.
"""
OWN_HANDLER = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))"


@pytest.mark.parametrize(("first", "status"), [("", -signal.SIGTERM), (OWN_HANDLER, 3)])
def test_a_job_that_is_terminated_ends_as_it_would_have_and_reports_once(daemon, first, status):
    job = subprocess.Popen(
        [sys.executable, "-c", first + ALONE + STUCK],
        env=daemon.env | {"COMMPOOL_AUTO": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    job.stdout.readline()
    job.terminate()
    assert job.communicate()[1].count("commpool takes no more memory than stock DDP") == 1
    assert job.returncode == status
