"""The ranks that send or publish together, which must all get the same outcome."""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import commpool
from commpool.torch._core.device import resolve_device

_T = TypeVar("_T")


class Team:
    """The ranks of the caller's group, and of the mesh of each DTensor that it has met.

    A rank that fails notes its error, and goes on to the next point at which all ranks meet. So
    none is left in a collective. With no group and no DTensor, this process is the whole team.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.failed = False
        """Whether any rank is known to have failed."""
        self._error: Exception | None = None
        self._groups = {} if group is None else {group: None}
        self._meshes: set[object] = set()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self.failed = True

    @property
    def may_stop(self) -> bool:
        """Whether it has failed, and no other rank can be waiting in an iterator's own gathers."""
        return self.failed and not dist.is_initialized()

    def meet(self, tensor: torch.Tensor | None) -> bool:
        """Take in the ranks of a DTensor's mesh. Returns whether it has a mesh with this rank."""
        if not isinstance(tensor, DTensor) or tensor.device_mesh.get_coordinate() is None:
            return False
        if (mesh := tensor.device_mesh) not in self._meshes:
            self._meshes.add(mesh)
            self._groups |= {group: None for group in mesh.get_all_groups() if group.size() > 1}
        return True

    def in_step(self, point: str) -> bool:
        """Learn of any failure. Returns whether all ranks are at this point, as they must be."""
        if not self._groups:
            return True
        mark = zlib.crc32(ascii(point).encode())
        votes = [self.failed, mark, -mark]
        for group in self._groups:
            with _meeting_in(group) as device:
                most = torch.tensor(votes, device=device)
                dist.all_reduce(most, dist.ReduceOp.MAX, group)
                if device.type == "cuda":
                    # A copy to pageable memory would do the waiting inside the driver, where it
                    # holds up this process's other threads. One may be the late rank's reader.
                    _stream_on(device).synchronize()
                votes = most.tolist()
        failed, highest, lowest = votes
        self.failed = bool(failed)
        if highest != -lowest and not failed:
            self.fail(
                commpool.RankMismatch(
                    f"the ranks have different tensors: rank {self.rank} is at {point}, and "
                    "another is not"
                )
            )
        return bool(highest == -lowest)

    def gather(self, value: _T) -> dict[int, _T]:
        """Return each rank's value, in the order of the ranks. If any has failed, all raise."""
        error, self._error = self._error, None
        told = error and (type(error).__name__, str(error))
        known: dict[int, Any] = {self.rank: (told, value)}
        try:
            for group in self._groups:
                parts: list[Any] = [None] * group.size()
                with _meeting_in(group):
                    dist.all_gather_object(parts, known, group)
                known = {rank: said for part in parts for rank, said in part.items()}
            if error:
                raise error
        finally:
            del error  # Or this frame and the traceback would keep each other, and the tensors.
        known = dict(sorted(known.items()))
        for rank, (told, _) in known.items():
            if told:
                raise _error_of(rank, *told)
        return {rank: value for rank, (_, value) in known.items()}


def _error_of(rank: int, kind: str, message: str) -> commpool.Error:
    ours = getattr(commpool, kind, None)
    if isinstance(ours, type) and issubclass(ours, commpool.Error):
        return ours(f"on rank {rank}: {message}")
    return commpool.Unavailable(f"rank {rank} failed with {kind}: {message}")


@functools.cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    """A rank that waits must not block its own stream, which another rank's reader may be using."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _meeting_in(group: dist.ProcessGroup) -> Iterator[torch.device]:
    device = resolve_device(None, group)
    try:
        with contextlib.ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.stream(_stream_on(device)))
            yield device
    except RuntimeError as error:
        raise commpool.Unavailable(f"another rank does not answer: {error}") from error
