"""commpoold.service, as the .deb installs it, under a real systemd."""

import re
import shutil

import pytest

from harness import SIM, GiB, MiB, wait_until
from node import UID, USER, Client

CONFIG = "/etc/commpool/commpool.toml"


def publish(client):
    client("out = session.create('weights', 1 << 20, device='cpu', ttl=600)")
    client("memoryview(out)[:4] = b'kept'; out.publish()")


def published(client):
    return client(
        "bytes(memoryview(session.open('weights', device='cpu', timeout=5))[:4]).decode()"
    )


def wait_for_another_daemon(node, old):
    wait_until(lambda: node.unit("MainPID") not in ("0", old), 60)
    node.wait_for("systemctl is-active commpoold")


def test_the_unit_is_valid_and_scores_2_5_or_better(node):
    verdict = node.attempt("systemd-analyze verify --recursive-errors=no commpoold.service")
    assert (verdict.returncode, verdict.stderr) == (0, "")
    report = node.sh("systemd-analyze security --offline=true commpoold.service")
    assert float(re.search(r"Overall exposure level.*: ([\d.]+)", report)[1]) <= 2.5


def test_a_confined_daemon_serves_other_users_and_only_root_controls_it(node, python):
    pid = node.unit("MainPID")
    status = dict(line.split(":\t") for line in node.sh(f"cat /proc/{pid}/status").splitlines())
    assert status["Uid"].split()[0] == node.sh("id -u commpool") != "0"
    assert (int(status["CapBnd"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")

    client = Client(node, python)
    client.hold()
    (lease,) = node.leases().values()
    assert (lease["tenant"], lease["holders"][0]["pid"]) == (f"uid:{UID}", client.pid)
    assert node.attempt("commpoolctl leases", USER).returncode != 0
    assert str(client.pid) in node.attempt("commpoolctl status", USER).stdout
    client.exit()
    wait_until(lambda: not node.leases())


@pytest.mark.parametrize(
    "blow", ["systemctl kill --signal KILL commpoold", "systemctl restart commpoold"]
)
def test_leases_and_published_buffers_outlive_the_daemon(node, python, blow):
    holder, publisher = Client(node, python), Client(node, python)
    holder.hold()
    publish(publisher)
    publisher.exit()
    wait_until(lambda: node.unit("NFileDescriptorStore") == "1")
    before, pid = node.leases().keys(), node.unit("MainPID")

    node.sh(blow)
    wait_for_another_daemon(node, pid)

    assert node.leases().keys() == before
    holder.carries_on()
    assert published(holder) == "kept"
    holder("session.unlink('weights', device='cpu')")
    holder.exit()
    wait_until(lambda: not node.leases())
    wait_until(lambda: node.unit("NFileDescriptorStore") == "0")


def test_a_stop_is_clean_and_the_next_start_knows_who_holds_what(node, python):
    client = Client(node, python)
    client.hold()
    before = node.leases().keys()

    node.sh("systemctl stop commpoold")
    assert (node.unit("Result"), node.unit("ExecMainStatus")) == ("success", "0")
    assert node.attempt("commpoolctl status").returncode != 0
    assert node.exists("/run/commpool/public")
    node.sh("systemctl start commpoold")

    assert node.leases().keys() == before
    client.carries_on()


def test_a_reload_keeps_leases_and_a_bad_one_fails_and_changes_nothing(node, python):
    client = Client(node, python)
    client.hold()
    before, pid = node.leases().keys(), node.unit("MainPID")

    node.write(CONFIG, 'host_limit = "1GiB"\n')
    node.sh("systemctl reload commpoold")
    wait_until(lambda: node.pool()["limit_bytes"] == GiB)
    node.wait_for("systemctl is-active commpoold")

    node.write(CONFIG, 'host_limit = "2GiB"\nhost_limmit = 1\n')
    assert node.attempt("systemctl reload commpoold").returncode != 0
    node.wait_for("journalctl --unit commpoold --grep 'commpool.toml:2.*host_limmit'")

    assert node.pool()["limit_bytes"] == GiB
    assert (node.leases().keys(), node.unit("MainPID")) == (before, pid)
    client.carries_on()


def test_a_bad_config_file_fails_the_start_and_is_not_retried(node):
    node.write(CONFIG, "host_limmit = 1\n")
    assert node.attempt("systemctl restart commpoold").returncode != 0
    assert (node.unit("ActiveState"), node.unit("NRestarts")) == ("failed", "0")


def test_the_watchdog_replaces_a_hung_daemon_and_spares_a_working_one(node, python):
    assert node.unit("WatchdogUSec") == "30s"
    drop_in = "[Service]\nWatchdogSec=3s\nLimitCORE=0\n"
    node.write("/etc/systemd/system/commpoold.service.d/soon.conf", drop_in)
    node.sh("systemctl daemon-reload; systemctl restart commpoold")
    client = Client(node, python)
    client.hold()
    pid, started = node.unit("MainPID"), int(node.unit("ActiveEnterTimestampMonotonic"))
    wait_until(lambda: int(node.unit("WatchdogTimestampMonotonic")) > started + 3_500_000, 60)
    assert node.unit("MainPID") == pid

    node.sh(f"kill -STOP {pid}")
    wait_for_another_daemon(node, pid)

    node.wait_for("journalctl --unit commpoold --grep 'Watchdog timeout'")
    client.carries_on()


def test_metrics_can_listen_on_tcp(node):
    node.write(CONFIG, '[metrics]\nlisten = "127.0.0.1:9464"\n')
    node.sh("systemctl restart commpoold")
    page = node.sh(
        r"exec 3<>/dev/tcp/127.0.0.1/9464; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
    )
    assert re.search(r"(?m)^commpool_\w+", page)


def test_the_confined_daemon_reaches_simulated_gpus_whose_nodes_appear_late(node, python, stage):
    shutil.copytree(SIM, stage / "sim", ignore=shutil.ignore_patterns("dev"))
    node.sh(f"cp {stage}/sim/*.so.* /usr/lib; ldconfig")
    # Like the real one, it makes the device nodes, which only root can.
    script = "#!/bin/sh\nln -f /dev/full /dev/nvidia0; ln -f /dev/zero /dev/nvidia1\n"
    node.write("/usr/bin/nvidia-smi", script)
    node.sh("chmod +x /usr/bin/nvidia-smi; systemctl restart commpoold")

    client = Client(node, python)
    client("group = session.group('dp', device='cuda:1', registration='none')")
    client("held = group.acquire(2 << 20)")
    (lease,) = node.leases().values()
    assert (lease["pool"][:4], lease["size_bytes"]) == ("GPU-", 2 * MiB)
    # Any of these would shut off a real /dev/nvidia0, whose number a test cannot have.
    settings = ["DevicePolicy", "DeviceAllow", "PrivateDevices"]
    assert [node.unit(name) for name in settings] == ["auto", "", "no"]
