"""A client for test_rollback.py, on the simulated driver. It runs a scenario for each line of its
input, and answers with the error and with what this process is left holding."""

import contextlib
import ctypes
import gc
import json
import mmap
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL

import commpool

MiB = 1 << 20
TIMEOUT = 20


class Faults:
    """The control file of tests/support/preload/fault_injector.cc."""

    _CONTROL = struct.Struct("qq48s48s")

    def __init__(self, path):
        with open(path, "a+b") as file:
            file.truncate(self._CONTROL.size)
            self._memory = mmap.mmap(file.fileno(), self._CONTROL.size)

    def arm(self, k, signal=0, only=""):
        self._memory[8:] = self._CONTROL.pack(0, signal, only.encode(), b"")[8:]
        self._memory[:8] = struct.pack("q", k)

    def disarm(self):
        """Returns the name of the call that was hit, if one was."""
        self._memory[:8] = bytes(8)
        return self.was_hit()

    def countdown(self):
        return self._CONTROL.unpack(self._memory)[0]

    def was_hit(self):
        return self._CONTROL.unpack(self._memory)[-1].rstrip(b"\0").decode()


@contextlib.contextmanager
def communicator(device):
    if device == "cpu":
        yield None
        return
    # Not at the top: test_rollback.py imports this module where there is no driver.
    from communicators import join, leave, new_id

    handle = join(new_id(), rank=0, size=1)
    yield handle
    leave(handle)


def connect(_session, device, _communicator):
    with commpool.connect(timeout=TIMEOUT) as session, session.claim(MiB, device, TIMEOUT):
        pass


def train(session, device, communicator):
    with session.group("dp", device) as group:
        if communicator:
            group.add_communicator(communicator)
        for _ in range(2):
            with group.acquire(3 * MiB), group.acquire(MiB):
                pass
            group.mark_step()
        group.suspend()
        group.resume(TIMEOUT)
        group.suspend()
        group.claim(MiB, TIMEOUT).release()


def name(session, device, _communicator):
    with session.create("weights", MiB, device) as buffer:
        buffer.publish()
        session.open("weights", device).release()
        session.unlink("weights", device)


def hand_off(session, device, _communicator):
    timeout = float(os.environ["HAND_OFF_TIMEOUT"])

    def read():
        with session.receive("policy", device, timeout=timeout) as receiver:
            return [note for _, note in receiver]

    with ThreadPoolExecutor(1) as pool:
        notes = pool.submit(read)
        with session.send("policy", device, bucket_bytes=2 * MiB, timeout=timeout) as sender:
            for note in (b"a", b"b", b"c"):
                sender.post(sender.next(2 * MiB), 2 * MiB, note)
            sender.finish()
    assert notes.result() == [b"a", b"b", b"c"]


def run(session, scenario, device, faults, k=0, signal=0, only=""):
    error = None
    with communicator(device) as handle:
        faults.arm(k, signal, only)
        try:
            globals()[scenario](session, device, handle)
        except commpool.Error as failure:
            error = f"{type(failure).__name__}: {failure}"
        hit = faults.disarm()
    gc.collect()
    return {"error": error, "hit": hit}


def holdings():
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.commpool_sim_take_violations.restype = ctypes.c_char_p
    counters = ("handles", "mappings", "events", "streams", "contexts", "registrations")
    return {
        "fds": len(os.listdir("/proc/self/fd")),
        "slabs": Path("/proc/self/maps").read_text().count("memfd:"),
        "violations": cuda.commpool_sim_take_violations().decode(),
        **{counter: cuda.commpool_sim_count(counter.encode()) for counter in counters},
    }


def run_in_child(faults, **options):
    if (pid := os.fork()) == 0:
        error = True
        try:
            error = run(commpool.connect(), faults=faults, signal=SIGKILL, **options)["error"]
        finally:
            os._exit(bool(error))
    return {"status": os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), "hit": faults.disarm()}


def main():
    faults = Faults(os.environ["COMMPOOL_FAULTS"])
    session = commpool.connect()
    gc.freeze()
    for line in sys.stdin:
        command, options = json.loads(line)
        answer = None
        if command == "run":
            answer = run(session, faults=faults, **options)
        elif command == "run_in_child":
            answer = run_in_child(faults, **options)
        elif command == "disconnect":
            session.close()
        elif command == "unlink":
            with contextlib.suppress(commpool.NotFound):
                session.unlink("weights", **options)
        else:
            answer = holdings()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
