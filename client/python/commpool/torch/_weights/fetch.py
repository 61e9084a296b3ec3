"""Reads a version of the weights where it lies."""

import os
from collections.abc import Iterator, Mapping

import torch

import commpool
from commpool.torch._core.device import resolve_device
from commpool.torch._weights import memory
from commpool.torch._weights.version import tensors_in


class Weights(Mapping[str, torch.Tensor]):
    """The tensors of one version, which are the published memory. Made by ``fetch``.

    A tensor stays right for as long as it is kept, and keeps the whole version in the pool. A
    write to it changes only this process's copy on the host, and is a fault on a GPU.
    """

    def __init__(self, version: int, tensors: dict[str, torch.Tensor]) -> None:
        self.version = version
        """The number that it was published with."""
        self._tensors: dict[str, torch.Tensor] | None = tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._open()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._open()))  # The dict's own iterator would keep the tensors.

    def __len__(self) -> int:
        return len(self._open())

    def __repr__(self) -> str:
        state = "closed" if self._tensors is None else f"{len(self._tensors)} tensors"
        return f"<commpool.torch.Weights: version {self.version}, {state}>"

    def __enter__(self) -> "Weights":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the version. Tensors that you still have stay valid."""
        self._tensors = None

    def _open(self) -> dict[str, torch.Tensor]:
        if self._tensors is None:
            raise commpool.FailedPrecondition(f"version {self.version} is closed: fetch it again")
        return self._tensors


def fetch(
    name: str,
    *,
    newer_than: int | None = None,
    device: torch.device | str | None = "cpu",
    timeout: float = 60.0,
    namespace: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> Weights:
    """Return the version of ``name`` that was published last. It copies nothing.

    Args:
        newer_than: Wait until the latest version has a higher number than this.
        device: Whose pool it was published in.
        timeout: How long to wait for the daemon, and then for a version, in seconds.
        namespace: By default $COMMPOOL_NAMESPACE.
        dir: The daemon's directory. By default $COMMPOOL_DIR, then /run/commpool.
    """
    if not (newer_than is None or (isinstance(newer_than, int) and newer_than.bit_length() < 64)):
        raise commpool.InvalidArgument(f"newer_than is a 64-bit int, not {newer_than!r:.80}")
    where = resolve_device(device)
    with commpool.connect(dir, timeout=timeout, namespace=namespace) as session:
        buffer = session.fetch(name, where, newer_than=newer_than, timeout=timeout)
        return Weights(buffer.version, tensors_in(memory.lend(buffer, where), name))
