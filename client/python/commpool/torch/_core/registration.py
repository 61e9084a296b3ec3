"""Which collectives NCCL can run from registered memory without copying it.

The rules are those of NCCL's register/coll_reg.cc and sym_kernels.cc, from 2.28.9 to 2.30.7.
"""

import enum
import os
from typing import NamedTuple

import torch

_FIRST_NCCL_TO_AVERAGE_IN_WINDOWS = 23003
_FIRST_NCCL_TO_SCATTER_OUT_OF_WINDOWS = 22902


class Mode(enum.IntEnum):
    """By commpool_registration."""

    NOT_YET = 0
    SKIPPED = 1
    LOCAL = 2
    SYMMETRIC = 3


class Registration(NamedTuple):
    """How a pool's slabs are registered with one communicator."""

    mode: int = Mode.NOT_YET
    nccl_version: int = 0
    local_obstacle: str | None = None
    window_obstacle: str | None = None


class Collective(NamedTuple):
    """One that works in place. `op` is the name of a ReduceOp."""

    name: str
    op: str | None = None
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        return f"{self.name} ({self.op})" if self.op else self.name


ALL_GATHER = Collective("all-gather")
USUAL = (ALL_GATHER, Collective("reduce-scatter", "SUM"), Collective("all-reduce", "SUM"))


def _has_symmetric_kernel(collective: Collective, registration: Registration) -> bool:
    if registration.mode != Mode.SYMMETRIC:
        return False
    if collective.op is None:
        return True
    averages = registration.nccl_version >= _FIRST_NCCL_TO_AVERAGE_IN_WINDOWS
    narrow_float = collective.dtype.is_floating_point and collective.dtype.itemsize <= 4
    return narrow_float and (collective.op == "SUM" or (collective.op == "AVG" and averages))


def is_ruled_out(collective: Collective, registration: Registration) -> bool:
    """Whether its operation keeps NCCL from using the registration, on any hardware.

    The answer is the same on every rank, whatever their settings.
    """
    scales = collective.op in ("AVG", "PREMUL_SUM")
    return scales and not _has_symmetric_kernel(collective, registration)


def needs_registered_output(collective: Collective, registration: Registration) -> bool:
    """Whether NCCL uses a reduce-scatter's registered input only if its output is registered."""
    if _has_symmetric_kernel(collective, registration) and not registration.window_obstacle:
        return registration.nccl_version < _FIRST_NCCL_TO_SCATTER_OUT_OF_WINDOWS
    registered = registration.mode in (Mode.LOCAL, Mode.SYMMETRIC)
    return registered and not is_ruled_out(collective, registration)


def explain(collective: Collective, registration: Registration) -> str:
    """Say whether NCCL can use a registration that has been made, and if not, what to set."""
    if _has_symmetric_kernel(collective, registration) and not registration.window_obstacle:
        return "yes, as a window"
    if registration.mode == Mode.SYMMETRIC and registration.window_obstacle:
        return f"no: {registration.window_obstacle}"
    if registration.local_obstacle or registration.mode == Mode.SKIPPED:
        return f"no: {registration.local_obstacle or 'NCCL skipped the registration'}"
    if is_ruled_out(collective, registration):
        unless = ", except in a window from NCCL 2.30.3 on" if collective.op == "AVG" else ""
        return (
            f"no: NCCL copies for {collective.op}{unless}: call "
            "set_force_sum_reduction_for_comms(True) on each unit"
        )
    if collective.op is None:
        return "yes"
    only = "only where NCCL picks NVLS or CollNet, which need NVSwitch or SHARP"
    if collective.name == "reduce-scatter" and not _prefers_nvls():
        return f"{only}: set NCCL_CTA_POLICY=1 to make it prefer NVLS"
    return only


def _prefers_nvls() -> bool:
    policy = os.environ.get("NCCL_CTA_POLICY", "").upper()
    return "EFFICIENCY" in policy or (policy.isdecimal() and int(policy) & 1 == 1)
