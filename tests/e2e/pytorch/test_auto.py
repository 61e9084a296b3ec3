"""COMMPOOL_AUTO and `commpoolctl run --auto`, on scripts that do not name commpool."""

import re
import sys

import pytest

from harness import COMMPOOLCTL, REPO, run, wait_until
from launching import with_and_without_auto

ALONE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
"""


def auto(source):
    return run(COMMPOOLCTL, "run", "--auto", "--", sys.executable, "-c", source)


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
    rooted, rootless, ddp, hooked = errors.split("commpool default_pg")[1:]
    for report, each_step in (rooted, 9), (rootless, 6), (ddp, 1):  # But for the first.
        planned, buffers = map(int, re.search(r"(\d+) of (\d+) buffers", report).groups())
        assert 3 * each_step < buffers < 5 * each_step, report
        assert planned >= 2 * each_step, report
    assert "a communication hook of its own" in hooked
    wait_until(lambda: not daemon.leases())


def test_without_the_switch_torch_imports_nothing_of_commpool_but_the_switch():
    source = ALONE + "import sys; print(*(name for name in sys.modules if 'commpool' in name))"
    assert run(sys.executable, "-c", source).stdout.split() == ["_commpool_auto"]


def test_a_script_that_installs_by_itself_gets_the_same_pool():
    done = auto(f"""{ALONE}
import commpool.torch, pytest
pool = commpool.torch.install(model)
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
