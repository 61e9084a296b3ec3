"""commpoolctl doctor, with a real daemon and the simulated driver."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading

import pytest

from ctl import HOSTILE, is_only_text
from harness import COMMPOOLCTL, NOBODY, SIM, run
from raw_session import Reply

CHECKS = {"client-socket", "control-socket", "permissions", "pid-namespace", "versions"}
CHECKS |= {"driver", "re-export", "nccl"}

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user or a namespace")


def doctor(env, *, prefix=(), program=COMMPOOLCTL, user=None, **changes):
    """Returns the exit status, and each check's findings as "verdict: detail -> advice"."""
    env = {name: value for name, value in env.items() if not name.startswith("NCCL_")}
    env |= {"NCCL_CONF_FILE": "/dev/null"} | {name: str(value) for name, value in changes.items()}
    done = run(*prefix, program, "doctor", "--json", env=env, user=user)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert report["healthy"] == (done.returncode == 0)
    found = {}
    for each in report["checks"]:
        assert each["advice"] or each["verdict"] in ("ok", "note"), each
        text = f"{each['verdict']}: {each['detail']} -> {each['advice']}\n"
        found[each["check"]] = found.get(each["check"], "") + text
    assert set(found) >= CHECKS
    return done.returncode, found


def says(finding, verdict, *words):
    return finding.startswith(verdict + ":") and all(word in finding for word in words)


@pytest.fixture
def gpu_daemon(start_daemon):
    return start_daemon(sim=True)


@pytest.fixture
def nobodys_doctor(daemon):
    """The checkout may be where no other user can read."""
    program = shutil.copy(COMMPOOLCTL, daemon.dir)
    return lambda: doctor(daemon.env, program=program, user=NOBODY)


@pytest.mark.parametrize(("driver", "outcome"), [("allow", "allowed"), ("refuse", "deposit")])
def test_healthy_node_passes_and_the_probe_reports_what_the_driver_does(
    gpu_daemon, tmp_path, driver, outcome
):
    trace = tmp_path / "trace"
    status, found = doctor(gpu_daemon.env, COMMPOOL_SIM_REEXPORT=driver, COMMPOOL_SIM_TRACE=trace)
    assert status == 0
    assert all(says(finding, "ok") for finding in found.values()), found
    assert says(found["re-export"], "ok", outcome)
    assert found["gpu"].count("may lease") == 2

    calls = [line.split() for line in trace.read_text().splitlines()]
    callers = {name: pid for pid, name, *_ in reversed(calls)}  # The first of each.
    assert callers["cuMemCreate"] != callers["cuMemImportFromShareableHandle"]
    assert "cuDevicePrimaryCtxRetain" not in callers
    assert gpu_daemon.leases() == []


@pytest.mark.parametrize(
    ("fault", "check", "verdict"),
    [
        ("cuMemImportFromShareableHandle", "re-export", "problem"),
        ("cuMemExportToShareableHandle", "re-export", "problem"),
        ("cuMemCreate:0:2", "re-export", "warning"),
        ("cuInit", "driver", "warning"),
    ],
)
def test_broken_driver_is_not_taken_for_one_that_refuses(gpu_daemon, fault, check, verdict):
    status, found = doctor(gpu_daemon.env, COMMPOOL_SIM_FAIL=fault)
    assert says(found[check], verdict, fault.split(":")[0])
    assert status == (verdict == "problem")


def test_gpu_that_the_daemon_lacks_or_the_user_cannot_open_is_a_problem(start_daemon, tmp_path):
    blind = start_daemon(sim=True, env={"CUDA_VISIBLE_DEVICES": "0"})
    status, found = doctor(blind.env, CUDA_VISIBLE_DEVICES="1")
    assert (status, says(found["gpu"], "problem", "GPU-51300001", "daemon's log")) == (1, True)

    nodes = shutil.copytree(SIM / "dev", tmp_path / "dev", symlinks=True)
    daemon = start_daemon("--device-nodes", nodes, sim=True)
    for node in nodes.iterdir():
        node.unlink()
    status, found = doctor(daemon.env)
    assert (status, says(found["gpu"], "problem", f"cannot open {nodes}", "container")) == (1, True)


def test_without_a_daemon_it_says_how_to_get_one_and_still_checks_the_rest(gpu_daemon):
    gpu_daemon.stop()
    status, found = doctor(gpu_daemon.env, NCCL_WIN_ENABLE=0)
    assert status == 1
    assert says(found["client-socket"], "problem", "does not exist", "commpoolctl run")
    assert says(found["driver"], "ok", "2 GPUs")
    assert says(found["re-export"], "ok", "refused")
    assert says(found["nccl"], "warning", "NCCL_WIN_ENABLE")


