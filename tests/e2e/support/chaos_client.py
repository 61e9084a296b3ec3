"""One client of chaos.py: two threads that share a session, and check every byte that they get."""

import contextlib
import ctypes
import json
import os
import random
import re
import signal
import threading
import time
import traceback

import commpool
from harness import KiB

LEASE_TTL = 1.0
THREADS = 2
BUFFER_NAMES = ["b0", "b1", "b2", "b3"]
HANDOFF_NAMES = ["h0", "h1"]

_TAG_BYTES = 16
_PR_SET_PDEATHSIG = 1

# The errors that a storm may cause: what each is counted as, its type, its words, and the calls
# that may raise it. Those in _AFTER_WAITING may come only once the call's timeout has passed.
_ASKING = {"group", "acquire", "mark_step", "resume", "claim", "create", "open", "send", "receive"}
_FOR_ROOM = {"acquire", "mark_step", "resume", "claim", "create", "send"}
_IN_HANDOFF = {"room", "post", "finish", "parcel"}
_EXCUSES = [
    ("no daemon", commpool.Unavailable, "to come back", _ASKING | {"publish", "unlink"}),
    ("no daemon", commpool.Unavailable, "did not answer in time", _ASKING | {"connect"}),
    ("no daemon", commpool.Unavailable, "no commpool daemon|lost the connection", {"connect"}),
    ("timed out", commpool.Timeout, "waiting for|waited", _ASKING | _IN_HANDOFF),
    ("no room", commpool.OutOfMemory, "are held", _FOR_ROOM),
    ("peer gone", commpool.Unavailable, "died or gave up", _IN_HANDOFF | {"send"}),
    (
        "name gone",
        commpool.Unavailable,
        "before publishing|unlinked|lost in a",
        {"open", "receive"},
    ),
    ("name gone", commpool.Unavailable, "time to live has passed", {"open"}),
    ("name gone", commpool.FailedPrecondition, "has been unlinked", {"publish"}),
    ("no such name", commpool.NotFound, "of that name|has not published", {"open", "unlink"}),
    ("name taken", commpool.AlreadyExists, "already has a lease", {"create", "send"}),
]
_AFTER_WAITING = {"no daemon", "timed out"}


def _excuse(call, error):
    for outcome, kind, words, calls in _EXCUSES:
        if call in calls and type(error) is kind and re.search(words, str(error)):
            return outcome
    return None


