"""The device memory of a daemon that has no lease."""

import ctypes
import functools
import time

from layout import harness
from table import Row, Target, size


def _used_bytes(nvml, uuids):
    def call(name, *arguments):
        if status := getattr(nvml, name)(*arguments):
            raise RuntimeError(f"{name} failed with NVML error {status}")

    call("nvmlInit_v2")
    total = 0
    for uuid in uuids:
        device, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # Total, free, used.
        call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(device))
        call("nvmlDeviceGetMemoryInfo", device, memory)
        total += memory[2]
    call("nvmlShutdown")
    return total


def _settled(read):
    """The driver frees the memory of a process some time after its exit. None if it never rests."""
    last = None
    for _ in range(10):
        if (now := read()) == last:
            return now
        last = now
        time.sleep(0.5)
    return None


def idle_row(daemon):
    """Stops the daemon, and reports the device memory that this frees.

    NVML's figures for each process would not do: in a container their pids match nothing.
    """
    harness.wait_until(lambda: not daemon.leases())
    uuids = [pool["name"] for pool in daemon.pools() if pool["name"] != "host"]
    if not uuids:
        raise RuntimeError(f"the daemon found no GPU:\n{daemon.log()}")
    read = functools.partial(_used_bytes, ctypes.CDLL("libnvidia-ml.so.1"), uuids)
    running = _settled(read)
    daemon.stop()
    measure, stopped = "The idle daemon's device memory", _settled(read)
    if None in (running, stopped):
        return Row(measure, str, "unknown: another job is using the card")
    return Row(measure, size, running - stopped, target=Target("0", lambda row: row.value == 0))
