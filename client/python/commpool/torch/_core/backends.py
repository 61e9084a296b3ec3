"""What a process group's backend can say about its NCCL communicator."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from commpool.torch import _internals

_ABORT_HOOK = int.from_bytes(b"commpoo")  # A number that no other library will pick for its hook.


def label(group: dist.ProcessGroup) -> str:
    """Name a process group for people: its description, and its size."""
    described = group.group_name if group.group_desc == "undefined" else group.group_desc
    return f"{described[:60]}[{group.size()}]"


def backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Inside the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL adds."""
    outer = _internals.groups.backend_of(group, device)
    return getattr(outer, "wrapped_pg", outer)


def shows_communicator(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the group's backend is NCCL's, and lets others see its communicator."""
    return _internals.groups.communicator_getter(backend(group, device)) is not None


def communicator(group: dist.ProcessGroup, device: torch.device) -> int:
    """The ncclComm_t, or 0 if there is none: before the first collective, or after an abort."""
    getter = _internals.groups.communicator_getter(backend(group, device))
    if getter is None or _internals.groups.is_destroyed(group):
        return 0
    try:
        with torch.cuda.device(device):
            return getter()
    except RuntimeError:  # How the older backend says that it has been aborted.
        return 0


def has_failed(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether a collective of an NCCL group has timed out or failed."""
    return bool(backend(group, device).get_error().name != "SUCCESS")


def watch_aborts(group: dist.ProcessGroup, device: torch.device) -> Callable[[], bool]:
    """Return a function that says whether the backend has told of an abort since. Not all tell."""
    watched, aborted = backend(group, device), threading.Event()
    if getattr(watched, "supports_abort_hooks", False):
        watched.unregister_abort_hook(_ABORT_HOOK)
        watched.register_abort_hook(_ABORT_HOOK, aborted.set)
    return aborted.is_set


def timeout(group: dist.ProcessGroup, device: torch.device) -> float:
    """How many seconds the group's collectives wait, or else its store."""
    try:
        limit = _internals.groups.timeout_of(backend(group, device))
    except (RuntimeError, AttributeError):  # It has no backend for the device, or a foreign one.
        limit = group.get_group_store().timeout  # type: ignore[attr-defined]
    return limit.total_seconds()


@functools.cache
def follow_ends(
    before_shutdown: Callable[[dist.ProcessGroup], None],
    after_end: Callable[[dist.ProcessGroup], None],
) -> None:
    """From now on, call these around the end of every process group. torch has no hook for it."""
    shutdown, abort = dist.ProcessGroup.shutdown, dist.ProcessGroup.abort

    @functools.wraps(shutdown)
    def shut_down(group: dist.ProcessGroup) -> None:
        before_shutdown(group)
        shutdown(group)
        after_end(group)

    @functools.wraps(abort)
    def abort_and_tell(group: dist.ProcessGroup) -> None:
        abort(group)
        after_end(group)

    dist.ProcessGroup.shutdown = shut_down  # type: ignore[method-assign,assignment]
    dist.ProcessGroup.abort = abort_and_tell  # type: ignore[method-assign,assignment]