def test_killed_daemon_is_told_from_a_stopped_one(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    daemon.control_socket.unlink()  # It would only be waited for too.
    assert says(doctor(daemon.env)[1]["client-socket"], "problem", f"pid {daemon.pid}", "SIGCONT")
    daemon.process.kill()
    daemon.process.wait()
    assert says(doctor(daemon.env)[1]["client-socket"], "problem", "nothing listens", "killed")


def test_public_directory_named_in_place_of_its_parent_is_recognised(daemon):
    _, found = doctor(daemon.env, COMMPOOL_DIR=daemon.dir / "public")
    assert says(found["client-socket"], "problem", "Name its parent")


@as_root
def test_trainers_user_gets_a_clean_bill_without_the_control_socket(nobodys_doctor):
    status, found = nobodys_doctor()
    assert status == 0
    assert says(found["control-socket"], "note", "Permission denied", "Trainers do not need it")
    for check in ("client-socket", "permissions", "pid-namespace", "versions"):
        assert says(found[check], "ok")


@as_root
def test_user_who_is_shut_out_is_told_what_to_ask_for(daemon, nobodys_doctor):
    (daemon.dir / "public").chmod(0o750)
    os.chown(daemon.dir / "public", 0, 12345)
    status, found = nobodys_doctor()
    assert (status, says(found["client-socket"], "problem", "Ask the operator")) == (1, True)
    assert says(doctor(daemon.env)[1]["permissions"], "note", "not every user")


@pytest.mark.parametrize("path", ["control.sock", "public"])
def test_what_every_user_can_write_to_is_a_problem(daemon, path):
    (daemon.dir / path).chmod(0o777)
    status, found = doctor(daemon.env)
    assert (status, says(found["permissions"], "problem", path, "chmod")) == (1, True)


@as_root
@pytest.mark.parametrize("operator", [True, False])
def test_daemon_in_a_pid_namespace_of_its_own_is_found_out(daemon, operator):
    inner = daemon.dir / "inner"
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*unshare, COMMPOOLCTL, "run", "--dir", inner, "--", "sh", "-c", "echo; read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hidden:
        assert hidden.stdout.readline() == b"\n"
        if not operator:
            (inner / "control.sock").unlink()
        _, found = doctor(daemon.env, COMMPOOL_DIR=inner)
    assert says(found["pid-namespace"], "warning", "cannot see", "hostPID")


@as_root
def test_container_under_a_daemon_that_sees_it_raises_no_alarm(daemon):
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    assert says(doctor(daemon.env, prefix=container)[1]["pid-namespace"], "ok")
    daemon.control_socket.unlink()
    assert says(doctor(daemon.env, prefix=container)[1]["pid-namespace"], "note", "container")


@as_root
def test_host_limit_above_the_cgroups_is_a_warning(start_daemon):
    daemon = start_daemon("--host-limit", "2GiB")
    script = """cd /sys/fs && mount -t tmpfs none cgroup && mkdir cgroup/memory &&
        echo $0 | tee cgroup/memory.max >cgroup/memory/memory.limit_in_bytes && exec "$@" """

    def under(limit):
        return doctor(daemon.env, prefix=["unshare", "--mount", "sh", "-c", script, limit])[1]

    assert says(under(1 << 30)["host-limit"], "warning", "2.0 GiB", "allows 1.0 GiB")
    assert "host-limit" not in under(2 << 30)


def test_daemon_of_another_release_is_a_warning(daemon):
    def welcome_and_part(listener):
        with listener.accept()[0] as connection:
            welcome = {"protocol_version": 1, "daemon_version": "0.0.1"}
            for reply in (Reply(welcome=welcome), Reply(id=1)):
                connection.recv(1 << 16)
                connection.send(reply.SerializeToString())

    daemon.stop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(daemon.client_socket))
        listener.listen()
        threading.Thread(target=welcome_and_part, args=[listener], daemon=True).start()
        status, found = doctor(daemon.env)
    assert (status, says(found["versions"], "warning", "0.0.1", "restart")) == (0, True)


def test_nccl_settings_come_from_the_environment_before_nccls_file(daemon, tmp_path):
    file = tmp_path / "nccl.conf"
    file.write_text("# NCCL_CUMEM_ENABLE=0\nNCCL_LOCAL_REGISTER=0\r\nNCCL_WIN_ENABLE=0")
    status, found = doctor(daemon.env, NCCL_CONF_FILE=file, NCCL_WIN_ENABLE=1, NCCL_PROTO="LL")
    assert status == 0
    assert says(found["nccl"], "warning", "NCCL_LOCAL_REGISTER=0", "NCCL_PROTO", str(file))
    assert found["nccl"].count("warning:") == 2


def test_pool_that_was_left_drained_is_a_warning(daemon):
    daemon.ctl("drain", "host")
    assert says(doctor(daemon.env)[1]["pools"], "warning", "drain --undo host")


def test_report_fits_80_columns_and_keeps_a_hostile_path_as_text():
    path = os.fsdecode(b"/nonexistent/\xff") + HOSTILE
    done = run(COMMPOOLCTL, "doctor", "--dir", path)
    assert done.returncode == 1
    assert is_only_text(done.stdout)
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert done.stdout.startswith("problem  client-socket ")
    assert "-> Start commpoold" in done.stdout
    assert HOSTILE in doctor(os.environ, COMMPOOL_DIR=path)[1]["client-socket"]
