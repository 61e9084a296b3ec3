"""Rank agreement through a process group's store."""

import itertools
import struct
import zlib
from datetime import timedelta
from typing import Any

# How long ranks that are known to be there get to write or read a verdict.
_GRACE = 30.0
# The verdict of a meeting that some rank has left behind. No encoded verdict is this short.
_VOID = b"void"
_RUN = struct.Struct("<I?")  # How many ranks in a row, and whether they came. Their vote follows.

Votes = list[bytes | None]


def _encode(votes: Votes) -> bytes:
    """Every rank reads this, so its size must follow how much they differ, not their number."""
    runs = (
        _RUN.pack(len(list(run)), vote is not None) + (vote or b"")
        for vote, run in itertools.groupby(votes)
    )
    return zlib.compress(b"".join(runs))


def _decode(verdict: bytes, width: int) -> tuple[Votes, int]:
    """Return the votes, and how many ranks came."""
    runs, at = zlib.decompress(verdict), 0
    votes: Votes = []
    present = 0
    while at < len(runs):
        length, came = _RUN.unpack_from(runs, at)
        at += _RUN.size + came * width
        votes += [runs[at - width : at] if came else None] * length
        present += came * length
    return votes, present


class StoreExchange:
    """A ``commpool.Exchange`` that costs the store a few small operations for each rank.

    Every rank appends its vote to one key. One rank, the last to come or the first to run out of
    time, writes the verdict for everyone to read, so that no rank can go on while another gives up.
    """

    # `store` is a torch.distributed.Store, whose declared type lacks `append` and refuses bytes.
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._opening = 0  # Which of the pools that have been opened on this store.

    def __call__(self, round: int, mine: bytes, timeout: float) -> Votes:
        if round == 0:
            return self._open(mine, timeout)
        return self._leave(round, *_decode(self._meet(round, mine, timeout), len(mine)))

    def _open(self, mine: bytes, timeout: float) -> Votes:
        """Find the number under which the other ranks are opening, and run round 0 there.

        Each rank counts its openings in the store. But torchrun keeps its store across a restart,
        and a rank that died before it opened is then behind, among the votes of dead processes.
        So a rank voids the opening before its own, which moves on whoever waits there. And round
        0 follows a greeting that needs every rank, so none of its votes is older than any of them.
        """
        too_late = None
        while True:
            self._opening = self._store.add(f"commpool/opened/{self._rank}", 1)
            for meeting in ("greeting", 0):
                self._decide(f"commpool/{self._opening - 1}/{meeting}/verdict", _VOID)
            if (verdict := self._meet("greeting", b"", timeout)) == _VOID:
                continue
            greetings, present = _decode(verdict, 0)
            if present == self._size:
                if (verdict := self._meet(0, mine, timeout)) != _VOID:
                    return self._leave(0, *_decode(verdict, len(mine)))
                continue
            # An exchange that lacks a rank fails, and nothing reads the votes of the rest.
            votes = [None if greeting is None else mine for greeting in greetings]
            if votes[self._rank] is None:
                too_late = votes  # Or those who gave up have been restarted, and are on their way.
                continue
            self._leave("greeting", votes, present)
            return too_late if too_late and present == 1 else votes

    def _key(self, meeting: int | str, name: str) -> str:
        return f"commpool/{self._opening}/{meeting}/{name}"

    def _meet(self, meeting: int | str, mine: bytes, timeout: float) -> bytes:
        """Vote, and return the verdict."""
        store, votes, verdict = self._store, *(self._key(meeting, k) for k in ("votes", "verdict"))
        store.append(votes, struct.pack("<I", self._rank) + mine)
        last = store.add(self._key(meeting, "voters"), 1) == self._size
        if not last and self._wait(verdict, timeout):
            return bytes(store.get(verdict))
        # Only one rank reads all the votes, unless it dies before it has judged.
        if store.add(self._key(meeting, "judges"), 1) > 1 and self._wait(verdict, _GRACE):
            return bytes(store.get(verdict))
        cast = dict(struct.iter_unpack(f"<I{len(mine)}s", store.get(votes)))
        return self._decide(verdict, _encode(list(map(cast.get, range(self._size)))))

    def _decide(self, key: str, verdict: bytes) -> bytes:
        """Write a verdict unless there is one. Return the one that stands."""
        return bytes(self._store.compare_set(key, "", verdict))

    def _wait(self, key: str, timeout: float) -> bool:
        try:
            self._store.wait([key], timedelta(seconds=max(timeout, 0.001)))  # 0 means for ever.
        except RuntimeError:  # If the store itself is gone, the next call says so.
            return False
        return True

    def _leave(self, meeting: int | str, votes: Votes, present: int) -> Votes:
        """Hold rank 0, whose process may be the store's server, until the others have read."""
        store, read = self._store, self._key(meeting, "read")
        if votes[self._rank] is None:
            return votes
        if store.add(self._key(meeting, "readers"), 1) == present:
            store.set(read, "")
        # If a rank was missing the keys stay, so that it learns that it was late.
        if self._rank == 0 and self._wait(read, _GRACE) and present == self._size:
            for name in ("votes", "voters", "judges", "verdict", "readers", "read"):
                store.delete_key(self._key(meeting, name))
        return votes
