"""A throwaway machine with a real systemd, on which to install packages and run clients."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from harness import REPO, CallError, run, wait_until

HERE = Path(__file__).parent
USER, UID = "trainer", 4321
PATH = "/usr/sbin:/usr/bin"

# Where a node sees the packages of the Python that runs the tests. Their .pth files are not read.
DEPENDENCIES = "/opt/dependencies"


def own_cgroup():
    mount = run("findmnt", "-nt", "cgroup2", "-o", "TARGET").stdout.split()
    assert mount, "these tests need cgroup2 to be mounted"
    return Path(mount[0] + Path("/proc/self/cgroup").read_text().split("0::")[1].strip())


class Node:
    """It has a copy of /usr, /etc and /var, no network, and no sight of the checkout. `shared`
    directories are there read-only, under their own names. As a context manager, it cleans up."""

    def __init__(self, *shared):
        assert os.geteuid() == 0, "these tests boot systemd in namespaces, which needs root"
        mounts = {sysconfig.get_path("purelib"): DEPENDENCIES, **{d: d for d in shared}}
        if not Path(sys.base_prefix).is_relative_to("/usr"):
            mounts[sys.base_prefix] = sys.base_prefix
        with contextlib.ExitStack() as self._cleanup:
            self._boot([str(path) for pair in mounts.items() for path in pair])
            self.sh(f"useradd --create-home --uid {UID} {USER}")
            self._cleanup = self._cleanup.pop_all()

    def _boot(self, mounts):
        root = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="commpool-node-"))
        cgroup = own_cgroup() / Path(root).name
        cgroup.mkdir()
        self._cleanup.callback(self._remove_cgroup, cgroup)
        command = ["unshare", "--mount", HERE / "boot.sh", "outside", root, cgroup, *mounts]
        boot = self._spawn(command)
        assert boot.stdout.readline() == "map my ids\n"
        for ids in ["uid_map", "gid_map"]:
            Path(f"/proc/{boot.pid}/{ids}").write_text("0 0 65536")
        print(file=boot.stdin, flush=True)
        assert boot.stdout.readline() == "booting\n"
        self._init = Path(f"/proc/{boot.pid}/task/{boot.pid}/children").read_text().strip()
        self.wait_for("systemctl is-active test.target")

    def _spawn(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = self._cleanup.enter_context(subprocess.Popen(command, **pipes))
        self._cleanup.callback(process.kill)
        return process

    @staticmethod
    def _remove_cgroup(cgroup):
        wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), 60)
        for directory, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(directory)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._cleanup:
            # pytest shows this if the test has failed.
            print(self.attempt("journalctl --no-pager --lines 60").stdout)

    def _command(self, script, user):
        home = f"/home/{user}" if user else "/root"
        become = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"] if user else []
        environment = ["env", "-i", "-C", home, f"HOME={home}", f"PATH={PATH}", "LANG=C.UTF-8"]
        enter = ["nsenter", "--all", "--target", self._init]
        return [*enter, *become, *environment, "bash", "-euo", "pipefail", "-c", script]

    def attempt(self, script, user=None, **options):
        return run(*self._command(script, user), **options)

    def sh(self, script, user=None, **options):
        """Runs a script, which must succeed, and returns what it printed."""
        done = self.attempt(script, user, **options)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def wait_for(self, script):
        """Runs a script until it succeeds."""
        self.sh(f"until {script}; do ((SECONDS < 60)); sleep 0.1; done")

    def start(self, script, user=None):
        """Starts a script that ends with the node, with pipes to its input and output."""
        return self._spawn(self._command(script, user))

    def write(self, path, text):
        self.sh(f"mkdir -p $(dirname {path}); cat >{path}", input=text)

    def exists(self, path):
        return self.attempt(f"test -e {path} -o -L {path}").returncode == 0

    def unit(self, name):
        """A property of commpoold.service."""
        return self.sh(f"systemctl show --value --property {name} commpoold")

    def ctl(self, command):
        return json.loads(self.sh(f"commpoolctl --json {command}"))

    def leases(self):
        return {lease["id"]: lease for lease in self.ctl("leases")["leases"]}

    def pool(self, name="host"):
        return {pool["name"]: pool for pool in self.ctl("status")["pools"]}[name]


class Client:
    """A Python process on a node, with a `session`. Calling it runs code there, and returns the
    value if that is an expression. `wrapper` goes before its command."""

    def __init__(self, node, python, user=USER, wrapper=""):
        source = shlex.quote((REPO / "tests/e2e/support/puppet.py").read_text())
        self._process = node.start(f"exec {wrapper} {python} -c {source}", user)
        self.pid = self("os.getpid()")

    def __call__(self, code):
        print(json.dumps(code), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"the client died at {code}"
        value, error = json.loads(answer)
        if error:
            raise CallError(*error)
        return value

    def hold(self, mib=4):
        """Leases a buffer and writes to it."""
        self(f"group = session.group('held'); held = group.acquire({mib} << 20)")
        self("memoryview(held)[:4] = b'mine'")

    def carries_on(self):
        """Checks that what it holds is intact, and that it can lease more."""
        assert self("bytes(memoryview(held)[:4]).decode()") == "mine"
        self("with session.claim(1 << 20, device='cpu', timeout=30): pass")

    def exit(self):
        """Ends it without letting it give anything back."""
        self._process.stdin.close()
        self._process.wait(30)
