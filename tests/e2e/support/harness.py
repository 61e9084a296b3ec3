"""A real commpoold for tests, and the means to look at it from outside."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPO = Path(__file__).resolve().parents[3]
SUPPORT = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("COMMPOOL_BUILD_DIR") or REPO / "build").resolve()
COMMPOOLD = BUILD / "bin" / "commpoold"
COMMPOOLCTL = BUILD / "bin" / "commpoolctl"
SIM = BUILD / "sim"

sys.path.append(str(REPO / "tests/sim"))
simulate = importlib.import_module("simulate")

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
NOBODY = 65534  # A second user's uid.

# grpcurl exits with 64 plus the index in this list.
GRPC_CODES = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
]


def wait_until(fn, timeout=10):
    """Calls `fn` until it returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := fn()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still {result!r} after {timeout} s: {fn}")
        time.sleep(0.01)
    return result


def run(*command, timeout=240, **options):
    """Runs a command to its end, capturing its output as text."""
    return subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=timeout, **options
    )


@contextlib.contextmanager
def stopped(pid):
    """Inside the block, every thread of this child process is stopped."""
    os.kill(pid, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def find_grpcurl():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    found = shutil.which("grpcurl", path=path)
    assert found, "grpcurl is neither beside this Python nor on PATH"
    return found


class CallError(Exception):
    """A gRPC or session call that failed. `code` is a name such as "NOT_FOUND"."""

    def __init__(self, code, message):
        super().__init__(code, message)
        self.code = code
        self.message = message


@contextlib.contextmanager
def refused(code, words=""):
    """Expects a call to fail with `code`, and with `words` in its message."""
    try:
        yield
    except CallError as error:
        outcome = (error.code, words if words in error.message else error.message)
    else:
        outcome = "success"
    assert outcome == (code, words), f"expected {code} with {words!r}, not {outcome}"


class Daemon:
    """A running commpoold in a directory of its own. As a context manager, it cleans up.

    `flags` go to the daemon, and `env` adds to its environment and its clients'. With `sim`, both
    use the simulated GPU driver, and must break none of its rules. `dir` names a directory to use,
    and to leave in place. `program` is the commpoold to run, and may be changed between starts.
    """

    def __init__(self, *flags, sim=False, env=None, dir=None, program=COMMPOOLD):
        self.program = program
        self._cleanup = contextlib.ExitStack()
        # Not pytest's tmp_path, which can be too long for a socket.
        scratch = tempfile.TemporaryDirectory(prefix="commpool-", dir="/tmp")
        scratch = Path(self._cleanup.enter_context(scratch))
        scratch.chmod(0o755)
        self.dir = Path(dir) if dir else scratch
        self.sim = sim
        self.settings = {"COMMPOOL_DIR": str(self.dir)}  # What it adds to an environment.
        self._machine = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        if sim:
            self._machine.chmod(0o777)
            self.settings |= simulate.driver_environment(self._machine)
            flags = ("--device-nodes", SIM / "dev", *flags)
        self.settings |= env or {}
        self.env = os.environ | self.settings
        self.client_socket = self.dir / "public" / "client.sock"
        self.control_socket = self.dir / "control.sock"
        self.address = f"unix://{self.control_socket}"

        self._log = scratch / "log"
        self._flags = flags
        try:
            self.start()
        except BaseException:
            self._cleanup.close()
            raise

    def start(self, *flags, prefix=(), pass_fds=(), stderr=None):
        """Starts a new daemon in the same directory, once the last has ended, and waits until it
        serves. `flags` come after the first one's, and `prefix` is a command that execs it."""
        reader, writer = os.pipe()
        command = [
            *prefix,
            self.program,
            "--dir",
            self.dir,
            "--ready-fd",
            writer,
            *self._flags,
            *flags,
        ]
        with open(reader, "rb") as ready:
            with self._log.open("a") as log, open(writer, "wb"):
                self.process = subprocess.Popen(
                    [str(word) for word in command],
                    env=self.env,
                    stderr=stderr or log,
                    pass_fds=[writer, *pass_fds],
                )
            started = ready.read()
        self.pid = self.process.pid
        assert started, f"commpoold exited with {self.stop()}:\n{self.log()}"

    def end(self, how=signal.SIGKILL):
        """Ends the daemon with SIGKILL or SIGTERM, and checks that nothing else ended it."""
        if how == signal.SIGKILL:
            self.process.kill()
        status, expected = self.stop(), -how if how == signal.SIGKILL else 0
        assert status == expected, f"commpoold exited with {status}:\n{self.log()}"

    def restart(self, how=signal.SIGKILL):
        self.end(how)
        self.start()

    @contextlib.contextmanager
    def away(self, how=signal.SIGKILL):
        """There is no daemon inside the block, or with SIGSTOP a stopped one, and one after it."""
        if how == signal.SIGSTOP:
            with stopped(self.pid):
                yield
        else:
            self.end(how)
            yield
            self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._cleanup:
            status = self.stop()
            # A test may kill its daemon. Any other bad end is a crash, or a sanitizer's report.
            assert status in (0, -signal.SIGKILL), f"commpoold exited with {status}:\n{self.log()}"
            assert not (broken := self.take_violations()), broken

    def take_violations(self):
        """The simulated driver's rules that any process has broken since the last call."""
        broken = simulate.violations(self._machine)
        (self._machine / "violations").unlink(missing_ok=True)
        return broken

    def stop(self):
        """Ends the daemon with SIGTERM if it is running, and returns its exit status."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        try:
            return self.process.wait(timeout=20)
        finally:
            self.process.kill()

    def log(self):
        return self._log.read_text()

    def fds(self):
        """What each of the daemon's fds refers to, sorted, and without inode numbers."""
        targets = []
        for fd in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                target = os.readlink(fd)
                targets.append("socket" if target.startswith("socket:") else target)
        return sorted(targets)

    def slab_fds(self):
        return [fd for fd in self.fds() if "memfd:" in fd]

    def ctl(self, *args):
        """Runs commpoolctl, which must succeed, and returns what it printed."""
        done = run(COMMPOOLCTL, "--dir", self.dir, *args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pools(self):
        return json.loads(self.ctl("status", "--json"))["pools"]

    def pool(self, name="host"):
        return {pool["name"]: pool for pool in self.pools()}[name]

    def leases(self):
        return json.loads(self.ctl("leases", "--json"))["leases"]

    def waiters(self):
        return json.loads(self.ctl("waiters", "--json"))["waiters"]

    def states(self):
        """The state of each lease, such as "ACTIVE", by its id."""
        return {lease["id"]: lease["state"].removeprefix("LEASE_STATE_") for lease in self.leases()}

    def grpcurl(self, method, request=None):
        """Calls a method, of Allocator unless it has a "/". Returns grpcurl's JSON as it is, with
        camelCase keys and 64-bit numbers as strings, or raises CallError."""
        if "/" not in method:
            method = f"commpool.v1.Allocator/{method}"
        options = ["-plaintext", "-emit-defaults", "-d", json.dumps(request or {})]
        done = run(find_grpcurl(), *options, self.address, method)
        if done.returncode > 64:
            message = done.stderr.partition("Message:")[2].strip()
            raise CallError(GRPC_CODES[done.returncode - 64], message)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)
