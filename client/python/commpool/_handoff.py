"""Hand-offs: any amount of data, from one process to others, through two reused buckets."""

from typing import Self, TypeVar

from commpool import _native
from commpool._native import Buffer
from commpool._sizes import Size
from commpool._wrapper import Wrapper

_Handle = TypeVar("_Handle", "_native.SenderHandle", "_native.ReceiverHandle")


class _Side(Wrapper[_Handle]):
    def close(self) -> None:
        """Let go. Before the end, that is an error on the other side. Any thread may call it."""
        _native.close(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sender(_Side["_native.SenderHandle"]):
    """Made by ``Session.send``, for one thread at a time. A ``stream`` is a raw handle."""

    def __init__(self, handle: "_native.SenderHandle", device: str) -> None:
        super().__init__(handle, device)
        self.bucket_bytes = _native.sender_bucket_bytes(handle)
        """The most that a parcel can hold."""
        self.note_format = _native.sender_note_format(handle)
        """The lowest that a reader gave to ``Session.receive``."""

    def next(self, least: Size, *, stream: int = 0) -> Buffer:
        """Wait for a free buffer of at least ``least`` bytes, to be filled on ``stream``."""
        return _native.sender_next(self._handle, self._device, least, stream)

    def post(self, room: Buffer, size: Size, note: bytes = b"", *, stream: int = 0) -> None:
        """Hand the first ``size`` bytes of ``room`` to every reader, and release it.

        ``room`` is the buffer that ``next`` returned last. This waits for its streams first.
        The note, of at most 60 KiB, says what is in it.
        """
        _native.sender_post(self._handle, room, size, note, stream)
        room.release()

    def finish(self) -> None:
        """Say that there is no more, and wait until every reader has reached the end."""
        _native.sender_finish(self._handle)


class Receiver(_Side["_native.ReceiverHandle"]):
    """Made by ``Session.receive``, for one thread at a time. It yields each parcel and its note.

    A parcel stays right until it is released, and its bucket is not reused before that.
    """

    def next(self, *, stream: int = 0) -> tuple[Buffer, bytes] | None:
        """Wait for a parcel, to be read on ``stream``. Return None once the sender has finished."""
        return _native.receiver_next(self._handle, self._device, stream)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Buffer, bytes]:
        if (parcel := self.next()) is None:
            raise StopIteration
        return parcel
