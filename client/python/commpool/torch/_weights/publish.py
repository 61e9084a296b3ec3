"""Writes a version of the weights, from one process or from every rank of a sharded model."""

import contextlib
import hashlib
import os
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import commpool
from commpool.torch._core import sessions
from commpool.torch._core.device import resolve_device
from commpool.torch._weights import items, memory
from commpool.torch._weights.casts import KeepDtype, cast_of
from commpool.torch._weights.contents import Contents, Part
from commpool.torch._weights.shards import Writers
from commpool.torch._weights.spool import Forecast, Spool
from commpool.torch._weights.team import Team

# A writer's session outlives the call. It holds the latest version, and gives it back to a daemon
# that restarts. It keeps its mappings, through which the next version is written several times as
# fast. With each are the names and devices that it has written, and if it wrote the header, the
# sizes of that and of the whole.
_written: dict[commpool.Session, dict[Hashable, tuple[int, int] | None]] = {}


class _Intent(NamedTuple):
    """What a rank tells the others before any of them writes."""

    target: Hashable  # Which copy of the version it writes.
    misfits: set[int]  # The parts of which its shard is not one block.
    rewritten: set[int]  # As in Contents.
    spools: bool  # Whether its spool takes room in the pool.
    version: int
    digest: bytes  # Of its entries.


