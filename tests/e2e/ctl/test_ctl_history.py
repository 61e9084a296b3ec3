"""commpoolctl history, its timeline, and the same facts in the log."""

import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import commpool
from harness import COMMPOOLCTL, MiB, refused, run, wait_until

HOLD = "import commpool, os, sys; claim = commpool.connect().claim('4MiB', job='child')\n"


def ctl(daemon, *words):
    done = run(COMMPOOLCTL, "history", *words, env=daemon.env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def entries(daemon, *words):
    return json.loads(ctl(daemon, "--json", *words))["entries"]


def seconds(entry):
    return float(entry["duration"].removesuffix("s"))


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--host-limit", "8MiB")


def test_a_wait_says_who_waited_how_long_and_behind_whom(daemon, session, tmp_path):
    waiter = "import commpool; commpool.connect().claim('6MiB', job='trainer', timeout=60)"
    with ThreadPoolExecutor() as threads, session.claim(5 * MiB, job='roll"out'):
        done = threads.submit(run, sys.executable, "-c", waiter, env=daemon.env)
        (ongoing,) = wait_until(lambda: entries(daemon, "--longer-than", "300ms"))
        assert ongoing["ongoing"]
    assert done.result().returncode == 0

    (wait,) = entries(daemon)
    assert (wait["kind"], wait["job"], wait["size_bytes"]) == (
        "HISTORY_KIND_WAIT",
        "trainer",
        6 * MiB,
    )
    assert (wait["ongoing"], wait["error"]) == (False, "ERROR_CODE_UNSPECIFIED")
    assert seconds(wait) >= seconds(ongoing) >= 0.3
    (blocker,) = wait["behind"]
    assert (blocker["job"], blocker["pid"], blocker["size_bytes"]) == (
        'roll"out',
        os.getpid(),
        5 * MiB,
    )
    assert re.search(
        rf'wait +[\d.]+s +granted +host .* roll"out \(pid {os.getpid()}\)', ctl(daemon)
    )
    wait_until(
        lambda: re.search(r'job "trainer".* granted after a wait of .*roll"out', daemon.log())
    )

    assert ctl(daemon, "--timeline", tmp_path / "night.json") == ""
    events = json.loads((tmp_path / "night.json").read_text())["traceEvents"]
    rows = {each["tid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    spans = {(rows[e["tid"]].split()[0], e["name"]): e for e in events if e["ph"] == "X"}
    held, waited = spans['roll"out', "hold"], spans["trainer", "wait"]
    assert rows[0] == "host"
    assert held["ts"] < waited["ts"] < held["ts"] + held["dur"]
    assert waited["ts"] + waited["dur"] == pytest.approx(held["ts"] + held["dur"], abs=200_000)


def test_refusals_and_timeouts_have_their_errors_and_repeats_are_one_entry(daemon, session):
    with session.claim(5 * MiB, job="first"):
        for _ in range(50):
            with pytest.raises(commpool.OutOfMemory):
                session.claim(4 * MiB, job="second")
        with pytest.raises(commpool.Timeout):
            session.claim(4 * MiB, job="third", timeout=0.01)
        with pytest.raises(commpool.Timeout):
            session.open("policy", timeout=0.2)
    refusal, short, for_name = entries(daemon)
    assert (refusal["count"], refusal["error"]) == (50, "ERROR_CODE_OUT_OF_MEMORY")
    assert short["error"] == for_name["error"] == "ERROR_CODE_TIMEOUT"
    assert "most by job first" in short["detail"]
    assert (for_name["name"], for_name["behind"]) == ("policy", [])
    assert "out-of-memory x50" in ctl(daemon)
    wait_until(lambda: 'name "policy"' in daemon.log())
    assert daemon.log().count('job "second"') == 1

    for words, wanted in (
        (["--job", "third"], [short]),
        (["--kind", "refusal", "--kind", "death"], [refusal]),
        (["--pool", "cpu", "--pid", os.getpid(), "--since", "1h"], [refusal, short, for_name]),
        (["--since", "1ms"], []),
        (["--pid", "1"], []),
        (["--tenant", "uid:4321"], []),
    ):
        assert entries(daemon, *words) == wanted, words
    assert [each["job"] for each in entries(daemon, "--kind", "hold")] == ["first"]
    with refused("INVALID_ARGUMENT", "since cannot be negative"):
        daemon.grpcurl("ListHistory", {"since": "-1s"})


@pytest.mark.parametrize(
    ("source", "dies"),
    [
        (HOLD + "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(claim))", False),
        (HOLD + "import ctypes; ctypes.CDLL(None).exit(0)", False),
        (HOLD + "import ctypes; ctypes.CDLL(None).exit(3)", True),
        (HOLD + f"os.kill(os.getpid(), {signal.SIGKILL})", True),
        (
            HOLD + "import ctypes; os.fork() or ctypes.CDLL(None).exit(0); os.wait(); os.abort()",
            True,
        ),
        *(
            (
                "import multiprocessing; fork = multiprocessing.get_context('fork')\n"
                f"fork.Process(target=exec, args=({HOLD + end!r}, globals())).start()",
                bool(end),
            )
            for end in ("", "1 / 0")
        ),
    ],
    ids=["end", "exit-0", "exit-3", "killed", "child-exits", "forked", "forked-fails"],
)
def test_only_an_abnormal_end_is_a_death(daemon, source, dies):
    run(sys.executable, "-c", source, env=daemon.env)
    ending = "died" if dies else "exited"
    wait_until(lambda: "is released" in daemon.log())
    assert f"is released: its holder {ending}" in daemon.log()
    deaths = [(each["job"], each["size_bytes"]) for each in entries(daemon, "--kind", "death")]
    assert deaths == [("child", 4 * MiB)] * dies


def test_a_private_daemon_leaves_a_timeline_with_each_switch(tmp_path):
    source = """
import commpool, time
with commpool.connect() as session:
    region = session.region("cache", "host", keep=False)
    buffer = region.allocate("1MiB")
    region.suspend()
    region.resume()
    time.sleep(0.02)
"""
    path = tmp_path / "run.json"
    done = run(COMMPOOLCTL, "run", "--timeline", path, "--", sys.executable, "-c", source)
    assert done.returncode == 0, done.stderr
    names = {each["name"] for each in json.loads(path.read_text())["traceEvents"]}
    assert {"suspend", "resume", "hold"} <= names

    done = run(COMMPOOLCTL, "run", "--timeline", tmp_path / "no/such.json", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot write" in done.stderr
