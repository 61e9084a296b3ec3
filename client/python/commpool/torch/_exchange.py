"""Rank agreement through a process group's store."""

import zlib
from datetime import timedelta

import torch.distributed as dist

# How long ranks that are known to be there get to write or read a verdict.
_GRACE = 30.0


class StoreExchange:
    """A ``commpool.Exchange`` that costs the store a few operations for each rank.

    Every rank writes its vote. One rank, the first to see them all or to run out of time, writes
    the verdict for everyone to read, so that no rank can go on while another gives up.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        # The ranks open their pools in the same order, so this count is the same on all of them.
        number = store.add(f"commpool/opened/{rank}", 1)
        self._store = dist.PrefixStore(f"commpool/{number}", store)
        self._rank = rank
        self._size = size

    def __call__(self, round: int, mine: bytes, timeout: float) -> list[bytes | None]:
        store, verdict_key = self._store, f"{round}/verdict"
        store.set(f"{round}/{self._rank}", mine)  # type: ignore[arg-type]
        if self._rank == 0:
            self._wait(self._vote_keys(round), timeout)
        if self._rank == 0 or not self._wait([verdict_key], timeout):
            if store.add(f"{round}/judges", 1) == 1:
                store.set(verdict_key, self._judge(round, len(mine)))  # type: ignore[arg-type]
            else:
                store.wait([verdict_key], timedelta(seconds=_GRACE))
        verdict = zlib.decompress(store.get(verdict_key))
        came, votes = verdict[: self._size], verdict[self._size :]
        self._leave(round, came)
        width = len(mine)
        return [votes[r * width : (r + 1) * width] if came[r] else None for r in range(self._size)]

    def _vote_keys(self, round: int) -> list[str]:
        return [f"{round}/{rank}" for rank in range(self._size)]

    def _wait(self, keys: list[str], timeout: float) -> bool:
        try:
            self._store.wait(keys, timedelta(seconds=max(timeout, 0.001)))  # 0 would mean for ever.
        except RuntimeError:  # If the store itself is gone, the next call says so.
            return False
        return True

    def _judge(self, round: int, width: int) -> bytes:
        keys = self._vote_keys(round)
        all_came = self._store.check(keys)
        came = [all_came or self._store.check([key]) for key in keys]
        present = [key for key, here in zip(keys, came, strict=True) if here]
        votes = dict(zip(present, self._store.multi_get(present), strict=True))
        return zlib.compress(bytes(came) + b"".join(votes.get(key, bytes(width)) for key in keys))

    def _leave(self, round: int, came: bytes) -> None:
        """Hold rank 0, whose process may be the store's server, until the others have read."""
        store = self._store
        if not came[self._rank]:
            return
        if all(came):  # Otherwise the keys stay, so that a late rank learns that it was late.
            store.delete_key(f"{round}/{self._rank}")
        if store.add(f"{round}/readers", 1) == sum(came):
            store.set(f"{round}/read", "")
        if self._rank == 0 and self._wait([f"{round}/read"], _GRACE) and all(came):
            for key in ("verdict", "judges", "readers", "read"):
                store.delete_key(f"{round}/{key}")
