from collections.abc import Callable, Sequence
from typing import Self, final

version: str

@final
class Buffer:
    """A range of a slab. ``memoryview(buffer)`` shows host memory; DLPack shows either kind.

    A view holds the memory: a release takes effect when the last view dies.
    """

    @property
    def size(self) -> int: ...
    @property
    def slab(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def released(self) -> bool: ...
    def release(self, stream: int | None = None) -> None: ...
    def record_stream(self, stream: int, /) -> None: ...
    def __len__(self) -> int: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...

@final
class Group:
    def add_communicator(self, communicator: int, name: str, /) -> None: ...
    def reserve(self, size: int, timeout: float, /) -> None: ...
    def acquire(self, owner: object, size: int, stream: int, timeout: float, /) -> Buffer: ...
    def mark_step(self) -> None: ...
    def trim(self) -> None: ...
    def unpin(self, stream: int, /) -> None: ...
    def allocator(self) -> tuple[int, int]:
        """The addresses of the functions of a commpool_allocator."""

    def close(self) -> None: ...
    def abandon(self) -> None: ...
    def stats(self) -> dict[str, int]: ...
    def plan(self) -> bytes:
        """The commpool_plan_entry structs."""

    def export_tensor(
        self,
        shape: tuple[int | Sequence[int], ...],
        dlpack_type: int,
        current_stream: Callable[[], int] | None,
        timeout: float,
        /,
    ) -> object | None:
        """A DLPack capsule that owns a new buffer, or None if the shape has no elements."""

    def export_alias(self, address: int, length: int, dlpack_type: int, /) -> object:
        """A DLPack capsule that owns nothing."""

    def record_tensor_stream(self, address: int, stream: int, /) -> bool:
        """Return False if no GPU tensor from export_tensor begins at the address."""

def connect(directory: bytes = ..., /) -> object: ...
def open_group(
    session: object,
    name: str,
    device: str,
    job: str,
    rank: int,
    size: int,
    registration: int,
    check: bool,
    poison: bool,
    exchange: Callable[[int, bytes, float], Sequence[bytes | None]] | None,
    exchange_communicator: int,
    timeout: float,
    /,
) -> Group: ...
def open_dry_run(granularity: int, /) -> Group: ...
def dlpack_type(capsule: object, /) -> int: ...
def note_exit() -> None: ...
