"""The log: its lines on standard error, and its fields in a real journald of the test's own."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import COMMPOOLD, MiB, refused, run, wait_until
from raw_session import Holder, Session, group

FORGED = 'x", pid 1) is\nPRIORITY=0\n\x1b[2J\u202e\\'

# In namespaces of its own, in which the machine's journal, settings and sockets are hidden.
JOURNALD = """
mount --bind "$0" /run && mount -t tmpfs none /var/log && mount -t tmpfs none /etc &&
mkdir /etc/systemd && echo 0123456789abcdef0123456789abcdef >/etc/machine-id &&
printf '[Journal]\\nStorage=volatile\\nReadKMsg=no\\nAudit=\\nForwardToWall=no\\n' \
  >/etc/systemd/journald.conf &&
SYSTEMD_LOG_TARGET=null exec /lib/systemd/systemd-journald
"""


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory(prefix="commpool-", dir="/tmp") as path:
        yield Path(path)


@contextlib.contextmanager
def running(*command, until, **options):
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            wait_until(until.exists, timeout=30)
            yield process
        finally:
            process.kill()


def test_each_change_of_state_has_one_line(daemon):
    with Session(daemon.client_socket) as session:
        slab = session.lease(MiB, group=group("dp", job="train"))
        tenant = daemon.grpcurl("RevokeLease", {"id": slab.id})["tenant"]
        session.release(slab)
    daemon.stop()
    lease = f'lease {slab.id} (1.0 MiB on host, tenant "{tenant}", job "train", '
    lease += f'group "dp", pid {os.getpid()})'
    assert re.findall(r"info: (lease \d.*)", daemon.log()) == [
        f"{lease} is active: it was granted",
        f"{lease} is revoked: an operator revoked it",
        f"{lease} is released: it was let go",
    ]


def test_no_label_can_forge_a_line_or_a_part_of_one(start_daemon):
    daemon = start_daemon("--log-level", "debug")
    with Session(daemon.client_socket) as session:
        session.lease(MiB, group=group(FORGED, job=FORGED))
        request = {"pool": "host", "size_bytes": 1, "name": FORGED}
        daemon.grpcurl("AcquireLease", request)
        with refused("INVALID_ARGUMENT", "not a tenant"):
            daemon.grpcurl("AcquireLease", request | {"tenant": FORGED})
        with refused("INVALID_ARGUMENT", "not UTF-8"):
            session.lease(MiB, group=group(b"\xff\n"))
        with refused("TIMEOUT"):
            session.call(
                open_buffer={"pool": "host", "name": f"{FORGED}!".encode(), "timeout_ms": 1}
            )
    daemon.stop()
    for what in ("job", "group", "name"):
        assert what + r' "x\", pid 1) is\nPRIORITY=0\n\x1b[2J\u202e\\"' in daemon.log()
    for line in daemon.log().splitlines():
        assert re.fullmatch(r"[\d :.-]{23} (debug|info|warning): [ -~]+", line)


def test_a_reader_that_stalls_holds_up_no_lease_and_learns_what_it_lost(scratch):
    client_socket = scratch / "public" / "client.sock"
    lines = 40_000  # More than the pipe and the daemon's backlog hold.
    command = (COMMPOOLD, "--dir", scratch)
    with running(*command, until=client_socket, stderr=subprocess.PIPE, text=True) as daemon:
        with Session(client_socket) as session:
            for _ in range(lines // 2):
                session.release(session.lease(4096))
        daemon.terminate()
        log = daemon.stderr.read()
    lost = sum(map(int, re.findall(r"warning: (\d+) lines of this log were lost", log)))
    assert lost > 0
    assert log.count("info: lease ") + lost + log.count("stopping") == lines + 1


def test_the_journal_gets_fields_that_no_label_can_forge(scratch):
    def entries(*matches):
        journal = scratch / "log" / "journal"
        done = run("journalctl", "--directory", journal, "--output=json", "--all", *matches)
        return [json.loads(line) for line in done.stdout.splitlines()]

    unshare = ("unshare", "--map-root-user", "--mount", "--net", "sh", "-c", JOURNALD, scratch)
    client_socket = scratch / "pool" / "public" / "client.sock"
    with contextlib.ExitStack() as stack:
        journald = stack.enter_context(running(*unshare, until=scratch / "systemd/journal/socket"))
        stderr = stack.enter_context((scratch / "stderr").open("w"))
        file = os.fstat(stderr.fileno())
        env = {**os.environ, "JOURNAL_STREAM": f"{file.st_dev}:{file.st_ino}"}
        enter = ("nsenter", "--target", journald.pid, "--user", "--mount", "--preserve-credentials")
        command = (*enter, COMMPOOLD, "--dir", scratch / "pool")
        stack.enter_context(running(*command, until=client_socket, env=env, stderr=stderr))

        holder = stack.enter_context(Holder(client_socket))
        slab = holder.lease(MiB, group=group("dp", job=FORGED))
        holder.kill()
        died = wait_until(lambda: entries("COMMPOOL_CAUSE=holder_died"), timeout=30)[0]
        assert entries(f"COMMPOOL_LEASE_ID={slab.id}")[0]["COMMPOOL_CAUSE"] == "granted"

    assert died.pop("COMMPOOL_TENANT").startswith("uid:0")
    assert {key: value for key, value in died.items() if key[0] != "_" and key != "MESSAGE"} == {
        "PRIORITY": "6",
        "SYSLOG_IDENTIFIER": "commpoold",
        "COMMPOOL_LEASE_ID": str(slab.id),
        "COMMPOOL_POOL": "host",
        "COMMPOOL_KIND": "group",
        "COMMPOOL_STATE": "released",
        "COMMPOOL_CAUSE": "holder_died",
        "COMMPOOL_SIZE_BYTES": str(MiB),
        "COMMPOOL_JOB": r'x", pid 1) is\nPRIORITY=0\n\x1b[2J\u202e' + "\\",
        "COMMPOOL_GROUP": "dp",
        "COMMPOOL_PID": str(holder.pid),
    }
    assert died["MESSAGE"].endswith("is released: its holder died")
    assert (scratch / "stderr").read_text() == ""


def test_an_inherited_journal_stream_does_not_divert_the_log(start_daemon):
    daemon = start_daemon(env={"JOURNAL_STREAM": "0:0"})
    wait_until(lambda: "is serving" in daemon.log())