def _pattern(tag, size):
    return (tag * (size // len(tag) + 1))[:size]


class Worker:
    """Plays episodes at random, and writes what happens to the journal, a line at a time."""

    def __init__(self, journal, number, seed, dir):
        self._journal = journal
        self._number = number
        self._random = random.Random(seed)
        self._dir = dir

    def note(self, *words):
        os.write(self._journal, json.dumps([os.getpid(), self._number, *words]).encode() + b"\n")

    def play(self, session, calm):
        episodes = [self.train, self.claim, self.publish, self.read, self.unlink, self.send]
        episodes += [self.receive, self.visit]
        while not calm.value:
            (episode,) = self._random.choices(episodes, weights=[3, 2, 3, 4, 1, 1, 2, 1])
            try:
                episode(session)
            except commpool.Error:
                pass  # call() has judged it.
            except Exception:
                self.note("fault", "wrong_errors", 1, traceback.format_exc())
            self.pause(0.6)

    def call(self, name, function, *args, limit=None, **options):
        """Makes a call whose deadline is its `timeout`, or `limit`, or else one lease TTL."""
        timeout = options.get("timeout") or limit
        self.note("begin", name, timeout or LEASE_TTL)
        began = time.monotonic()
        try:
            result = function(*args, **options)
        except commpool.Error as error:
            outcome, took = _excuse(name, error), time.monotonic() - began
            early = outcome in _AFTER_WAITING and took < 0.9 * (timeout or LEASE_TTL)
            if outcome is None or early:
                self.note("fault", "wrong_errors", 1, f"{name} after {took:.3f} s: {error!r}")
            self.note("end", name, outcome or "wrong")
            raise
        self.note("end", name, "ok")
        return result

    @contextlib.contextmanager
    def ending(self, name, function):
        try:
            yield
        finally:
            self.call(name, function)

    def pause(self, longest=0.2):
        time.sleep(self._random.uniform(0, longest))

    def size(self, largest=256 * KiB):
        return self._random.randint(_TAG_BYTES, largest)

    def timeout(self):
        return self._random.choice([None, 0.2, 1.0, 3.0])

    def write(self, buffer, size, prefix=b""):
        tag = prefix + self._random.randbytes(_TAG_BYTES - len(prefix))
        memoryview(buffer)[:size] = _pattern(tag, size)
        return tag

    def verify(self, buffer, tag, what):
        found = bytes(memoryview(buffer))
        expected = _pattern(tag, len(found))
        if found != expected:
            wrong = sum(ours != theirs for ours, theirs in zip(expected, found, strict=True))
            self.note("fault", "corrupt_bytes", wrong, f"in {what} of {len(found)} bytes")
        self.note("count", "verified bytes", len(found))

    def train(self, session):
        group = self.call("group", session.group, "chaos")
        with self.ending("close group", group.close):
            sizes = [self.size(96 * KiB) for _ in range(self._random.randint(1, 4))]
            try:
                for _ in range(self._random.randint(2, 8)):
                    odd = [self.size(96 * KiB)] if self._random.random() < 0.15 else []
                    self.step(group, sizes + odd)
                    if (draw := self._random.random()) < 0.1:
                        self.call("trim", group.trim)
                    elif draw < 0.3:
                        self.call("suspend", group.suspend)
                        self.pause()
                        self.call("resume", group.resume, timeout=self.timeout())
            finally:
                self.note("count", "planned acquires", group.stats().planned_acquires)

    def step(self, group, sizes):
        live = []
        for size in sizes:
            buffer = self.call("acquire", group.acquire, size, timeout=self.timeout())
            live.append((buffer, self.write(buffer, size)))
        self.pause()
        for buffer, tag in live:
            self.verify(buffer, tag, "a group's buffer")
            buffer.release()
        self.call("mark_step", group.mark_step)

    def claim(self, session):
        size = self.size(512 * KiB)
        claim = self.call("claim", session.claim, size, timeout=self.timeout())
        self.note("claimed", size)
        self.pause(0.5)
        self.note("claimed", 0)
        self.call("release", claim.release)

    def publish(self, session):
        name, size = self._random.choice(BUFFER_NAMES), self.size()
        buffer = self.call("create", session.create, name, size, ttl=1.0, timeout=self.timeout())
        with self.ending("release", buffer.release):
            tag = self.write(buffer, size, name.encode())
            self.pause(0.1)
            if self._random.random() < 0.9:
                self.call("publish", buffer.publish)
            self.pause(1.0)
            self.verify(buffer, tag, "a writer's buffer")

    def read(self, session):
        name = self._random.choice(BUFFER_NAMES)
        buffer = self.call("open", session.open, name, timeout=self.timeout())
        with self.ending("release", buffer.release):
            tag = name.encode() + bytes(memoryview(buffer)[len(name) : _TAG_BYTES])
            self.verify(buffer, tag, "a buffer just opened")
            self.pause(1.0)
            self.verify(buffer, tag, "a reader's buffer")

    def unlink(self, session):
        self.call("unlink", session.unlink, self._random.choice(BUFFER_NAMES))

    def send(self, session):
        name, readers = self._random.choice(HANDOFF_NAMES), self._random.randint(1, 2)
        options = {"readers": readers, "bucket_bytes": 64 * KiB, "timeout": 2.0}
        sender = self.call("send", session.send, name, **options)
        with self.ending("release", sender.close):
            for left in reversed(range(self._random.randint(1, 12))):
                size = self.size(64 * KiB)
                with self.call("room", sender.next, size, limit=2.0) as room:
                    tag = self.write(room, size, bytes([left]))
                    self.call("post", sender.post, room, size, tag, limit=2.0)
            self.call("finish", sender.finish, limit=2.0)

    def receive(self, session):
        name = self._random.choice(HANDOFF_NAMES)
        receiver = self.call("receive", session.receive, name, timeout=2.0)
        with self.ending("release", receiver.close):
            countdown = []
            while got := self.call("parcel", receiver.next, limit=2.0):
                with got[0] as parcel:
                    self.pause(0.05)
                    self.verify(parcel, got[1], "a parcel")
                countdown.append(got[1][0])
            if countdown != list(reversed(range(max(len(countdown), 1)))):
                self.note("fault", "corrupt_bytes", 1, f"parcels came as {countdown}")

    def visit(self, _):
        """An episode in a session of its own, which may have to close while the daemon is away."""
        session = self.call("connect", commpool.connect, self._dir, timeout=1.0)
        with self.ending("close session", session.close):
            self._random.choice([self.train, self.claim, self.publish, self.read])(session)


def main(journal, seed, dir, calm):
    """Plays until it is killed. While `calm` is set it holds nothing but its session."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    workers = [Worker(journal, number, f"{seed}/{number}", dir) for number in range(THREADS)]
    # The fd of the listing itself stands for the session's socket.
    fds = len(os.listdir("/proc/self/fd"))
    session = commpool.connect(dir, timeout=120)
    while True:
        threads = [threading.Thread(target=each.play, args=(session, calm)) for each in workers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        workers[0].note("calm", calm.value, fds)
        number = calm.value
        while number and calm.value == number:
            time.sleep(0.1)
