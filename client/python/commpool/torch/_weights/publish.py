"""Writes a version of the weights, from one process or from every rank of a sharded model."""

import contextlib
import hashlib
import os
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import commpool
from commpool.torch._core import sessions
from commpool.torch._core.device import resolve_device
from commpool.torch._weights import items, memory
from commpool.torch._weights.shards import Writers, block_of
from commpool.torch._weights.team import Team
from commpool.torch._weights.version import Layout, entries_of

# A writer's session outlives the call. It keeps its mappings, through which the next version is
# written several times as fast, and it gives the latest version back to a daemon that restarts.
# With each are the names and devices that it has written.
_written: dict[commpool.Session, set[Hashable]] = {}


@dataclass(slots=True)
class _Part:
    """What this rank has of one tensor."""

    name: str
    start: int
    dtype: torch.dtype
    local: torch.Tensor
    sharded: DTensor | None
    block: tuple[slice, ...] | None


class _Intent(NamedTuple):
    """What a rank tells the others before any of them writes."""

    target: Hashable  # Which copy of the version it writes.
    misfits: set[int]  # The parts of which its shard is not one block.
    version: int
    digest: bytes  # Of the header.


def publish(
    name: str,
    tensors: items.Tensors,
    *,
    version: int,
    device: torch.device | str | None = "cpu",
    dtype: torch.dtype | None = None,
    ttl: float = 600.0,
    timeout: float = 60.0,
    group: dist.ProcessGroup | None = None,
    namespace: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> None:
    """Copy tensors into the pool as the latest version of ``name``, for any process to ``fetch``.

    It waits for no reader. If it fails, it fails on every rank, and the version before stays.

    Args:
        tensors: Names and tensors, on any device. With DTensors, every rank of their meshes makes
            this call. An iterator's plain tensors are copied twice, so a mapping is quicker.
        version: Any whole number. The last one published is the latest, whatever its number.
        device: Whose pool holds it. The readers name the same one.
        dtype: What floating-point tensors are cast to.
        ttl: For how many seconds it can be fetched, whether or not this process lives.
        timeout: The longest of any one wait, in seconds: for the daemon, or for room.
        group: Ranks that all make this call and get one outcome, besides those of any DTensor.
        namespace: By default $COMMPOOL_NAMESPACE.
        dir: The daemon's directory. By default $COMMPOOL_DIR, then /run/commpool.
    """
    team, layout = Team(group), Layout()
    pairs: Iterable[object] = ()
    with team.attempt():
        pairs = items.items_of(tensors)
        if not isinstance(version, int) or not -(1 << 63) <= version < 1 << 63:
            raise commpool.InvalidArgument(f"a version is a 64-bit int, not {version!r:.80}")
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise commpool.InvalidArgument(f"dtype is a floating-point dtype, not {dtype!r:.80}")
    parts = _collect(pairs, dtype, layout, team)
    header = layout.header()
    copy = None
    with team.attempt():
        where = resolve_device(device)
        key = sessions.key_of(dir, "versions", namespace)
        session = sessions.get(key, timeout)
        _written.setdefault(session, set()).add((name, where))
        copy = _copy_key(key.directory, key.namespace, name, where)
    misfits = {i for i, part in enumerate(parts) if part.sharded is not None and part.block is None}
    said = team.gather(_Intent(copy, misfits, version, hashlib.sha256(header).digest()))
    if len({(each.version, each.digest) for each in said.values()}) > 1:
        raise _difference(team.gather((version, entries_of(header))))
    first = {each.target: rank for rank, each in reversed(said.items())}
    leaders = {rank: first[each.target] for rank, each in said.items()}
    leads = leaders[team.rank] == team.rank
    misfits = misfits.union(*(each.misfits for each in said.values()))

    with contextlib.ExitStack() as stack:
        lease_id = 0
        if leads:
            with team.attempt():
                size = len(header) + layout.size
                draft = session.draft(name, size, where, version=version, ttl=ttl, timeout=timeout)
                room = stack.enter_context(memory.Room(draft, where))
                text = torch.frombuffer(bytearray(header), dtype=torch.uint8)
                room.put(0, text, torch.uint8)
                lease_id = draft.lease_id
        lease_id = team.gather(lease_id)[leaders[team.rank]]
        if not leads:
            with team.attempt():
                draft = session.join_draft(name, lease_id, where, timeout=timeout)
                room = stack.enter_context(memory.Room(draft, where))
        writers = Writers(leaders)
        for index, part in enumerate(parts):
            # A rank that has failed still takes part in the gathers.
            with team.attempt():
                source, block, writes = part.local, None, leads
                if part.sharded is not None:
                    ranks = None if index in misfits else writers.of(part.sharded)
                    if ranks is None:
                        source = items.gathered(part.name, part.sharded)
                    else:
                        block, writes = part.block, team.rank in ranks
                if writes and not team.failed:
                    _write(room, len(header) + part.start, part, source, block)
        with team.attempt():
            if where.type == "cuda":
                torch.cuda.current_stream(where).synchronize()
        team.gather(None)
        if leads:
            with team.attempt():
                draft.publish(memory.current_stream(where))
        team.gather(None)


def unpublish(
    name: str,
    *,
    device: torch.device | str | None = "cpu",
    namespace: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> None:
    """Take the latest version of ``name`` away. What readers have fetched stays right."""
    where, key = resolve_device(device), sessions.key_of(dir, "versions", namespace)
    if (writer := sessions.cache.get(key)) and (names := _written.get(writer)):
        names.discard((name, where))
        if not names:
            sessions.cache.pop(key, None)
            _written.pop(writer, None)
            writer.close()
    with commpool.connect(dir, namespace=namespace) as session:
        session.unlink(name, where)


def _collect(
    pairs: Iterable[object], cast: torch.dtype | None, layout: Layout, team: Team
) -> list[_Part]:
    """Give each tensor its place. After a failure it goes on, to meet the other ranks."""
    parts = []
    snapshots: dict[Hashable, torch.Tensor] | None = None if isinstance(pairs, Collection) else {}
    with team.attempt():
        for item in pairs:
            team.meet(items.tensor_of(item))
            if team.may_stop:
                break
            if team.failed:
                continue
            with team.attempt():
                name, tensor, local = items.checked(item)
                dtype = cast if cast and local.is_floating_point() else local.dtype
                sharded = tensor if isinstance(tensor, DTensor) else None
                if snapshots is not None and sharded is None:
                    tensor = local = _snapshot(local, dtype, snapshots)
                start = layout.add(name, dtype, tensor.shape, items.identity(tensor, local))
                if start is not None:
                    block = None if sharded is None else block_of(sharded, local)
                    parts.append(_Part(name, start, dtype, local, sharded, block))
    return parts


def _snapshot(
    tensor: torch.Tensor, dtype: torch.dtype, earlier: dict[Hashable, torch.Tensor]
) -> torch.Tensor:
    """A copy on the host, since an iterator may free or overwrite what it has yielded."""
    copy = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    memory.copy(copy, tensor)
    same = earlier.setdefault(items.identity(tensor, tensor), copy)
    tied = same is not copy and torch.equal(memory.bits_of(same), memory.bits_of(copy))
    return same if tied else copy


def _write(
    room: memory.Room,
    start: int,
    part: _Part,
    source: torch.Tensor,
    block: tuple[slice, ...] | None,
) -> None:
    if source.numel() == 0:
        return
    try:
        if block is None or part.sharded is None:
            room.put(start, source, part.dtype)
        else:
            memory.copy(room.view(start, part.dtype, part.sharded.shape)[block], source)
    except NotImplementedError as error:
        raise items.refusal(part.name, f"torch cannot cast it to {part.dtype}: {error}") from None


def _copy_key(directory: str, namespace: str, name: str, device: torch.device) -> Hashable:
    """What is equal among ranks that write the same copy, in whichever containers they run."""
    node = Path("/proc/sys/kernel/random/boot_id").read_text()
    found = os.stat(directory)
    pool = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "host"
    return node, found.st_dev, found.st_ino, pool, namespace, str(name)


def _difference(said: dict[int, tuple[int, dict[str, dict[str, object]]]]) -> commpool.Error:
    (first, (version, entries)), *others = said.items()
    what = "the order of their tensors"
    for rank, (their_version, theirs) in others:
        if their_version != version:
            what = f"the version: {version} on rank {first}, and {their_version} on rank {rank}"
        elif names := entries.keys() ^ theirs.keys():
            what = f"{min(names)!r}, which only one of ranks {first} and {rank} has"
        elif name := next((name for name in entries if entries[name] != theirs[name]), None):
            what = f"{name!r}: {entries[name]} on rank {first}, and {theirs[name]} on rank {rank}"
    return commpool.RankMismatch(f"the ranks differ in {what}")
