"""The prolog and the epilog: under a real Slurm, and by themselves against a real daemon."""

import json
import shutil

import pytest

from harness import BUILD, REPO, Daemon, GiB, MiB, refused, run, wait_until
from node import UID, Client

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=node
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
NodeName=node CPUs=2
PartitionName=main Nodes=node Default=YES
Prolog=/usr/share/commpool/slurm/prolog
Epilog=/usr/share/commpool/slurm/epilog
"""


def test_a_job_has_its_quota_from_its_start_to_its_end(node, stage, python):
    shutil.copytree(BUILD / "slurm", stage / "slurm")
    node.write("/etc/slurm/slurm.conf", SLURM_CONF)
    node.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    node.sh("echo HOST_QUOTA=8MiB >>/etc/commpool/slurm-quota.conf")
    # Slurm resolves no name on a machine whose only address is 127.0.0.1.
    node.sh("ip address add 127.0.0.2/8 dev lo")
    node.sh(f"find {stage}/slurm -name '*.deb' -exec dpkg --install {{}} +")
    node.sh("systemctl start munge slurmctld; systemctl restart slurmd")
    node.wait_for("sinfo --noheader --format %t | grep idle")

    job = Client(node, python, wrapper="srun --quiet")
    number = job("os.environ['SLURM_JOB_ID']")
    tenant = f"uid:{UID}/slurm:{number}"
    assert {quota["tenant"] for quota in node.ctl("quota list")["quotas"]} == {tenant}

    # Slurm's cgroup plugin refuses a kernel that has both versions mounted, so this does its part.
    cgroup = f"/sys/fs/cgroup/system.slice/slurmstepd.scope/job_{number}/step_0/user/task_0"
    node.sh(f"mkdir -p {cgroup}; echo {job.pid} >{cgroup}/cgroup.procs")
    job("session = commpool.connect()")
    job.hold(mib=6)
    for _ in range(2):
        with refused("OutOfMemory", "quota"):
            job("session.claim(4 << 20, device='cpu')")
        node.sh("systemctl restart commpoold")
        job.carries_on()
    Client(node, python).hold(mib=16)

    job.exit()
    wait_until(lambda: not node.ctl("quota list")["quotas"], 60)
    node.wait_for("sinfo --noheader --format %t | grep idle")


class Hooks:
    """Runs the scripts as slurmd does, with only a few variables."""

    def __init__(self, directory, settings):
        self.directory, self.settings = directory, settings

    def __call__(self, script, settings=None, **variables):
        if settings is not None:
            self.settings.write_text(settings)
        environment = {
            "SLURM_JOB_UID": "1000",
            "SLURM_JOB_ID": "42",
            "PATH": str(BUILD / "bin"),
            "COMMPOOL_DIR": str(self.directory),
            "COMMPOOL_SLURM_CONF": str(self.settings),
        }
        return run(REPO / "deploy/slurm" / script, env=environment | variables)


@pytest.fixture
def daemon():
    with Daemon(sim=True) as daemon:
        yield daemon


@pytest.fixture
def hooks(daemon, tmp_path):
    return Hooks(daemon.dir, tmp_path / "slurm-quota.conf")


def quotas(daemon):
    """Sorted (tenant, kind of pool, limit)."""
    listed = json.loads(daemon.ctl("quota", "list", "--json"))["quotas"]
    return sorted((q["tenant"], q["pool"].split("-")[0], q["limit_bytes"]) for q in listed)


def test_the_epilog_clears_what_the_prolog_set_for_that_job_alone(daemon, hooks):
    for job in ["42", "43"]:
        done = hooks("prolog", "GPU_QUOTA=2GiB\nHOST_QUOTA=8MiB\n", SLURM_JOB_ID=job)
        assert (done.returncode, done.stderr) == (0, "")
    assert len(quotas(daemon)) == 6

    for _ in range(2):
        done = hooks("epilog")
        assert (done.returncode, done.stderr) == (0, "")
    other = "uid:1000/slurm:43"
    assert quotas(daemon) == [*[(other, "GPU", 2 * GiB)] * 2, (other, "host", 8 * MiB)]


def test_the_shipped_settings_set_a_quota_in_every_pool(daemon, hooks):
    done = hooks("prolog", (REPO / "deploy/slurm/slurm-quota.conf").read_text())
    assert (done.returncode, done.stderr) == (0, "")
    assert [kind for _, kind, _ in quotas(daemon)] == ["GPU", "GPU", "host"]


@pytest.mark.parametrize(
    "settings",
    [
        "\ufeffHOST_QUOTA='8 mib'\r\nON_FAILURE=drain\r\n",
        "HOST_QUOTA=1GiB\ncase $SLURM_JOB_PARTITION in small) HOST_QUOTA=8MiB ;; esac",
        "HOST_QUOTA=8MiB\n[[ $SLURM_JOB_QOS == big ]] && HOST_QUOTA=1GiB",
    ],
    ids=["saved on Windows", "by partition", "by a variable that is unset"],
)
def test_settings_are_read_as_people_write_them(daemon, hooks, settings):
    done = hooks("prolog", settings, SLURM_JOB_PARTITION="small")
    assert (done.returncode, done.stderr) == (0, "")
    assert quotas(daemon) == [("uid:1000/slurm:42", "host", 8 * MiB)]


@pytest.mark.parametrize(("on_failure", "status"), [("run", 0), ("drain", 1)])
@pytest.mark.parametrize(
    ("line", "words"), [("HOST_QUOTA=lots", "lots"), ("HOST_QUOTA = 1GiB", "no spaces")]
)
def test_a_bad_setting_is_named_and_drains_only_if_asked(hooks, line, words, on_failure, status):
    done = hooks("prolog", f"{line}\nON_FAILURE={on_failure}\n")
    assert done.returncode == status
    assert words in done.stderr


def test_settings_that_cannot_be_read_are_named_and_the_job_runs(hooks):
    for settings in [None, "GPU_QUOTA='8GiB\n"]:
        done = hooks("prolog", settings)
        assert done.returncode == 0
        assert f"cannot read {hooks.settings}" in done.stderr


def test_without_a_daemon_the_prolog_obeys_on_failure_and_the_epilog_never_drains(daemon, hooks):
    daemon.stop()
    for script, status in [("prolog", 1), ("epilog", 0)]:
        done = hooks(script, "GPU_QUOTA=1GiB\nHOST_QUOTA=1GiB\nON_FAILURE=drain\n")
        assert done.returncode == status
        assert str(daemon.dir) in done.stderr


@pytest.mark.parametrize("script", ["prolog", "epilog"])
def test_run_by_hand_they_refuse(daemon, hooks, script):
    done = hooks(script, "HOST_QUOTA=1GiB\n", SLURM_JOB_ID="")
    assert (done.returncode, quotas(daemon)) == (2, [])
    assert "SLURM_JOB_ID" in done.stderr


def test_on_a_node_without_gpus_a_gpu_quota_is_no_failure(tmp_path):
    with Daemon(env={"CUDA_VISIBLE_DEVICES": ""}) as daemon:
        settings = "GPU_QUOTA=1GiB\nHOST_QUOTA=8MiB\nON_FAILURE=drain\n"
        done = Hooks(daemon.dir, tmp_path / "conf")("prolog", settings)
        assert (done.returncode, done.stderr) == (0, "")
        assert quotas(daemon) == [("uid:1000/slurm:42", "host", 8 * MiB)]


def test_the_prolog_waits_for_a_daemon_that_is_restarting(daemon, hooks, tmp_path):
    # The first call finds no daemon, as if it came just too early.
    shim = tmp_path / "commpoolctl"
    first = f"mkdir {tmp_path}/asked 2>/dev/null && export COMMPOOL_DIR={tmp_path}"
    shim.write_text(f'#!/bin/sh\n{first}\nexec {BUILD}/bin/commpoolctl "$@"\n')
    shim.chmod(0o755)
    done = hooks("prolog", "HOST_QUOTA=8MiB\nON_FAILURE=drain\n", PATH=str(tmp_path))
    assert (done.returncode, done.stderr, len(quotas(daemon))) == (0, "", 1)
    assert (tmp_path / "asked").exists()
