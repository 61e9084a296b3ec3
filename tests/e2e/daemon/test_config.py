"""The config file: what it sets, what is refused, and reloading it."""

import os
import re
import signal
import socket
import time

import pytest

from ctl import defaults_in, help_of
from harness import COMMPOOLCTL, COMMPOOLD, REPO, GiB, MiB, refused, run, wait_until
from raw_session import Session

SAMPLE = REPO / "deploy" / "commpool.toml"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "commpool.toml"


def quota(tenant="*", pool="host", limit="1MiB"):
    return f'[[quota]]\ntenant = "{tenant}"\npool = "{pool}"\nlimit = "{limit}"\n'


def quotas(daemon):
    listed = daemon.grpcurl("ListQuotas")["quotas"]
    return {(each["pool"], each["tenant"]): int(each["limitBytes"]) for each in listed}


def reload(daemon, file, text):
    """Returns the log's line about the outcome."""

    def outcomes():
        return re.findall(r".*(?:reloaded|reload failed).*", daemon.log())

    before = len(outcomes())
    file.unlink() if text is None else file.write_text(text)
    daemon.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: outcomes()[before:])[0]


def settings(daemon):
    described = daemon.grpcurl("GetDaemon")
    kept = {key: described[key] for key in ("leaseTtl", "tenantLimits", "maxWatchers")}
    return {**kept, "pools": {pool["name"]: pool["limit_bytes"] for pool in daemon.pools()}}


def test_the_sample_changes_nothing_and_shows_the_real_defaults(start_daemon, file):
    defaults = settings(start_daemon(sim=True))
    sample = start_daemon("--config", SAMPLE, sim=True)
    assert (settings(sample), quotas(sample)) == (defaults, {})

    text = re.sub(r"(?m)^#(?=\S)", "", SAMPLE.read_text())
    file.write_text(re.sub(r"(?m)^listen = .*", "", text))
    uncommented = start_daemon("--config", file, sim=True)
    assert settings(uncommented) == defaults
    assert quotas(uncommented)["host", "uid:1000"] == 8 * GiB

    file.write_text(text)
    assert run(COMMPOOLD, "--config", file, "--check").returncode == 0
    for flag, default in defaults_in(help_of(COMMPOOLD)).items():
        assert f'\n{flag[2:].replace("-", "_")} = "{default}"\n' in text


@pytest.mark.parametrize("page", ["operating.md", "monitoring.md"])
def test_the_manuals_examples_are_valid(file, page):
    (example,) = re.findall(r"(?s)```toml\n(.*?)```", (REPO / "docs" / page).read_text())
    file.write_text(example)
    assert run(COMMPOOLD, "--config", file, "--check").returncode == 0


def test_every_key_takes_effect(start_daemon, file):
    file.write_text(
        'host_limit = "1.5G"\ngpu_limit = "8 gib"\nlease_ttl = "1m30s"\nwarm_for = 0\n'
        'log_level = "Error"\n'
        '[limits]\nsessions = 1\nleases = "2"\nwaiters = 3\nttl = "4 hours"\nwatchers = 5\n'
        '[[share]]\ntenants = ["uid:2", "uid:1/slurm:7"]\n'
    )
    daemon = start_daemon("--config", file, sim=True)
    got = settings(daemon)
    del got["tenantLimits"]["maxFds"]
    assert list(got.pop("pools").values()) == [1.5 * GiB, 8 * GiB, 8 * GiB]
    limits = {"maxSessions": 1, "maxLeases": 2, "maxWaiters": 3, "maxTtl": "14400s"}
    assert got == {"leaseTtl": "90s", "tenantLimits": limits, "maxWatchers": 5}
    assert daemon.grpcurl("ListShares")["shares"] == [
        {"tenant": "uid:1/slurm:7", "otherTenant": "uid:2", "fromConfig": True}
    ]
    with Session(daemon.client_socket) as session:
        session.release(session.lease(MiB))
        wait_until(lambda: daemon.pool()["idle_bytes"] == 0)
        with refused("OUT_OF_MEMORY", "limits.sessions"):
            Session(daemon.client_socket)
    daemon.stop()
    assert "info:" not in daemon.log()


def test_a_quota_by_uuid_beats_one_for_each_gpu_and_a_missing_gpu_is_logged(start_daemon, file):
    file.write_text('gpu_limit = "4GiB"\n' + quota(pool="gpu", limit="25%"))
    daemon = start_daemon("--config", file, sim=True)
    _, first, second = (pool["name"] for pool in daemon.pools())
    assert quotas(daemon) == {(first, "*"): GiB, (second, "*"): GiB}

    gone = "GPU-abcdef00-1111-2222-3333-444444444444"
    reload(daemon, file, file.read_text() + quota(pool=second.upper()) + quota(pool=gone))
    assert quotas(daemon) == {(first, "*"): GiB, (second, "*"): MiB}
    assert f"there is no pool {gone}" in daemon.log()


