"""A region's memory as torch sees it: the ways in, and what a switch needs of torch."""

import weakref
from collections.abc import Sequence

import torch

import commpool
from commpool import _native
from commpool._wrapper import handle_of
from commpool.torch._core.dlpack import dlpack_type
from commpool.torch._core.full import raise_as_torch_would
from commpool.torch._internals import groups, memory
from commpool.torch._turns.blocks import Blocks
from commpool.torch._turns.guard import Guard, exported

_homes: list[weakref.ref["Home"]] = []  # Not a WeakSet, which is slow to walk.


class Home:
    def __init__(self, name: str, region: commpool.Region, device: torch.device) -> None:
        self.name = name
        self.region = region
        self.device = device
        self.on_gpu = device.type == "cuda"
        stats = region.stats()
        self.chunk_bytes = stats.chunk_bytes
        self.addresses = range(stats.base, stats.base + stats.address_bytes)
        self.guard = Guard(name, self.addresses)
        self.blocks = Blocks(region, device)
        self._where = handle_of(region), str(device)
        self._current_stream = groups.current_stream_getter(device) if self.on_gpu else None
        _homes[:] = [*(home for home in _homes if home()), weakref.ref(self)]

    def is_capturing(self) -> bool:
        return self.on_gpu and torch.cuda.is_current_stream_capturing()

    def empty(
        self,
        shape: tuple[int | Sequence[int], ...],
        dtype: torch.dtype,
        timeout: float,
        guarded: bool = True,
    ) -> torch.Tensor:
        try:
            capsule = _native.region_tensor(
                *self._where, shape, dlpack_type(dtype), self._current_stream, timeout
            )
        except commpool.OutOfMemory as error:
            raise_as_torch_would(error, self.device)
        if capsule is None:
            return torch.empty(*shape, dtype=dtype, device=self.device)  # type: ignore[arg-type]
        tensor = groups.from_dlpack(capsule)
        if guarded:
            self.guard.add(tensor.untyped_storage())
        return tensor

    def new_storage(self, size: int, timeout: float) -> torch.UntypedStorage:
        return self.empty((size,), torch.uint8, timeout).untyped_storage()

    def reallocate(self, storages: list[torch.UntypedStorage]) -> None:
        """How torch 2.11 moves them in: a resize allocates anew, and copies."""
        if not self.on_gpu:
            raise commpool.Unsupported(
                f"torch {torch.__version__} cannot move a host tensor's storage: upgrade it, or "
                "make the tensors with empty()"
            )
        self.blocks.enter(may_compute=False)
        try:
            with torch.cuda.device(self.device):
                for storage in storages:
                    storage.resize_(storage.nbytes())
        finally:
            self.blocks.exit()


def owner_of(storage: torch.UntypedStorage) -> Home | None:
    address = memory.address_of(storage)
    for home in _homes:
        if (each := home()) and (
            storage in each.guard if address is None else address in each.addresses
        ):
            return each
    return None


def _check_export(storage: torch.UntypedStorage) -> None:
    if owner := owner_of(storage):
        raise commpool.Unsupported(
            f"CUDA IPC cannot share a tensor of region {owner.name}: send a clone of it, or use "
            "commpool.torch.send or publish"
        )
    exported.add(storage)


memory.before_cuda_ipc(_check_export)
