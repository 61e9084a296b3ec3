"""What happens when a GPU has no room."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import torch

import commpool


class CudaOutOfMemory(commpool.OutOfMemory, torch.OutOfMemoryError):
    """What is raised for a GPU, so that code which catches torch's own error catches it too."""


def empty_cache() -> None:
    """As torch does before it gives up on an allocation of its own."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()


@contextlib.contextmanager
def as_torch_would(device: torch.device) -> Iterator[None]:
    """Searches for a batch size go by the error's class, or by its first words."""
    try:
        yield
    except commpool.OutOfMemory as error:
        raise_as_torch_would(error, device)


def raise_as_torch_would(error: commpool.OutOfMemory, device: torch.device) -> NoReturn:
    if device.type != "cuda":
        raise error
    raise CudaOutOfMemory(f"CUDA out of memory. {error}") from None
