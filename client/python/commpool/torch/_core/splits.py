"""Which of FSDP2's reductions go in pieces, in training and in a rehearsal alike."""

import itertools

import torch

from commpool.torch import _internals

# A smaller message would not fill a real link.
SMALLEST_PIECE = 32 << 20
# Two pieces are live at once. Two quarters in float32 fit where the unit was gathered in bfloat16.
_MOST_PIECES = 4
_ALIGNMENT = 128  # In elements, so that each rank's part of a piece suits NCCL's widest loads.


class Splits:
    """A reduction is split only if its flat input would make the pool larger than gathers do.

    The ranks of a process group must all split alike, so this goes by the shapes and settings of
    that group's units alone. ``units`` are in the order of the forward pass.
    """

    def __init__(self, units: list[_internals.fsdp.Unit], wanted: bool) -> None:
        self._units = units
        self._wanted = wanted
        self._rooms: dict[_internals.fsdp.Unit, int] = {}
        self._split: set[_internals.fsdp.Unit] = set()
        self._kept_flat: dict[_internals.fsdp.Unit, str] = {}

    def bounds(self, unit: _internals.fsdp.Unit, length: int, dtype: torch.dtype) -> list[int]:
        """Where the pieces begin and end in an output of this length. Empty if it stays flat."""
        bytes_each = unit.process_group.size() * dtype.itemsize
        blocks = length // _ALIGNMENT
        count = min(_MOST_PIECES, blocks // -(-SMALLEST_PIECE // (bytes_each * _ALIGNMENT)))
        if count < 2 or unit.process_group.size() == 1 or length * bytes_each <= self._room(unit):
            return []
        if why := self._obstacle(unit, dtype):
            self._kept_flat[unit] = why
            return []
        self._split.add(unit)
        return [*(blocks // count * _ALIGNMENT * piece for piece in range(count)), length]

    def describe(self) -> list[str]:
        lines = []
        if self._split:
            lines.append(f"in pieces for {len(self._split)} of {len(self._units)} units")
        for why in dict.fromkeys(self._kept_flat.values()):
            count = list(self._kept_flat.values()).count(why)
            lines.append(f"whole for {count} of the largest units: {why}")
        return lines

    def _obstacle(self, unit: _internals.fsdp.Unit, dtype: torch.dtype) -> str | None:
        if not self._wanted:
            return "split_reductions is off"
        if dtype not in _internals.fsdp.DIVIDED_BY_NCCL:
            return f"FSDP2 divides a whole input of {dtype} before it reduces it"
        return "the script has set an input function" if unit.has_own_input_fn else None

    def _room(self, unit: _internals.fsdp.Unit) -> int:
        """What the forward pass needs of the pool, less what is gathered during the reduction."""
        if unit not in self._rooms:
            peers = [each for each in self._units if each.process_group is unit.process_group]
            sizes = [peer.gathered_bytes for peer in peers]
            forward = max(map(sum, itertools.pairwise([0, *sizes])))
            again = [size * p.gathers_in_backward for size, p in zip(sizes, peers, strict=True)]
            for place, peer in enumerate(peers):
                self._rooms[peer] = forward - max(again[max(place - 2, 0) : place], default=0)
        return self._rooms[unit]