def publish(
    name: str,
    tensors: items.Tensors,
    *,
    version: int,
    device: torch.device | str | None = "cpu",
    dtype: torch.dtype | None = None,
    keep_dtype: KeepDtype = None,
    ttl: float | None = None,
    timeout: float = 60.0,
    group: dist.ProcessGroup | None = None,
    namespace: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> None:
    """Copy tensors into the pool as the latest version of ``name``, for any process to ``fetch``.

    It waits for no reader. If it fails, it fails on every rank, and the version before stays.

    Args:
        tensors: Names and tensors, on any device. With DTensors, every rank of their meshes makes
            this call. An iterator's tensors are stored as they were when it yielded them.
        version: Any whole number. The last one published is the latest, whatever its number.
        device: Whose pool holds it. The readers name the same one.
        dtype: What floating-point tensors are cast to, on their own device. FP8 is never cast.
        keep_dtype: The names that ``dtype`` does not apply to, or a predicate on the name.
        ttl: For how many seconds after this process's end any process can fetch it. By default
            it stays for 600 s, and only for processes that were already running.
        timeout: The longest of any one wait, in seconds: for the daemon, or for room.
        group: Ranks that all make this call and get one outcome, besides those of any DTensor.
        namespace: By default $COMMPOOL_NAMESPACE.
        dir: The daemon's directory. By default $COMMPOOL_DIR, then /run/commpool.
    """
    team = Team(group)
    pairs: Iterable[object] = ()
    target, spool, cast = None, None, cast_of(None, None)
    with team.attempt():
        pairs = items.items_of(tensors)
        if not isinstance(version, int) or not -(1 << 63) <= version < 1 << 63:
            raise commpool.InvalidArgument(f"a version is a 64-bit int, not {version!r:.80}")
        cast, where = cast_of(dtype, keep_dtype), resolve_device(device)
        key = sessions.key_of(dir, "versions", namespace)
        session = sessions.get(key, timeout)
        sizes = _written.setdefault(session, {})
        last = sizes.setdefault((name, where), None)
        target = _copy_key(key.directory, key.namespace, name, where)
    may_lead = _leaders(Team(group).gather(target))[team.rank] == team.rank

    with contextlib.ExitStack() as stack:

        def draft(size: int, timeout: float) -> memory.Room:
            buffer = session.draft(name, size, where, version=version, ttl=ttl, timeout=timeout)
            return stack.enter_context(memory.Room(buffer, where))

        if not team.failed and not isinstance(pairs, Collection):
            spool = stack.enter_context(Spool(session, where, team.rank))
            if may_lead and last:
                sizes[name, where] = None  # If that much room cannot be had, a retry asks anew.
                with team.attempt(), contextlib.suppress(commpool.OutOfMemory):
                    spool.forecast = Forecast(draft(last[1], timeout), last[0])
        contents = Contents(cast, spool, may_lead)
        contents.collect(pairs, team)
        said = _agree(team, contents, target, version, spools=bool(spool and spool.in_pool))
        leaders = _leaders({rank: each.target for rank, each in said.items()})
        leads = leaders[team.rank] == team.rank
        layout, parts = contents.lay_out(set().union(*(each.rewritten for each in said.values())))
        header = layout.header()
        size = len(header) + layout.size

        room, in_place = None, set[int]()
        starts = [(part.data, part.start) for part in parts.values() if isinstance(part.data, int)]
        if leads and spool and spool.came_true(len(header), size, starts):
            room, in_place = spool.take_forecast()
        if any(each.spools for each in said.values()):
            if leads and room is None:
                with team.attempt(), contextlib.suppress(commpool.Error):
                    room = draft(size, 0)
            # The version must not wait for the room that its own tensors are waiting in.
            if any(team.gather(leads and room is None).values()) and spool:
                with team.attempt():
                    spool.leave_the_pool()
        lease_id = 0
        if leads:
            with team.attempt():
                room = room or draft(size, timeout)
                room.put(0, torch.frombuffer(bytearray(header), dtype=torch.uint8), torch.uint8)
                lease_id = room.buffer.lease_id
        lease_id = team.gather(lease_id)[leaders[team.rank]]
        if not leads:
            with team.attempt():
                joined = session.join_draft(name, lease_id, where, timeout=timeout)
                room = stack.enter_context(memory.Room(joined, where))

        writers = Writers(leaders)
        misfits = set[int]().union(*(each.misfits for each in said.values()))
        for index, part in parts.items():
            # A rank that has failed still takes part in the gathers.
            with team.attempt():
                whole, writes = None, leads
                if part.sharding is None:
                    writes &= not (isinstance(part.data, int) and part.data in in_place)
                elif index in misfits or (ranks := writers.of(part.sharding)) is None:
                    whole = part.sharding.gather(contents.data_of(part), part.dtype)
                else:
                    writes = team.rank in ranks
                if writes and room and not team.failed:
                    _write(room, len(header) + part.start, part, contents, whole)
        with team.attempt():
            if room:
                room.finish()
        team.gather(None)
        if leads and room:
            with team.attempt():
                room.buffer.publish(memory.current_stream(where))
                sizes[name, where] = len(header), size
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
        names.pop((name, where), None)
        if not names:
            sessions.cache.pop(key, None)
            _written.pop(writer, None)
            writer.close()
    with commpool.connect(dir, namespace=namespace) as session:
        session.unlink(name, where)


def _leaders(targets: dict[int, Hashable]) -> dict[int, int]:
    """For each rank, the first of those that write the same copy."""
    first = {target: rank for rank, target in reversed(targets.items())}
    return {rank: first[target] for rank, target in targets.items()}


def _agree(
    team: Team, contents: Contents, target: Hashable, version: int, spools: bool
) -> dict[int, _Intent]:
    parts, entries = contents.parts, contents.entries()
    misfits = {i for i, part in enumerate(parts) if part.sharding and part.block is None}
    digest = hashlib.sha256(ascii(entries).encode()).digest()
    said = team.gather(_Intent(target, misfits, contents.rewritten, spools, version, digest))
    if len({(each.version, each.digest) for each in said.values()}) > 1:
        described = {
            name: f"{dtype} of shape {[*shape]}"
            + ("" if twin is None else f", tied to {parts[twin].name!r}")
            for name, dtype, shape, twin in entries
        }
        raise _difference(team.gather((version, described)))
    return said


def _write(
    room: memory.Room, start: int, part: Part, contents: Contents, gathered: torch.Tensor | None
) -> None:
    source = contents.data_of(part) if gathered is None else gathered
    if source.numel() == 0:
        return
    with items.casting(part.name, part.dtype):
        if part.block is None or gathered is not None:
            room.put(start, source, part.dtype)
        else:
            room.write(room.view(start, part.dtype, part.shape)[part.block], source)


def _copy_key(directory: str, namespace: str, name: str, device: torch.device) -> Hashable:
    """What is equal among ranks that write the same copy, in whichever containers they run."""
    node = Path("/proc/sys/kernel/random/boot_id").read_text()
    found = os.stat(directory)
    pool = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "host"
    return node, found.st_dev, found.st_ino, pool, namespace, str(name)


def _difference(said: dict[int, tuple[int, dict[str, str]]]) -> commpool.Error:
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