@pytest.mark.parametrize(
    "text",
    [
        b'\xef\xbb\xbfhost_limit = "1GiB"\n',
        b'# caf\xc3\xa9\r\n\r\nhost_limit = "1GiB"\r\n[limits]\r\n',
        b"\thost_limit\t=\t' 1 gib '  # no newline at the end",
        b"host_limit = 1_073_741_824\n",
        b"host_limit = 1.073741824e9\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(start_daemon, file, text):
    file.write_bytes(text)
    assert start_daemon("--config", file).pool()["limit_bytes"] == GiB


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("\nhost_limmit = 1\n", 2, 'unknown key "host_limmit": did you mean "host_limit"?'),
        ('GPU-limit = "1G"', 1, 'did you mean "gpu_limit"?'),
        ("zebra = 1\napple = 2\n", 1, '"zebra": expected dir, host_limit'),
        ('"a\\nb\\u001b" = 1', 1, r'unknown key "a\nb\x1b"'),
        ("[limits]\nsession = 1", 2, '"limits.session": did you mean "sessions"?'),
        ("[limits]\nfds = 1", 2, "expected sessions, leases, waiters, ttl or watchers"),
        ('[metrics]\nhost_limit = "1G"', 2, "belongs at the top of the file"),
        ("sessions = 1", 1, 'belongs in the table "limits"'),
        ("[[quotas]]", 1, 'did you mean "quota"?'),
        ("[quota]", 1, "[[quota]]"),
        ("limits = 3", 1, "expected a table that begins [limits]"),
        ('host_limit = "lots"', 1, 'host_limit: "lots" is not a size'),
        ('host_limit = "1,5G"', 1, "is not a size"),
        ("host_limit = -1", 1, "is not a size"),
        ("host_limit = true", 1, "not this boolean"),
        ("gpu_limit = 90", 1, "would be 90 bytes: expected a unit, as in 90GiB or 90%"),
        ("gpu_limit = 0.9", 1, "a percentage as in 25%"),
        ("\n\nhost_limit = 8GiB # all\n", 3, 'goes in quotes: "8GiB"'),
        ("host_limit = \u201c8GiB\u201d", 1, "straight quotes"),
        ('host_limit: "8GiB"', 1, 'Expected key = "value"'),
        ('host_limit\u00a0= "1G"', 1, "no-break space"),
        ("warm_for = 0\rlog_level = 'info'\r", 1, "LF or CRLF"),
        ("warm_for = 0\nwarm_for = 0", 2, "each key once"),
        ("lease_ttl = 10", 1, "is not a duration: expected a unit"),
        ('lease_ttl = "30m1h"', 1, "is not a duration"),
        ('lease_ttl = "1ms"', 1, "the least is 50ms"),
        ('log_level = "loud"', 1, "expected debug, info, warning or error"),
        ('dir = "~/pool"', 1, "expected one in full"),
        ("[limits]\nleases = 0", 2, "limits.leases: expected a whole number from 1"),
        ("[limits]\nleases = 4294967297", 2, "expected a whole number"),
        ("[limits]\nttl = 0", 2, "above zero"),
        ("[metrics]\nlisten = 9464", 2, "expected an IP address and a port"),
        ('[metrics]\nlisten = "node1:9464"', 2, "expected an IP address and a port"),
        ('[metrics]\nlisten = "127.0.0.1:65536"', 2, "expected an IP address and a port"),
        (quota(tenant="alice"), 2, 'quota.tenant: "alice" is not a tenant'),
        (quota(pool="cuda:0"), 3, "is not a pool"),
        (quota(limit="101%"), 4, "the most is 100%"),
        ('\n[[quota]]\ntenant = "*"\npool = "gpu"', 2, 'expected the key "limit"'),
        (quota() + quota(), 5, "line 1 has another"),
        ('[[share]]\ntenants = ["uid:1"]', 2, "expected two tenants, not 1"),
        ('[[share]]\ntenants = ["uid:1", "uid:1"]', 2, "twice"),
        ('[[share]]\ntenants = "uid:1"', 2, "expected a list"),
        ('host_limit = "1G"'.encode("utf-16"), 1, "Save the file as UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(file, text, line, words):
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    done = run(COMMPOOLD, "--config", file, "--check")
    assert done.returncode == 2
    assert done.stderr.startswith(f"commpoold: {file}:{line}: ")
    assert words in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("path", "words"),
    [("absent", "No such file"), (".", "Is a directory"), ("/dev/zero", "at most"), ("", "path")],
)
def test_a_file_that_cannot_be_read_stops_the_start(tmp_path, path, words):
    done = run(COMMPOOLD, "--dir", "d", "--config", path, cwd=tmp_path)
    assert (done.returncode, words in done.stderr) == (2, True)
    assert not any(tmp_path.iterdir())


def test_check_touches_nothing(file):
    file.write_text('dir = "pool"\n' + quota(pool="gpu"))
    done = run(COMMPOOLD, "--config", file, "--check")
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{file} is valid\n", "")
    assert list(file.parent.iterdir()) == [file]


def test_run_passes_on_the_file_and_only_the_flags_that_were_given(file):
    file.write_text('host_limit = "3GiB"\ndir = "elsewhere"\n')
    status = ["--", COMMPOOLCTL, "status", "--json"]
    assert str(3 * GiB) in run(COMMPOOLCTL, "run", "--config", file, *status).stdout
    flagged = run(COMMPOOLCTL, "run", "--host-limit", "5G", "--config", file, *status)
    assert str(5 * GiB) in flagged.stdout


def test_a_reload_keeps_leases_and_flags_and_admits_a_waiter(start_daemon, file):
    file.write_text('host_limit = "4MiB"\nlease_ttl = "1h"\n')
    daemon = start_daemon("--config", file, "--lease-ttl", "2h")
    with Session(daemon.client_socket) as holder, Session(daemon.client_socket) as waiter:
        held = holder.lease(3 * MiB)
        waiter.ask(3 * MiB, timeout_ms=60_000)
        wait_until(lambda: daemon.pool()["waiter_count"] == 1)
        reload(daemon, file, 'host_limit = "8MiB"\nlease_ttl = "3h"\n')
        granted = waiter.grant()
        assert settings(daemon)["leaseTtl"] == "7200s"

        reload(daemon, file, quota(daemon.leases()[0]["tenant"]))
        assert daemon.states() == {held.id: "ACTIVE", granted.id: "ACTIVE"}
        with refused("OUT_OF_MEMORY", "quota"):
            holder.lease(MiB)
        reload(daemon, file, "")
        holder.lease(MiB)


def test_a_quota_that_was_set_live_outlasts_a_reload_and_wins(start_daemon, file):
    file.write_text("")
    daemon = start_daemon("--config", file)
    daemon.grpcurl("SetQuota", {"pool": "host", "tenant": "uid:1", "limit_bytes": 7 * MiB})
    reload(daemon, file, quota("uid:1"))
    assert quotas(daemon) == {("host", "uid:1"): 7 * MiB}


def test_systemd_hears_of_each_reload_and_a_bad_one_changes_nothing(start_daemon, file):
    file.write_text('host_limit = "1GiB"\n')
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(20)
        address = "@" + systemd.getsockname()[1:].decode()
        daemon = start_daemon("--config", file, env={"NOTIFY_SOCKET": address})

        def hear():
            return dict(line.split("=", 1) for line in systemd.recv(4096).decode().splitlines())

        def status_after(text):
            before = time.monotonic_ns() // 1000
            line = reload(daemon, file, text)
            began, ended = hear(), hear()
            assert (began["RELOADING"], ended["READY"]) == ("1", "1")
            assert before <= int(began["MONOTONIC_USEC"]) <= time.monotonic_ns() // 1000
            assert ended["STATUS"] in line
            return ended["STATUS"]

        assert hear()["READY"] == "1"
        assert f"{file}:2: unknown key" in status_after('host_limit = "2GiB"\nhost_limmit = 1\n')
        assert "No such file" in status_after(None)
        assert r"\nSTOPPING=1" in status_after('host_limit = "\\nSTOPPING=1' + "x" * 9000 + '"')
        assert daemon.pool()["limit_bytes"] == GiB

        status = status_after('host_limit = "2GiB"\n[metrics]\nlisten = "127.0.0.1:0"\n')
        assert "metrics.listen cannot change while the daemon runs" in status
        assert daemon.pool()["limit_bytes"] == 2 * GiB
        assert status_after("") == f"reloaded {file}"


def test_the_last_of_many_quick_reloads_is_in_force(start_daemon, file):
    file.write_text("")
    daemon = start_daemon("--config", file)
    for size in range(1, 51):
        file.with_suffix(".new").write_text(f'host_limit = "{size}MiB"')
        file.with_suffix(".new").replace(file)
        daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.pool()["limit_bytes"] == 50 * MiB)


def test_a_pipe_is_not_read_again_as_an_empty_file(start_daemon, file):
    file.write_text('host_limit = "1GiB"')
    daemon = start_daemon("--config", file)
    file.unlink()
    os.mkfifo(file)
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "only a regular file" in daemon.log())
    assert daemon.pool()["limit_bytes"] == GiB


def test_sighup_without_a_file_is_harmless(daemon):
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "nothing to reload" in daemon.log())
    assert daemon.pools()
