"""Streams named tensors from one process to others on the same device."""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import commpool
from commpool.torch._core.device import resolve_device
from commpool.torch._weights import items, memory
from commpool.torch._weights.casts import Cast, KeepDtype, cast_of
from commpool.torch._weights.parcels import NOTE_FORMAT, Packer, Unpacker
from commpool.torch._weights.shards import sharding_of
from commpool.torch._weights.team import Team

# So little goes quickly through small buckets, which find room in a pool that is nearly full.
_LITTLE, _SMALL_BUCKET = 1 << 20, 64 << 10
_NOTHING = torch.empty(0, device="cpu")


def send(
    name: str,
    tensors: items.Tensors,
    *,
    device: torch.device | str | None = "cpu",
    dtype: torch.dtype | None = None,
    keep_dtype: KeepDtype = None,
    readers: int = 1,
    bucket_bytes: int | str | None = None,
    timeout: float = 60.0,
    group: dist.ProcessGroup | None = None,
    namespace: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> None:
    """Stream tensors to the processes that ``receive`` this name, through two reused buckets.

    Returns once every reader has reached the end. The death of a reader is ``Unavailable``. If one
    rank of a sharded model fails, all of them raise.

    Args:
        name: Of the hand-off, in this tenant and the device's pool.
        tensors: Names and tensors, on any device, taken one at a time. A DTensor is gathered, so
            every rank of its mesh makes this call.
        device: Whose pool the buckets come from. The readers name the same one.
        dtype: What floating-point tensors are cast to, on their own device. FP8 is never cast.
        keep_dtype: The names that ``dtype`` does not apply to, or a predicate on the name.
        readers: How many to wait for. With 0 this rank only takes part in the gathers.
        bucket_bytes: By default 256 MiB, or less in a pool that is small or nearly full.
        timeout: The longest of any one wait, in seconds: for room, readers, or a free bucket.
        group: Ranks that all make this call and get one outcome, besides those of any DTensor.
        namespace: By default $COMMPOOL_NAMESPACE.
        dir: The daemon's directory. By default $COMMPOOL_DIR, then /run/commpool.
    """
    team = Team(group)
    pairs: Iterable[object] = ()
    ties: dict[int, int] = {}
    packer, cast = None, cast_of(None, None)
    with contextlib.ExitStack() as stack:
        with team.attempt():
            pairs = items.items_of(tensors)
            where, cast = resolve_device(device), cast_of(dtype, keep_dtype)
            if isinstance(pairs, Collection):
                ties, size = _survey(pairs, cast)
                if bucket_bytes is None and size <= _LITTLE:
                    bucket_bytes = min(size + 1, _SMALL_BUCKET)
            if readers != 0:
                session = commpool.connect(dir, timeout=timeout, namespace=namespace)
                sender = stack.enter_context(session).send(
                    name, where, readers=readers, bucket_bytes=bucket_bytes, timeout=timeout
                )
                packer = Packer(stack.enter_context(sender), where)
                stack.callback(packer.drop)
        # No reader may see the end before every rank is known to have done its part.
        if _walk(pairs, cast, ties, team, packer) and team.in_step("the end") and not team.failed:
            with team.attempt():
                if packer:
                    packer.finish()
    team.gather(None)


def _survey(pairs: Iterable[object], cast: Cast) -> tuple[dict[int, int], int]:
    """For the index of each tied tensor, that of the first of its kind. And the size of all."""
    indices = defaultdict(list)
    size = 0
    for index, item in enumerate(pairs):
        with contextlib.suppress(commpool.InvalidArgument):  # The walk reports it, in order.
            name, tensor, local = items.checked(item)
            dtype = cast(name, local.dtype)
            indices[items.identity(tensor, local), dtype].append(index)
            size += memory.aligned(tensor.numel() * dtype.itemsize)
    return {index: same[0] for same in indices.values() if same[1:] for index in same}, size


def _walk(
    pairs: Iterable[object], cast: Cast, ties: dict[int, int], team: Team, packer: Packer | None
) -> bool:
    """Pack each tensor. Returns whether the ranks are still in step.

    After a failure it still goes through them all, since an iterator may do gathers of its own.
    """
    with team.attempt():
        indices = itertools.count()  # enumerate() would keep an item while the next is made.
        for item in pairs:
            index = next(indices)
            sharded = team.meet(items.tensor_of(item))
            if team.may_stop:
                break
            point = f"item {index}"
            with team.attempt():
                name, tensor, whole = items.checked(item)
                dtype = cast(name, whole.dtype)
                point = f"{name!r}, of shape {[*tensor.shape]} and {dtype}"
            if sharded and not team.in_step(point):
                return False
            with team.attempt():
                if not team.failed and isinstance(tensor, DTensor):
                    whole = sharding_of(tensor).gather(whole, dtype)
                if not team.failed and packer:
                    with items.casting(name, dtype):
                        packer.add(name, whole, dtype, ties.get(index))
                    if not isinstance(pairs, Collection):
                        packer.settle()  # An iterator may change the tensor next, on any stream.
            item = tensor = whole = _NOTHING  # Or two gathered tensors would be alive at once.
    return True


def receive(
    name: str,
    *,
    device: torch.device | str | None = "cpu",
    timeout: float = 60.0,
    views: bool = False,
    namespace: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the names and tensors of one ``send``, in order, as ``load_weights`` takes them.

    The tensors are the caller's own. If the sender dies this raises ``Unavailable``: it ends only
    after the whole.

    Args:
        timeout: The longest of any one wait, in seconds.
        views: Save a copy, by yielding views of a bucket, for reading. Each stays right for as
            long as it is kept, and the sender waits meanwhile: copy what you keep.
    """
    return _receive(name, resolve_device(device), timeout, views, namespace, dir)


def _receive(
    name: str,
    device: torch.device,
    timeout: float,
    views: bool,
    namespace: str | None,
    dir: str | os.PathLike[str] | None,
) -> Iterator[tuple[str, torch.Tensor]]:
    unpacker = Unpacker(device, views)
    with (
        commpool.connect(dir, timeout=timeout, namespace=namespace) as session,
        session.receive(name, device, timeout=timeout, note_format=NOTE_FORMAT) as receiver,
    ):
        try:
            while (parcel := receiver.next(stream=memory.current_stream(device))) is not None:
                unpacker.unpack(*parcel)
                del parcel
                while unpacker.has_more:
                    yield unpacker.take()
        except GeneratorExit:
            # One who stops asking after the last tensor, as zip() does, has reached the end.
            if unpacker.gave_the_last:
                with contextlib.suppress(commpool.Error):
                    receiver.next()
            raise
        finally:
            unpacker.drop()
