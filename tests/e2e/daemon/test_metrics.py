"""The metrics, and the alert rules and dashboard that read them, with a real Prometheus."""

import contextlib
import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from harness import COMMPOOLD, REPO, CallError, MiB, refused, run, wait_until
from raw_session import Holder, Session, group
from scrape import Scrape, get, page, tcp_ports

MONITORING = REPO / "deploy" / "monitoring"
PROMTOOL = Path(sys.executable).with_name("promtool")
PROMETHEUS = Path(sys.executable).with_name("prometheus")
CONFIG = 'host_limit = "8MiB"\nlease_ttl = "1h"\n[metrics]\nlisten = "127.0.0.1:0"\n'


@pytest.fixture
def file(tmp_path):
    (tmp_path / "commpool.toml").write_text(CONFIG)
    return tmp_path / "commpool.toml"


@pytest.fixture
def watched(start_daemon, file):
    return start_daemon("--config", file, sim=True)


def test_nothing_listens_on_tcp_unless_it_is_configured(start_daemon, watched):
    assert len(tcp_ports(watched.pid)) == 1
    assert tcp_ports(start_daemon("--config", REPO / "deploy" / "commpool.toml").pid) == []


def test_a_port_that_is_taken_is_named(watched, file):
    address = f"127.0.0.1:{tcp_ports(watched.pid)[0]}"
    file.write_text(f'metrics.listen = "{address}"')
    done = run(COMMPOOLD, "--config", file, "--dir", watched.dir / "second")
    assert done.returncode == 1
    assert f"cannot serve metrics on {address}" in done.stderr


