"""Real clients use a small pool while they and the daemon are killed and stopped at random.

    python tests/e2e/support/chaos.py --seconds 1800 --seed 7

It prints its figures as JSON, and exits with 1 if a promise was broken or if some kind of call or
of violence never happened. The seed fixes every choice, but not the timing.
"""

import argparse
import contextlib
import fcntl
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import chaos_client
from chaos_client import LEASE_TTL
from harness import Daemon, MiB, stopped

LIMIT = 2 * MiB
# A storm and the calm after it, in which leaks are counted, take about this long.
ROUND_SECONDS = 30
# How far past its deadline a call is a hang, and how long a leak must last. A busy machine is slow.
GRACE = 15

FAULTS = ["corrupt_bytes", "leaked_bytes", "leaked_fds", "leaked_threads", "hangs", "wrong_errors"]
FAULTS += ["crashes", "uncounted_bytes", "bytes_over_limit"]
CALLS = ["acquire", "mark_step", "trim", "suspend", "resume", "claim", "create", "publish", "open"]
CALLS += ["unlink", "send", "receive", "parcel", "finish", "close group", "close session"]
MUST_HAPPEN = [f"{call}: ok" for call in CALLS]
MUST_HAPPEN += [f"{who} {how}" for who in ("client", "daemon") for how in ("SIGKILL", "SIGTERM")]
MUST_HAPPEN += ["client SIGSTOP", "daemon SIGSTOP", "planned acquires", "verified bytes"]
MUST_HAPPEN += ["audited slabs", "audited waiters", "calls across a restart"]

_SLAB = "/memfd:commpool-slab"


def mapped_slabs(pid):
    """The size of each slab that the process has mapped, by its inode."""
    slabs = Counter()
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if _SLAB in line:
            span, _, offset, _, inode, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            slabs[int(inode)] = max(slabs[int(inode)], int(offset, 16) + end - start)
    return slabs


def open_slabs(pid):
    """The same for those that a stopped process has an fd of."""
    fds = [fd for fd in Path(f"/proc/{pid}/fd").iterdir() if os.readlink(fd).startswith(_SLAB)]
    return {status.st_ino: status.st_size for status in map(Path.stat, fds)}


@dataclass
class Call:
    name: str
    deadline: float
    spent: float = 0  # While neither its process nor the daemon was stopped.
    restarted: bool = False


@dataclass
class Client:
    process: multiprocessing.Process
    mortal: bool
    wake_at: float | None = None  # Set while it is stopped.
    calls: dict = field(default_factory=dict)  # By thread, as are the claims.
    claims: dict = field(default_factory=dict)
    calm: int = 0  # The last calm that it has come to rest in.
    fds: int = 0  # That it should have then.


