"""What the GPU bundle notes about the machine that it runs on. The probe adds the card and NCCL."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

_FROM_NVIDIA_SMI = {
    "driver": "driver_version",
    "PCIe generation": "pcie.link.gen.max",
    "PCIe lanes": "pcie.link.width.current",
    "persistence mode": "persistence_mode",
}


def simulated_driver() -> Path | None:
    """The simulated driver's directory, if that is the libcuda.so.1 that the loader finds."""
    with contextlib.suppress(OSError):
        if hasattr(ctypes.CDLL("libcuda.so.1"), "commpool_sim_count"):
            mapped = re.findall(r"/.*/libcuda\.so\.1$", Path("/proc/self/maps").read_text(), re.M)
            return Path(mapped[0]).parent
    return None


def gpu_count() -> int:
    """It leaves the driver initialised. Without that, a card that is not in persistence mode would
    start up again for each short process."""
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def _in_file(path: str, pattern: str = "(.*)") -> str | None:
    with contextlib.suppress(OSError):
        return next(iter(re.findall(pattern, Path(path).read_text())), None)
    return None


def _nvidia_smi(field: str) -> str | None:
    query = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(query, text=True, timeout=20).strip()
    return None


def _version_of(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def describe() -> dict[str, object]:
    """None stands for what this machine does not have, or does not tell."""
    cgroup = _in_file("/proc/self/cgroup", "0::(.*)")
    return {
        "simulated": simulated_driver() is not None,
        **{name: _nvidia_smi(field) for name, field in _FROM_NVIDIA_SMI.items()},
        **{name: _version_of(name) for name in ("torch", "transformers", "torch_memory_saver")},
        "Python": platform.python_version(),
        "kernel": platform.release(),
        "processor": _in_file("/proc/cpuinfo", r"model name\s*: (.*)"),
        "cores": len(os.sched_getaffinity(0)),
        "NUMA nodes": _in_file("/sys/devices/system/node/online"),
        "MemTotal": _in_file("/proc/meminfo", r"MemTotal:\s*(.*)"),
        "the cgroup's memory.max": _in_file(f"/sys/fs/cgroup{cgroup}/memory.max"),
        "shmem_enabled": _in_file("/sys/kernel/mm/transparent_hugepage/shmem_enabled", r"\[(.*)\]"),
    }