def test_bytes_leases_and_events_follow_the_ledger(watched):
    with Session(watched.client_socket) as session, Holder(watched.client_socket) as holder:
        holder.lease(3 * MiB)
        session.call(claim_room={"pool": "host", "size_bytes": MiB})
        watched.grpcurl("RevokeLease", {"id": session.lease(2 * MiB).id})
        session.release(session.lease(MiB // 2))
        watched.grpcurl("DrainPool", {"pool": watched.pools()[1]["name"]})

        now = Scrape(watched)
        sizes = [now("pool_bytes", state=s) for s in ("active", "revoked", "idle", "creating")]
        assert sizes == [4 * MiB, 2 * MiB, MiB // 2, 0]
        assert (now("pool_limit_bytes", pool="host"), now("pool_claimed_bytes")) == (8 * MiB, MiB)
        assert (now("leases"), now("leases", kind="group", state="revoked")) == (3, 1)
        assert (now("grants_total", kind="group"), now("grants_total", kind="claim")) == (3, 1)
        assert (now("pool_state", state="open"), now("pool_state", state="cordoned")) == (2, 1)
        assert (now("sessions"), now("wait_seconds_count")) == (2, 0)

        holder.kill()
        wait_until(lambda: Scrape(watched)("lease_events_total", cause="holder_died") == 1)
        assert Scrape(watched)("pool_bytes", state="active") == MiB


def test_waits_and_refusals_are_counted_by_their_cause(watched):
    with Session(watched.client_socket) as holder, Session(watched.client_socket) as waiter:
        held = holder.lease(6 * MiB)
        with refused("OUT_OF_MEMORY"):
            waiter.lease(4 * MiB)
        with refused("INVALID_ARGUMENT"):
            waiter.lease(0)
        with refused("TIMEOUT"):
            waiter.call(open_buffer={"pool": "host", "name": b"late", "timeout_ms": 20})
        waiter.ask(4 * MiB, timeout_ms=60_000)
        wait_until(lambda: Scrape(watched)("oldest_wait_seconds", reason="room") > 0.1)
        assert Scrape(watched)("waiters", pool="host", reason="room") == 1
        holder.release(held)
        waiter.grant()

    now = Scrape(watched)
    causes = ("out_of_memory", "invalid_argument", "timeout")
    assert [now("refusals_total", cause=cause) for cause in causes] == [1, 1, 1]
    assert (now("refusals_total"), now("waiters"), now("oldest_wait_seconds")) == (3, 0, 0)
    assert now("wait_seconds_count", for_="name", outcome="refused") == 1
    room = {"for_": "room", "outcome": "granted"}
    assert [now("wait_seconds_bucket", le=le, **room) for le in ("0.01", "+Inf")] == [0, 1]
    assert now("wait_seconds_sum", **room) > 0.1


def test_reloads_show_their_outcome(watched, file):
    def after(text, reloads):
        file.write_text(text)
        watched.process.send_signal(signal.SIGHUP)
        wait_until(lambda: Scrape(watched)("config_reloads_total") == reloads)
        now = Scrape(watched)
        return now("config_last_reload_successful"), now("config_restart_needed")

    assert after("oops = 1", 1) == (0, 0)
    assert after("", 2) == (1, 1)
    assert after(CONFIG, 3) == (1, 0)
    assert Scrape(watched)("config_reloads_total", outcome="failure") == 1


def test_a_record_that_cannot_be_written_shows_until_it_can(watched):
    (watched.dir / "record.new").mkdir()
    with Session(watched.client_socket) as session:
        # Large entries soon make the daemon write the whole record anew.
        with contextlib.suppress(CallError):
            for _ in range(1000):
                slab = session.lease(4096)
                session.register(slab, [b"%0256d" % i for i in range(200)])
                session.release(slab)
        assert Scrape(watched)("record_up_to_date") == 0
        (watched.dir / "record.new").rmdir()
        wait_until(lambda: Scrape(watched)("record_up_to_date") == 1)


def test_no_client_adds_a_series_and_the_page_passes_promtool(watched):
    before = Scrape(watched).series.keys()
    forged = 'x"} 1\nforged 1\n# \\'
    with Session(watched.client_socket) as session:
        session.lease(MiB, group=group(forged, job=forged))
        watched.grpcurl("AcquireLease", {"pool": "host", "size_bytes": 1, "name": forged})
        with refused("NOT_FOUND"):
            session.lease(MiB, pool=forged)
        assert Scrape(watched).series.keys() == before
        text = page(watched)
    assert "forged" not in text
    done = run(PROMTOOL, "check", "metrics", input=text)
    assert done.returncode == 0, done.stderr


@contextlib.contextmanager
def main_thread_stopped(pid):
    """Stops the loop of a daemon that is this process's child, and none of its other threads."""
    seize, interrupt, detach = 0x4206, 0x4207, 17
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(seize, pid, None, None) == ptrace(interrupt, pid, None, None) == 0
    os.waitpid(pid, 0)
    try:
        yield
    finally:
        ptrace(detach, pid, None, None)


def test_a_scrape_says_when_the_ledger_is_stuck(watched):
    with main_thread_stopped(watched.pid):
        assert [Scrape(watched)("ledger_up") for _ in range(3)] == [0, 0, 0]
        assert "commpool_pool_bytes" not in page(watched)
    wait_until(lambda: Scrape(watched)("ledger_up") == 1)


def test_silent_connections_hold_up_no_lease_and_are_dropped(watched):
    address = ("127.0.0.1", tcp_ports(watched.pid)[0])
    with contextlib.ExitStack() as stack, Session(watched.client_socket) as session:
        for _ in range(4):
            stack.enter_context(socket.create_connection(address))
        session.lease(MiB)
        assert Scrape(watched)("leases") == 1


def test_every_metric_and_alert_is_in_the_manual(watched):
    manual = (REPO / "docs" / "monitoring.md").read_text()
    served = set(re.findall(r"# TYPE ((?:commpool|process)_\w+)", page(watched)))
    assert set(re.findall(r"`((?:commpool|process)_\w+)`", manual)) == served
    alerts = set(re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text()))
    assert set(re.findall(r"`(Commpool\w+)`", manual)) == alerts
    assert set(re.findall(r"Commpool\w+", (MONITORING / "alerts_test.yml").read_text())) == alerts


@pytest.mark.parametrize(
    "command", ["check rules --lint-fatal alerts.yml", "test rules alerts_test.yml"]
)
def test_alert_rules_pass_promtool(command):
    done = run(PROMTOOL, *command.split(), cwd=MONITORING)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def ask_prometheus(watched, tmp_path):
    """Runs a query on a Prometheus that scrapes the daemon, and returns its series."""
    targets = [{"targets": [f"127.0.0.1:{tcp_ports(watched.pid)[0]}"]}]
    job = {"job_name": "commpool", "scrape_interval": "500ms", "static_configs": targets}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    with subprocess.Popen([PROMETHEUS, *flags, "--web.listen-address=127.0.0.1:0"]) as server:

        def ask(query):
            port = wait_until(lambda: tcp_ports(server.pid), timeout=60)[0]
            url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(query)}"
            try:
                return json.loads(get(url))["data"]["result"]
            except urllib.error.HTTPError as error:
                if error.code != 503:  # It is still starting.
                    raise
                return []

        try:
            yield ask
        finally:
            server.kill()


def test_every_query_of_the_dashboard_and_the_alerts_finds_data(watched, ask_prometheus):
    wait_until(lambda: ask_prometheus("commpool_ledger_up == 1"), timeout=60)
    with Session(watched.client_socket) as holder, Session(watched.client_socket) as waiter:
        holder.lease(6 * MiB)
        with refused("TIMEOUT"):
            waiter.lease(4 * MiB, timeout_ms=20)

    def has_numbers(query):
        for name, value in {"$instance": ".+", "$pool": "host", "$__rate_interval": "2m"}.items():
            query = query.replace(name, value)
        series = ask_prometheus(query)
        return series and all(each["value"][1] != "NaN" for each in series) and series

    wait_until(lambda: has_numbers("commpool_refusals_total > 0"), timeout=60)
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert targets
    for target in targets:
        series = has_numbers(target["expr"])
        assert series, target["expr"]
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series[0]["metric"].keys()
    for variable in dashboard["templating"]["list"][1:]:
        query, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert label in has_numbers(query)[0]["metric"]
    alerts = (MONITORING / "alerts.yml").read_text()
    rules = re.findall(r"expr: (.*) [=>]+ [\d.]+\n", alerts)
    assert len(rules) == alerts.count("alert: ")
    for rule in rules:
        assert has_numbers(rule), rule