class Storm:
    def __init__(self, daemon, journal, seed):
        self.faults = dict.fromkeys(FAULTS, 0)
        self.details = []
        self.counts = Counter()
        self.worst_overrun = 0
        self._daemon = daemon
        self._journal = journal
        self._random = random.Random(seed)
        self._calm = multiprocessing.RawValue("i", 0)
        self._clients = {}
        self._daemon_stopped = False
        self._watched_at = time.monotonic()
        self._idle_fds = Counter(daemon.fds())

    def fault(self, kind, amount, detail):
        if amount > 0:
            self.faults[kind] += amount
            self.details.append(f"{time.strftime('%T')} {kind}: {amount}: {detail}")
            print(self.details[-1], file=sys.stderr)

    def spawn(self, mortal):
        arguments = (self._journal.fileno(), self._random.random(), self._daemon.dir, self._calm)
        process = multiprocessing.get_context("fork").Process(
            target=chaos_client.main, args=arguments
        )
        process.start()
        self._clients[process.pid] = Client(process, mortal)

    def end_clients(self):
        for client in self._clients.values():
            client.process.kill()
            client.process.join()
        self._clients.clear()

    def rage(self, seconds):
        """A restart would hide what the daemon has leaked, so the last third has none."""
        began = time.monotonic()
        blows = []
        while (passed := time.monotonic() - began) < seconds:
            if not blows:
                blows = [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP]
                self._random.shuffle(blows)
            self.harass_clients(self._random.uniform(0.05, 2))
            how = blows.pop() if passed < seconds * 2 / 3 else signal.SIGSTOP
            self.counts[f"daemon {how.name}"] += 1
            with self._daemon.away(how):
                self._daemon_stopped = how == signal.SIGSTOP
                self.read_journal()
                for client in self._clients.values():
                    for call in client.calls.values():
                        call.restarted |= how != signal.SIGSTOP
                self.harass_clients(self._random.choice([0, 0.1, 0.3, 0.5, 2]) * LEASE_TTL)
            self._daemon_stopped = False
            self.harass_clients(self._random.choice([0, 0.02, 0.5]))
            self.audit()

    def harass_clients(self, seconds):
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            pause = self._random.expovariate(3)
            self.wait_for(lambda: False, min(pause, left))
            if pause > left:
                return
            pid, client = self._random.choice(list(self._clients.items()))
            how = self._random.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
            if not client.mortal:
                how = signal.SIGSTOP
            self.counts[f"client {how.name}"] += 1
            os.kill(pid, how)
            if how == signal.SIGSTOP:
                client.wake_at = time.monotonic() + self._random.uniform(0, 3 * LEASE_TTL)
                continue
            os.kill(pid, signal.SIGCONT)
            self.replace(pid, expected=-how)

    def replace(self, pid, expected=None):
        client = self._clients.pop(pid)
        client.process.join()
        status = client.process.exitcode
        self.fault("crashes", int(status != expected), f"client {pid} exited with {status}")
        client.process.close()
        self.spawn(client.mortal)

    def wait_for(self, done, seconds):
        """Keeps watch until `done()`, or for `seconds`."""
        end = time.monotonic() + seconds
        while True:
            self.watch()
            if done() or (left := end - time.monotonic()) <= 0:
                return
            time.sleep(min(left, 0.05))

    def watch(self):
        self.read_journal()
        now = time.monotonic()
        passed, self._watched_at = min(now - self._watched_at, 0.5), now
        for pid, client in list(self._clients.items()):
            if not client.process.is_alive():
                self.replace(pid)
            elif client.wake_at is None and not self._daemon_stopped:
                for thread, call in list(client.calls.items()):
                    call.spent += passed
                    self.worst_overrun = max(self.worst_overrun, call.spent - call.deadline)
                    if call.spent > call.deadline + GRACE:
                        self.fault("hangs", 1, f"client {pid}: {client.calls.pop(thread)}")
            elif client.wake_at is not None and client.wake_at <= now:
                client.wake_at = None
                os.kill(pid, signal.SIGCONT)

    def read_journal(self):
        with open(self._journal.name, "rb") as journal:
            journal.seek(self.counts["journal bytes"])
            fresh = journal.read()
        fresh = fresh[: fresh.rfind(b"\n") + 1]
        self.counts["journal bytes"] += len(fresh)
        for line in fresh.splitlines():
            pid, thread, *words = json.loads(line)
            client = self._clients.get(pid) or Client(None, mortal=True)
            match words:
                case ["begin", name, deadline]:
                    client.calls[thread] = Call(name, deadline)
                case ["end", name, outcome]:
                    self.counts[f"{name}: {outcome}"] += 1
                    call = client.calls.pop(thread, None)
                    if call and call.restarted and outcome == "ok":
                        self.counts["calls across a restart"] += 1
                case ["count", what, amount]:
                    self.counts[what] += amount
                case ["claimed", size]:
                    client.claims[thread] = size
                case ["calm", number, fds]:
                    client.calm, client.fds = number, fds
                case ["fault", kind, amount, detail]:
                    self.fault(kind, amount, f"client {pid}: {detail}")

    def audit(self):
        """Stops the world, and compares the accounts with what the kernel says that each has."""
        with contextlib.ExitStack() as world:
            for pid in self._clients:
                world.enter_context(stopped(pid))
            self.read_journal()
            mapped = {pid: mapped_slabs(pid) for pid in self._clients}
            with stopped(self._daemon.pid):
                slabs = open_slabs(self._daemon.pid)
            leases, pool = self._daemon.leases(), self._daemon.pool()
        for pid, client in self._clients.items():
            if client.wake_at is not None:
                os.kill(pid, signal.SIGSTOP)

        claimed = 0
        for pid, client in self._clients.items():
            held = [lease for lease in leases if pid in [each["pid"] for each in lease["holders"]]]
            with_slab, claims = Counter(), 0
            for lease in held:
                if lease["origin"] == "SLAB_ORIGIN_UNSPECIFIED":
                    claims += lease["size_bytes"]
                else:
                    with_slab[lease["size_bytes"]] += 1
            missing = sum((Counter(mapped[pid].values()) - with_slab).elements())
            missing += max(sum(client.claims.values()) - claims, 0)
            self.fault("uncounted_bytes", missing, f"{client} maps {mapped[pid]}, holds {held}")
            slabs |= mapped[pid]
            claimed += sum(client.claims.values())
        self.fault("bytes_over_limit", sum(slabs.values()) + claimed - LIMIT, "by the kernel")
        charged = pool["leased_bytes"] + pool["idle_bytes"]
        self.fault("bytes_over_limit", charged - LIMIT, "by the daemon's accounts")
        self.counts.update(
            {"audits": 1, "audited slabs": len(slabs), "audited waiters": pool["waiter_count"]}
        )

    def settle(self):
        """Has every client let go of all but its session, and counts what is left over."""
        self.counts["calms"] += 1
        self._calm.value = number = self.counts["calms"]

        def restless():
            return [pid for pid, client in self._clients.items() if client.calm != number]

        self.wait_for(lambda: not restless(), 4 * GRACE)
        self.fault("hangs", len(restless()), f"clients {restless()} did not come to rest")
        left = []

        def nothing_is_left():
            left[:] = [each for each in self.leftovers() if each[1] > 0]
            time.sleep(0.2 if left else 0)
            return not left

        self.wait_for(nothing_is_left, GRACE)
        for each in left:
            self.fault(*each)
        self._calm.value = 0

    def leftovers(self):
        sessions = Counter(["socket", "anon_inode:[pidfd]"] * len(self._clients))
        extra = Counter(self._daemon.fds()) - self._idle_fds - sessions
        yield "leaked_fds", extra.total(), f"the daemon has {extra}"
        pool = self._daemon.pool()
        charged = pool["leased_bytes"] + pool["idle_bytes"]
        yield "leaked_bytes", charged, charged and self._daemon.leases()
        for pid, client in self._clients.items():
            yield "leaked_bytes", mapped_slabs(pid).total(), f"client {pid} maps them"
            yield "leaked_fds", len(os.listdir(f"/proc/{pid}/fd")) - client.fds, f"client {pid}"
            yield "leaked_threads", len(os.listdir(f"/proc/{pid}/task")) - 2, f"client {pid}"


