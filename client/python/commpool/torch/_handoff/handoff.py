"""Streams named tensors from one process to others on the same device."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import commpool
from commpool.torch._core.device import resolve_device
from commpool.torch._handoff.parcels import MAX_NAME_LENGTH, Packer, Unpacker, current_stream


def send(
    name: str,
    tensors: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    *,
    device: torch.device | str | None = "cpu",
    readers: int = 1,
    bucket_bytes: int | str | None = None,
    timeout: float = 60.0,
    dir: str | os.PathLike[str] | None = None,
) -> None:
    """Stream tensors to the processes that ``receive`` this name, through two reused buckets.

    Returns once every reader has reached the end. The death of a reader is ``Unavailable``. In a
    job of several ranks, a failed hand-off still goes through the rest of the tensors before it
    raises, so that no other rank is left waiting in a gather.

    Args:
        name: Of the hand-off, in this tenant and the device's pool.
        tensors: Names and tensors, on any device, taken one at a time. A DTensor is gathered, so
            every rank of its mesh makes this call.
        device: Whose pool the buckets come from. The readers name the same one.
        readers: How many to wait for. With 0 this rank only takes part in the gathers.
        bucket_bytes: By default 256 MiB, or an eighth of the pool if that is less.
        timeout: The longest of any one wait, in seconds: for room, readers, or a free bucket.
        dir: The daemon's directory. By default $COMMPOOL_DIR, then /run/commpool.
    """
    if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
        raise commpool.InvalidArgument(
            f"cannot send a {type(tensors).__name__}: pass names and tensors, as in a state_dict()"
        )
    where = resolve_device(device)
    wholes = _wholes(tensors.items() if isinstance(tensors, Mapping) else tensors)
    if readers == 0:
        return _skip(wholes)
    try:
        with (
            commpool.connect(dir, timeout=timeout) as session,
            session.send(
                name, where, readers=readers, bucket_bytes=bucket_bytes, timeout=timeout
            ) as sender,
        ):
            packer = Packer(sender, where)
            try:
                for key, whole in wholes:
                    packer.add(key, whole)
                    del whole  # Or two gathered tensors would be alive at once.
                packer.finish()
            finally:
                packer.drop()
    except commpool.Error:
        if dist.is_initialized() and dist.get_world_size() > 1:
            _skip(wholes)
        raise


def receive(
    name: str,
    *,
    device: torch.device | str | None = "cpu",
    timeout: float = 60.0,
    dir: str | os.PathLike[str] | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the names and tensors of one ``send``, in order, as ``load_weights`` takes them.

    Most tensors are views of a bucket, for reading. Each stays right for as long as it is kept, and
    the sender waits meanwhile: copy what you keep. The last is a copy, so that a loop variable
    holds no bucket. If the sender dies this raises ``Unavailable``: it ends only after the whole.

    ``timeout`` is the longest of any one wait, in seconds.
    """
    return _receive(name, resolve_device(device), timeout, dir)


def _receive(
    name: str, device: torch.device, timeout: float, dir: str | os.PathLike[str] | None
) -> Iterator[tuple[str, torch.Tensor]]:
    with (
        commpool.connect(dir, timeout=timeout) as session,
        session.receive(name, device, timeout=timeout) as receiver,
    ):
        unpacker = Unpacker(device)
        while (parcel := receiver.next(stream=current_stream(device))) is not None:
            tensors = unpacker.unpack(*parcel)
            del parcel
            try:
                while tensors:
                    yield tensors.pop()
            except GeneratorExit:
                # One who stops asking after the last tensor, as zip() does, has reached the end.
                if unpacker.ended and not tensors:
                    with contextlib.suppress(commpool.Error):
                        receiver.next()
                raise


def _skip(wholes: Iterator[tuple[str, torch.Tensor]]) -> None:
    while next(wholes, None):
        pass


def _wholes(items: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise commpool.InvalidArgument(f"expected a name and a tensor, not {item!r:.80}")
        yield item[0], _whole(*item)


def _whole(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor, with no gradient and with its bits as they read."""
    if not isinstance(name, str) or len(name) > MAX_NAME_LENGTH:
        raise commpool.InvalidArgument(
            f"a tensor's name is a str of at most {MAX_NAME_LENGTH} characters, not {name!r:.80}"
        )
    if not isinstance(tensor, torch.Tensor):
        raise commpool.InvalidArgument(f"cannot send {name!r}: it is a {type(tensor).__name__}")
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        tensor = tensor.detach()
        if isinstance(tensor, DTensor):
            tensor = tensor.full_tensor()
    if type(tensor) is not torch.Tensor:
        fault = f"it is a {type(tensor).__name__}: send the plain tensors inside it"
    elif tensor.is_quantized:
        fault = "it is quantized: send its int_repr() and its scales"
    elif tensor.layout != torch.strided or tensor.is_nested:
        fault = "it is not dense"
    elif tensor.is_meta:
        fault = "it is on the meta device, and has no data"
    elif tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0:
        fault = "its memory has been freed, as FSDP2 does to a parameter that it reshards"
    elif tensor.is_conj() or tensor.is_neg():
        return tensor.resolve_conj().resolve_neg()
    else:
        return tensor
    raise commpool.InvalidArgument(f"cannot send {name!r}: {fault}")
