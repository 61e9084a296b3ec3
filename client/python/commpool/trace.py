"""Traces: the order in which a training run acquires and releases its communication buffers.

A trace is a CSV file with a row for each event:

    op,id,bytes,kind,group,stream
    alloc,0,1050673152,ag_out,dp8,all_gather_copy_in
    free,0,1050673152,ag_out,dp8,default
    step,0,0,,,
"""

from __future__ import annotations

import csv
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

__all__ = ["Event", "Trace"]

_REQUIRED = ("op", "id", "bytes")
_KINDS = ("ag_out", "rs_in", "rs_out")


class Event(NamedTuple):
    """One row of a trace. A `step` ends a training step, and has no other fields."""

    op: str
    """`alloc`, `free` or `step`."""
    id: int = 0
    bytes: int = 0
    kind: str = ""
    """`ag_out`, `rs_in` or `rs_out`: all-gather output, reduce-scatter input or output."""
    group: str = ""
    """The process group of the buffer's collective."""
    stream: str = ""
    """The stream that was current at the call."""


class _Buffer(Protocol):
    def release(self) -> None: ...


class _Group(Protocol):
    def acquire(self, size: int, /) -> _Buffer: ...
    def mark_step(self) -> None: ...


@dataclass(frozen=True)
class Trace:
    """Events in the order in which they happened."""

    events: tuple[Event, ...]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Trace:
        """Reads a CSV file. Raises ValueError, naming the file and line, if it is no trace.

        Columns may come in any order and others are ignored. Only `op`, `id` and `bytes` are
        needed, and a `free` needs only its `id`.
        """
        with open(path, newline="", encoding="utf-8-sig") as file:
            reader = csv.reader(file, skipinitialspace=True)
            try:
                return cls(tuple(_parse(reader)))
            except UnicodeDecodeError as error:
                raise ValueError(f"{os.fspath(path)}: not UTF-8 text: {error.reason}") from None
            except (ValueError, csv.Error) as error:
                raise ValueError(f"{os.fspath(path)}:{max(reader.line_num, 1)}: {error}") from None

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes a CSV file that `read` turns into an equal trace."""
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows([Event._fields, *self.events])

    def pooled(self) -> Iterator[Event]:
        """The events that a pool sees. A reduce-scatter output becomes a gradient and stays out."""
        return (event for event in self.events if event.kind != "rs_out")

    @property
    def peak_live_bytes(self) -> int:
        """The most bytes that the pooled buffers hold at one time."""
        live = peak = 0
        for event in self.pooled():
            live += event.bytes if event.op == "alloc" else -event.bytes
            peak = max(peak, live)
        return peak

    def replay(self, group: _Group) -> None:
        """Makes the pooled events' calls on a `commpool.Group`, which may be a dry run.

        Buffers that the trace leaves live are released at its end.
        """
        for _ in self.replay_steps(group):
            pass

    def replay_steps(self, group: _Group) -> Iterator[int]:
        """Like `replay`, but pauses after each step and yields how many are done."""
        live: dict[int, _Buffer] = {}
        steps = 0
        try:
            for event in self.pooled():
                if event.op == "step":
                    group.mark_step()
                    steps += 1
                    yield steps
                elif event.bytes == 0:
                    continue  # An empty tensor takes no buffer.
                elif event.op == "alloc":
                    live[event.id] = group.acquire(event.bytes)
                else:
                    live.pop(event.id).release()
        finally:
            for buffer in live.values():
                buffer.release()


def _parse(lines: Iterable[list[str]]) -> Iterator[Event]:
    stripped = ([cell.strip() for cell in line] for line in lines)
    rows = (row for row in stripped if any(row))
    header = [name.lower() for name in next(rows, [])]
    if missing := [name for name in _REQUIRED if name not in header]:
        raise ValueError(
            f"the header lacks {', '.join(missing)}; expected {','.join(Event._fields)}"
        )
    live: dict[int, Event] = {}
    for row in rows:
        cells = dict.fromkeys(Event._fields, "") | dict(zip(header, row, strict=False))
        yield Event("step") if cells["op"] == "step" else _event(cells, live)


def _event(row: Mapping[str, str], live: dict[int, Event]) -> Event:
    if row["op"] not in ("alloc", "free"):
        raise ValueError(f"op is {row['op']!r}; expected alloc, free or step")
    buffer = _number(row, "id")
    if row["op"] == "free":
        if (alloc := live.pop(buffer, None)) is None:
            raise ValueError(f"buffer {buffer} is freed but is not live")
        if row["bytes"] and _number(row, "bytes") != alloc.bytes:
            raise ValueError(f"buffer {buffer} has {alloc.bytes} bytes, not {row['bytes']}")
        return alloc._replace(op="free", stream=row["stream"])
    if buffer in live:
        raise ValueError(f"buffer {buffer} is already live")
    if row["kind"] and row["kind"] not in _KINDS:
        raise ValueError(f"kind is {row['kind']!r}; expected one of {', '.join(_KINDS)}")
    size = _number(row, "bytes")
    live[buffer] = Event("alloc", buffer, size, row["kind"], row["group"], row["stream"])
    return live[buffer]


def _number(row: Mapping[str, str], column: str) -> int:
    if not row[column].isdecimal():
        raise ValueError(f"{column} is {row[column]!r}; expected a whole number")
    return int(row[column])
