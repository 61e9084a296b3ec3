"""Claims: room in a pool for memory that is allocated elsewhere."""

from typing import Self

from commpool import _native
from commpool._errors import FailedPrecondition
from commpool._sizes import Size, to_bytes


class Claim:
    """Made by ``Session.claim`` or ``Group.claim``. Held until it is released, even if dropped."""

    def __init__(self, handle: "_native.ClaimHandle", size: Size, device: str) -> None:
        self._handle = handle
        HELD[self] = device, to_bytes(size)

    @property
    def revoked(self) -> bool:
        """Whether an operator has asked for the room back."""
        try:
            return _native.claim_revoked(self._handle)
        except FailedPrecondition:
            if self in HELD:  # It is a forked parent's.
                raise
            return False

    def resize(self, size: Size, timeout: float | None = None) -> None:
        """Hold ``size`` bytes from now on.

        Growing waits up to ``timeout`` seconds for the difference, and if it raises the claim is as
        it was. Shrinking never waits: free the memory first.
        """
        _native.claim_resize(self._handle, size, timeout or 0.0)
        if held := HELD.get(self):
            HELD[self] = held[0], to_bytes(size)

    def release(self) -> None:
        """Give the room back, once the memory it stood for is free. Twice does nothing."""
        HELD.pop(self, None)
        _native.close(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


# The claims and turns that hold room, with its device and size. The memory that such room stands
# for does not go when a variable does, so neither may the room.
HELD: dict[object, tuple[str, int]] = {}
