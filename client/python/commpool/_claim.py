"""Claims: room in a pool for memory that is allocated elsewhere."""

from typing import Self

from commpool import _native


class Claim:
    """Made by ``Session.claim`` or ``Group.claim``. Held until it is released, even if dropped."""

    def __init__(self, handle: object) -> None:
        self._handle = handle
        _CLAIMS.add(self)

    @property
    def revoked(self) -> bool:
        """Whether an operator has asked for the room back."""
        return self._handle is not None and _native.claim_revoked(self._handle)

    def release(self) -> None:
        """Give the room back, once the memory it stood for is free. Twice does nothing."""
        self._handle = None
        _CLAIMS.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


# The memory that a claim stands for does not go when a variable does, so neither may the claim.
_CLAIMS: set[Claim] = set()
