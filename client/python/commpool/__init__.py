"""Communication buffers, cut from slabs that the node's commpool daemon leases out.

    with commpool.connect() as session:
        group = session.group("dp", device="cpu")
        with group.acquire(64 << 20) as buffer:
            memoryview(buffer)[0] = 1

PyTorch trainers want ``commpool.torch``. This package itself imports neither torch nor grpcio.
"""

import atexit

from commpool import _native
from commpool._claim import Claim
from commpool._errors import (
    AlreadyExists,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    OutOfMemory,
    PermissionDenied,
    RankMismatch,
    Timeout,
    Unavailable,
    Unsupported,
)
from commpool._group import Exchange, Group, dry_run
from commpool._handoff import Receiver, Sender
from commpool._native import Buffer
from commpool._region import Region, RegionStats
from commpool._session import Registration, Session, connect
from commpool._stats import PlanEntry, Stats
from commpool._turn import Turn

__all__ = [
    "AlreadyExists",
    "Buffer",
    "Claim",
    "Error",
    "Exchange",
    "FailedPrecondition",
    "Group",
    "InvalidArgument",
    "NotFound",
    "OutOfMemory",
    "PermissionDenied",
    "PlanEntry",
    "RankMismatch",
    "Receiver",
    "Region",
    "RegionStats",
    "Registration",
    "Sender",
    "Session",
    "Stats",
    "Timeout",
    "Turn",
    "Unavailable",
    "Unsupported",
    "connect",
    "dry_run",
]
__version__ = _native.version

atexit.register(_native.note_exit)
