"""commpoolctl's command line, and the commands that only look."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from datetime import datetime, timedelta

import pytest

from ctl import (
    HOSTILE,
    HOSTILE_SHOWN,
    LONG_WAIT,
    ask,
    cells,
    claim,
    ctl,
    is_only_text,
    wait_for_waiters,
)
from harness import COMMPOOLCTL, NOBODY, MiB, run
from raw_session import Holder, Session, group, message

ME = str(os.getpid())


@pytest.fixture
def daemon(start_daemon):
    flags = ["--host-limit", "100M", "--lease-ttl", "10m"]
    return start_daemon(*flags, env={"CUDA_VISIBLE_DEVICES": ""})


@contextlib.contextmanager
def watching(daemon, *words):
    command = [COMMPOOLCTL, "--dir", daemon.dir, "watch", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as watch:
        try:
            assert watch.stderr.readline() == "commpoolctl: watching for events\n"
            yield watch
        finally:
            watch.kill()


def test_status_of_an_unused_daemon_is_one_aligned_table(daemon):
    with Session(daemon.client_socket) as session:
        session.release(session.lease(MiB))
        assert daemon.ctl("status").splitlines() == [
            "POOL      LIMIT  LEASED  DRAINING     IDLE  LEASES  WAITING  STATE  DEVICE",
            "host  100.0 MiB     0 B       0 B  1.0 MiB       0        0  open   host memory",
        ]


def test_status_says_who_holds_the_memory_and_why_a_job_waits(daemon):
    with Session(daemon.client_socket) as trainer, Holder(daemon.client_socket) as rollout:
        for size in (10 * MiB, 20 * MiB):
            trainer.lease(size, group=group("fsdp", job="trainer", rank=1, size=2))
        trainer.call(heartbeat={"groups": [{"group_id": 1, "rank": 1, "live_bytes": 7 * MiB}]})
        claim(trainer, 60 * MiB, job="engine")
        rollout.ask(50 * MiB, group=group("kv", id=2, job="rollout"), timeout_ms=LONG_WAIT)
        wait_for_waiters(daemon, 1)
        _, holders, waiters = (part.splitlines() for part in daemon.ctl("status").split("\n\n"))
        status = ask(daemon, "status")

    tenant = status["holders"][0]["tenant"]
    assert [cells(line) for line in holders[2:]] == [
        ["host", "60.0 MiB", "-", "active", "claim", ME, tenant, "engine", "-", "-"],
        ["host", "30.0 MiB", "7.0 MiB", "active", "group", ME, tenant, "trainer", "fsdp", "1/2"],
    ]
    assert cells(waiters[2])[:3] == ["host", "50.0 MiB", "room"]
    assert cells(waiters[2])[5:] == [str(rollout.pid), tenant, "rollout", "kv", "0"]
    assert waiters[3] == "  " + status["waiters"][0]["explanation"]
    assert "engine" in waiters[3]
    assert [(each["reserved_bytes"], each["live_bytes"]) for each in status["holders"]] == [
        (60 * MiB, None),
        (30 * MiB, 7 * MiB),
    ]


def test_status_sums_up_all_but_the_largest_holders(daemon):
    with Session(daemon.client_socket) as session:
        for size in range(1, 8):
            claim(session, size * MiB, job=f"job{size}")
        lines = daemon.ctl("status").splitlines()
        assert len(ask(daemon, "status")["holders"]) == 7
    assert [cells(line)[7] for line in lines[-6:-1]] == ["job7", "job6", "job5", "job4", "job3"]
    assert lines[-1].startswith("and 2 more in host, with 3.0 MiB")


def test_leases_show_their_kind_and_stay_aligned(daemon):
    assert daemon.ctl("leases") == "no leases\n"
    with Session(daemon.client_socket) as session:
        session.register(session.lease(MiB, group=group("训练", job="a", rank=1, size=2)))
        claim(session, 20 * MiB)
        titles, wide, claimed = daemon.ctl("leases").splitlines()
    assert cells(wide)[1:6] == ["host", "1.0 MiB", "active", "group", ME]
    assert cells(wide)[7:] == ["a", "训练", "1/2", "daemon", "local"]
    assert (cells(claimed)[4], claimed[titles.index("ORIGIN")]) == ("claim", "-")
    # Each of the two Chinese characters takes two cells.
    assert titles.index("ORIGIN") == wide.index("daemon") + 2


def test_json_has_every_field_under_its_proto_name_and_sizes_as_numbers(daemon):
    with Session(daemon.client_socket) as session:
        session.lease(MiB, group=group(id=2**64 - 1))
        session.ask(100 * MiB, group=group(id=2), timeout_ms=LONG_WAIT)
        wait_for_waiters(daemon, 1)
        everything = ask(daemon, "top")
        assert list(ask(daemon, "leases")) == ["leases"]
    for key, name in [("pools", "Pool"), ("leases", "Lease"), ("waiters", "Waiter")]:
        assert list(everything[key][0]) == [field.name for field in message(name).DESCRIPTOR.fields]
    assert everything["daemon"]["pid"] == daemon.pid
    [lease] = everything["leases"]
    assert (lease["size_bytes"], lease["group_id"], lease["ttl"]) == (MiB, str(2**64 - 1), "600s")
    assert (lease["state"], lease["holders"]) == ("LEASE_STATE_ACTIVE", [{"pid": os.getpid()}])
    assert (lease["name"], lease["communicators"], lease["published"]) == ("", [], False)


def test_each_filter_narrows_leases_and_waiters(daemon):
    with Session(daemon.client_socket) as mine, Holder(daemon.client_socket) as other:
        slab = mine.lease(MiB, group=group(job="a")).id
        room = claim(mine, MiB, job="b")
        theirs = other.lease(MiB, group=group(id=2, job="a")).id
        request = {"pool": "host", "size_bytes": 1, "tenant": "uid:7"}
        manual = int(daemon.grpcurl("AcquireLease", request)["id"])
        daemon.ctl("revoke", theirs)
        for words, ids in [
            (["--job", "a"], [slab, theirs]),
            (["--job", "a", "--pid", ME], [slab]),
            (["--tenant", "uid:7"], [manual]),
            (["--kind", "claim"], [room]),
            (["--state", "revoked"], [theirs]),
            (["--state", "draining"], []),
        ]:
            assert [lease["id"] for lease in ask(daemon, "leases", *words)["leases"]] == ids

        assert daemon.ctl("waiters") == "no waiters\n"
        other.send(open_buffer={"pool": "host", "name": b"weights", "timeout_ms": LONG_WAIT})
        other.ask(100 * MiB, group=group(id=3, job="big"), timeout_ms=LONG_WAIT)
        wait_for_waiters(daemon, 2)
        assert cells(daemon.ctl("waiters").splitlines()[1])[:3] == ["host", "-", "name"]
        assert [each["job"] for each in ask(daemon, "waiters", "--job", "big")["waiters"]] == [
            "big"
        ]
        assert ask(daemon, "waiters", "--tenant", "uid:7") == {"waiters": []}


def test_pool_is_named_in_full_or_as_the_tables_print_it(start_daemon):
    daemon = start_daemon("--lease-ttl", "10m", sim=True)
    host, first, second = (pool["name"] for pool in daemon.pools())
    for pool in (host, first, second):
        daemon.grpcurl("AcquireLease", {"pool": pool, "size_bytes": 1})
    short = cells(daemon.ctl("leases").splitlines()[-1])[1]
    assert len(short) < len(second)
    for names, pools in [
        ([second], [second]),
        ([short], [second]),
        ([short.lower(), "host"], [host, second]),
        (["gpu"], [first, second]),
    ]:
        leases = ask(daemon, "leases", *(f"--pool={name}" for name in names))["leases"]
        assert [lease["pool"] for lease in leases] == pools
    for name, words in [("hos", 'no pool "hos": this daemon has host, '), ("GPU-5", "could be")]:
        done = ctl(daemon, "leases", "--pool", name)
        assert (done.returncode, done.stdout) == (3, "")
        assert words in done.stderr


def test_watch_prints_each_event_as_it_happens_and_fails_when_the_daemon_goes(daemon):
    with watching(daemon) as watch:
        with Holder(daemon.client_socket) as holder:
            id = holder.lease(MiB, group=group("dp", job='x" pid=1')).id
            granted = watch.stdout.readline()
        assert (
            f" lease {id} active (granted): 1.0 MiB in host kind=group pid={holder.pid} " in granted
        )
        assert granted.endswith(' job="x\\" pid=1" group="dp" rank=0/1\n')
        assert f" lease {id} released (holder-died): " in next(
            line for line in watch.stdout if "expired" not in line
        )
        daemon.stop()
        assert watch.wait(20) == 1
        assert "has gone away" in watch.stderr.read()


def test_watch_has_the_time_to_the_millisecond(daemon):
    with watching(daemon) as watch, Holder(daemon.client_socket) as holder:
        before = datetime.now()
        holder.lease(MiB)
        after = datetime.now()
        printed = datetime.fromisoformat(watch.stdout.readline()[:23])
    assert before - timedelta(milliseconds=1) <= printed <= after + timedelta(seconds=5)


def test_watch_gives_one_object_a_line_for_the_chosen_job(daemon):
    with (
        watching(daemon, "--json", "--job", "mine", "--count", "2") as watch,
        Session(daemon.client_socket) as session,
    ):
        for job in ("other", "mine"):
            session.release(session.lease(MiB, group=group(job=job)))
        events = [json.loads(line) for line in watch.stdout]
        assert watch.wait(20) == 0
    assert [(event["cause"], event["lease"]["job"]) for event in events] == [
        ("EVENT_CAUSE_GRANTED", "mine"),
        ("EVENT_CAUSE_RELEASED", "mine"),
    ]
    assert events[0]["event_time"].endswith("Z")
    assert events[0]["lease"]["ttl_remaining"] is None


def test_names_stay_text_in_every_command(daemon):
    with Session(daemon.client_socket) as session:
        with (
            watching(daemon, "--count", "1") as text,
            watching(daemon, "--count=1", "--json") as js,
        ):
            session.lease(MiB, group=group(HOSTILE, job=HOSTILE))
            lines = [text.stdout.read(), js.stdout.read()]
        assert [(is_only_text(line), line.count("\n")) for line in lines] == [(True, 1)] * 2
        assert json.loads(lines[1])["lease"]["job"] == HOSTILE

        session.ask(100 * MiB, group=group(HOSTILE, id=2, job=HOSTILE), timeout_ms=LONG_WAIT)
        wait_for_waiters(daemon, 1)
        for words in (
            ["status"],
            ["leases"],
            ["waiters"],
            ["top"],
            ["revoke", "--job", HOSTILE],
            ["drain"],
        ):
            table, document = daemon.ctl(*words), daemon.ctl(*words, "--json")
            assert is_only_text(table + document), words
            assert (HOSTILE_SHOWN[:10] if words == ["top"] else HOSTILE_SHOWN) in table
            assert json.dumps(HOSTILE)[:-2] in document
    for words in (
        ["leases", "--pool", HOSTILE],
        ["leases", "--state", HOSTILE],
        ["quota", "set", HOSTILE, "1M"],
        ["quota", "clear", HOSTILE],
        ["share", "add", HOSTILE, "uid:1"],
        ["share", "remove", HOSTILE, "uid:1"],
        [HOSTILE],
    ):
        done = ctl(daemon, *words)
        assert is_only_text(done.stdout + done.stderr), words
        assert "a\n" not in done.stdout + done.stderr


def test_flags_go_before_or_after_the_subcommand_or_in_the_environment(daemon):
    outputs = [
        run(COMMPOOLCTL, "--json", "--dir", daemon.dir, "status").stdout,
        run(COMMPOOLCTL, "status", "--json", "--dir", daemon.dir).stdout,
        run(COMMPOOLCTL, "--json", "status", env=daemon.env).stdout,
    ]
    assert [json.loads(output)["pools"] for output in outputs] == [daemon.pools()] * 3


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_missing_daemon_is_a_clear_error(daemon, end):
    daemon.process.send_signal(end)
    daemon.process.wait()
    for words in ("status", "top", "watch --json", "revoke 1", "drain", "quota clear uid:1"):
        done = ctl(daemon, *words.split())
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr.startswith(
            f"commpoolctl: no daemon is listening at {daemon.control_socket}"
        )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_user_who_is_no_operator_is_told_so(daemon):
    # No other user may be able to read the checkout.
    program = shutil.copy(COMMPOOLCTL, daemon.dir)
    done = run(program, "leases", env=daemon.env, user=NOBODY)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"no permission to open {daemon.control_socket}" in done.stderr


def test_output_that_cannot_be_written_is_an_error(daemon):
    done = run("sh", "-c", '"$0" status >/dev/full', COMMPOOLCTL, env=daemon.env)
    assert (done.returncode, done.stderr) == (1, "commpoolctl: cannot write to standard output\n")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "Usage: commpoolctl"),
        (["frobnicate"], "frobnicate"),
        (["run"], "a command goes with run"),
        (["run", "--"], "a command goes with run"),
        (["status", "--", "x"], "not expected: x"),
        (["drain", "--", "[]"], "not a pool"),
        (["run", "--host-limit", "x", "--", "true"], "not a size"),
        (["leases", "--state", "asleep"], "active|expired"),
        (["top", "--interval", "0"], "too short"),
        (["revoke"], "either ids"),
        (["revoke", "--pool", "host"], "drain --revoke"),
        (["revoke", "1", "--job", "a"], "either ids"),
        (["revoke", "--job", ""], "empty"),
        (["revoke", "--pid", "0"], "not a number"),
        (["revoke", "010"], "not a number"),
        (["revoke", str(2**64)], "not a number"),
        (["drain", ""], "empty"),
        (["drain", "--pool", ""], "empty"),
        (["drain", "[]"], "not a pool"),
        (["drain", "--wait", "5"], "not a duration"),
        (["drain", "--wait", ""], "not a duration"),
        (["drain", "--undo", "--revoke"], "--undo"),
        (["quota", "set", "uid:1"], "limit is required"),
        (["quota", "set", "uid:1", "150%"], "100%"),
        (["quota", "set", "uid:1", "50"], "50GiB or 50%"),
        (["quota", "clear", ""], "empty"),
        (["share", "add", "uid:1"], "required"),
        (["completion", "csh"], "bash|fish|zsh"),
    ],
)
def test_bad_command_line_exits_with_2_and_says_why(words, complaint):
    done = run(COMMPOOLCTL, *words, env=os.environ | {"COMMPOOL_DIR": "/nonexistent"})
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