def run_storm(seconds, seed, clients):
    flags = ["--host-limit", LIMIT, "--lease-ttl", f"{LEASE_TTL}s", "--warm-for", "500ms"]
    began = time.monotonic()
    with Daemon(*flags) as daemon, tempfile.NamedTemporaryFile("ab") as journal:
        fcntl.fcntl(journal, fcntl.F_SETFL, os.O_APPEND)
        storm = Storm(daemon, journal, seed)
        try:
            for number in range(clients):
                storm.spawn(mortal=number % 4 != 0)  # The others live long enough to leak.
            rounds = max(round(seconds / ROUND_SECONDS), 1)
            for _ in range(rounds):
                storm.rage(seconds / rounds)
                storm.settle()
        finally:
            storm.end_clients()
    times = os.times()
    return {
        "seed": seed,
        "clients": clients,
        "seconds_of_storm": seconds,
        "seconds_in_all": round(time.monotonic() - began),
        "cpu_seconds": round(sum(times[:4])),
        "faults": storm.faults,
        "first_faults": storm.details[:20],
        "never_happened": [what for what in MUST_HAPPEN if not storm.counts[what]],
        "worst_seconds_past_a_deadline": round(storm.worst_overrun, 2),
        "counts": dict(sorted(storm.counts.items())),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=30, help="of storm, without the calms")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--clients", type=int, default=32)
    options = parser.parse_args()
    print(f"seed {options.seed}", file=sys.stderr)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    report = run_storm(options.seconds, options.seed, options.clients)
    print(json.dumps(report, indent=2))
    return int(any(report["faults"].values()) or bool(report["never_happened"]))


if __name__ == "__main__":
    sys.exit(main())
