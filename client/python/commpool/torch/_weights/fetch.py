"""Reads a version of the weights where it lies."""

import contextlib
import os
from collections.abc import Iterator, Mapping

import torch

import commpool
from commpool.torch._core import sessions
from commpool.torch._core.device import resolve_device
from commpool.torch._weights import memory
from commpool.torch._weights.version import Index

# The session of a reader that pins outlives the call. It keeps the pins for later versions.
_pinning: set[commpool.Session] = set()


class Weights(Mapping[str, torch.Tensor]):
    """The tensors of one version, which are the published memory. Made by ``fetch``.

    A tensor stays right for as long as it is kept, and keeps the whole version in the pool. A
    write to it is a fault on a GPU. On the host it changes only this process's copy.
    """

    def __init__(self, buffer: commpool.Buffer, name: str, device: torch.device, pin: bool) -> None:
        self.version = buffer.version
        """The number that it was published with."""
        self._stamp = buffer.stamp
        # A reader that wants only the number or the names pins nothing.
        self._to_pin = (buffer, f"cuda:{torch.cuda.current_device()}") if pin else None
        self._index: Index | None = Index(memory.lend(buffer, device, pin), name)

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self._open().tensor(name)
        if to_pin := self._to_pin:
            to_pin[0].pin(to_pin[1])
            self._to_pin = None
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._open().entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._open().entries)

    def __len__(self) -> int:
        return len(self._open().entries)

    def __repr__(self) -> str:
        state = "closed" if self._index is None else f"{len(self)} tensors"
        return f"<commpool.torch.Weights: version {self.version}, {state}>"

    def __enter__(self) -> "Weights":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the version. Tensors that you still have stay valid."""
        self._index = self._to_pin = None

    def _open(self) -> Index:
        if self._index is None:
            raise commpool.FailedPrecondition(f"version {self.version} is closed: fetch it again")
        return self._index


def index_of(weights: Weights) -> Index:
    return weights._open()


def fetch(
    name: str,
    *,
    after: Weights | None = None,
    newer_than: int | None = None,
    device: torch.device | str | None = "cpu",
    pin: bool | None = None,
    timeout: float = 60.0,
    namespace: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> Weights:
    """Return the version of ``name`` that was published last. It copies nothing.

    Args:
        after: Wait until another version than this is published, whatever its number. It may have
            been closed.
        newer_than: Wait until the latest version has a higher number than this.
        device: Whose pool it was published in.
        pin: Pin a version on the host, so that a GPU copies it at full speed. By default,
            whether this process has begun to use CUDA.
        timeout: How long to wait for the daemon, and then for a version, in seconds.
        namespace: By default $COMMPOOL_NAMESPACE.
        dir: The daemon's directory. By default $COMMPOOL_DIR, then /run/commpool.
    """
    if not (newer_than is None or (isinstance(newer_than, int) and newer_than.bit_length() < 64)):
        raise commpool.InvalidArgument(f"newer_than is a 64-bit int, not {newer_than!r:.80}")
    if not isinstance(after, Weights | None):
        raise commpool.InvalidArgument(
            f"after is what an earlier fetch returned, not {after!r:.80}"
        )
    where = resolve_device(device)
    pin = where.type == "cpu" and (torch.cuda.is_initialized() if pin is None else pin)
    if pin and not torch.cuda.is_available():
        raise commpool.InvalidArgument("cannot pin a version: this process has no GPU")
    with contextlib.ExitStack() as stack:
        if pin:
            session = sessions.get(sessions.key_of(dir, "pinned versions", namespace), timeout)
            _pinning.add(session)
        else:
            session = commpool.connect(dir, timeout=timeout, namespace=namespace)
            stack.enter_context(session)
        stamp = None if after is None else after._stamp
        buffer = session.fetch(
            name, where, newer_than=newer_than, after=stamp, pinnable=pin, timeout=timeout
        )
        return Weights(buffer, name, where, pin)
