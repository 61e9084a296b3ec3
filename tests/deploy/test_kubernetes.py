"""The manifests and the Dockerfile. No cluster and no container engine runs here: the files are
validated, and their commands run on a node in namespaces like those that a pod would get."""

import shlex

import kubernetes_validate
import pytest
import yaml

from harness import REPO, run, wait_until
from node import UID, USER, Client

FOLDER = REPO / "deploy/kubernetes"
OBJECTS = {
    document["kind"]: document
    for file in FOLDER.glob("*.yaml")
    for document in yaml.safe_load_all(file.read_text())
}
DAEMON_POD = OBJECTS["DaemonSet"]["spec"]["template"]["spec"]
(DAEMON,) = DAEMON_POD["containers"]
POD_UID = "0b5c1f0e-7d1a-4c58-9a43-5d2f6e8b9c10"


@pytest.mark.parametrize("version", ["1.28", "1.37"])
@pytest.mark.parametrize("kind", OBJECTS)
def test_each_object_fits_the_schema_and_a_misspelt_field_would_not(kind, version):
    kubernetes_validate.validate(OBJECTS[kind], version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**OBJECTS[kind], "specs": {}}, version, strict=True)


def test_hadolint_passes_the_dockerfile():
    done = run("hadolint", FOLDER / "Dockerfile")
    assert done.returncode == 0, done.stdout


def test_the_image_is_tagged_with_this_version(deb):
    assert DAEMON["image"] == "commpool:" + deb.name.split("_")[1]


def host_path(pod, name):
    """The hostPath of a volume, and where the pod's container has it."""
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == name]
    (mount,) = [mount for mount in pod["containers"][0]["volumeMounts"] if mount["name"] == name]
    return volume["hostPath"]["path"], mount["mountPath"]


def in_pod(uid, namespaces, set_up, privileges):
    """What goes before a command to run it in a cgroup that is named as the kubelet names them."""
    cgroup = f"/sys/fs/cgroup/kubepods/burstable/pod{uid}/container"
    outer = f'mkdir -p {cgroup}; echo $$ >{cgroup}/cgroup.procs; exec "$@"'
    inner = f'{set_up}; exec setpriv --no-new-privs --bounding-set -all {privileges} "$@"'
    unshare = ["unshare", "--mount", "--cgroup", "--net", "--ipc", *namespaces]
    return shlex.join(["sh", "-ec", outer, "-", *unshare, "sh", "-ec", inner, "-"])


def only_mounting(source, target, options):
    return (
        f"mount --bind -o {options} {source} /mnt; mount -t tmpfs -o mode=755 run /run; "
        f"mkdir -p {target}; mount --move /mnt {target}"
    )


def start_daemon_pod(node):
    assert DAEMON_POD["hostPID"]
    read_only = "for path in / /usr /etc /var /run; do mount -o remount,bind,ro $path; done"
    set_up = f"{only_mounting(*host_path(DAEMON_POD, 'run'), 'rw')}; {read_only}"
    wrapper = in_pod("d" * 32, [], set_up, "")
    process = node.start(f"echo $$; exec {wrapper} {shlex.join(DAEMON['command'])}")
    pid = int(process.stdout.readline())
    node.wait_for(f"{wrapper} {shlex.join(DAEMON['startupProbe']['exec']['command'])}")
    return pid, wrapper


def test_a_pod_that_sees_only_public_keeps_its_lease_while_the_daemons_pod_is_replaced(
    node, python
):
    node.sh("systemctl stop commpoold; rm -r /run/commpool /etc/commpool; mkdir /run/commpool /mnt")
    for name, text in OBJECTS["ConfigMap"]["data"].items():
        node.write(f"/etc/commpool/{name}", text)
    daemon, in_daemons_pod = start_daemon_pod(node)
    probe = f"{in_daemons_pod} {shlex.join(DAEMON['livenessProbe']['exec']['command'])}"

    set_up = only_mounting(*host_path(OBJECTS["Pod"]["spec"], "commpool"), "ro")
    user = f"--reuid {USER} --regid {USER} --clear-groups"
    wrapper = in_pod(POD_UID, ["--pid", "--fork", "--mount-proc"], set_up, user)
    client = Client(node, python, user=None, wrapper=wrapper)
    assert (client.pid, client("os.listdir('/run/commpool')")) == (1, ["public"])
    client.hold()
    ((lease_id, lease),) = node.leases().items()
    assert lease["tenant"] == f"uid:{UID}/pod:{POD_UID}"

    for signal in ["TERM", "KILL"]:
        node.sh(probe)
        node.sh(f"kill -{signal} {daemon}")
        node.wait_for(f"! test -e /proc/{daemon}")
        assert node.attempt(probe).returncode != 0
        daemon, _ = start_daemon_pod(node)
        assert node.leases()[lease_id]["holders"][0]["pid"] == lease["holders"][0]["pid"] != 1
        client.carries_on()

    client.exit()
    wait_until(lambda: not node.leases())
