"""What a state dict may hold: each item is carried, or refused by its name."""

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping

import torch
from torch.distributed.tensor import DTensor

import commpool
from commpool.torch._internals.dtensor import settled

Tensors = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]

MAX_NAME_LENGTH = 4096  # Even if JSON escapes every character, the entry fits a parcel's note.


def items_of(tensors: Tensors) -> Iterable[object]:
    if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
        raise commpool.InvalidArgument(
            f"cannot send a {type(tensors).__name__}: pass names and tensors, as in a state_dict()"
        )
    return tensors.items() if isinstance(tensors, Mapping) else tensors


def tensor_of(item: object) -> torch.Tensor | None:
    """The tensor of an item that has not been checked, if it has one."""
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], torch.Tensor):
        return item[1]
    return None


def checked(item: object) -> tuple[str, torch.Tensor, torch.Tensor]:
    """An item's name, its tensor, and the plain tensor that this rank has of it."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise commpool.InvalidArgument(f"expected a name and a tensor, not {item!r:.80}")
    name, tensor = item
    if not isinstance(name, str) or len(name) > MAX_NAME_LENGTH:
        raise commpool.InvalidArgument(
            f"a tensor's name is a str of at most {MAX_NAME_LENGTH} characters, not {name!r:.80}"
        )
    if not isinstance(tensor, torch.Tensor):
        raise refusal(name, f"it is a {type(tensor).__name__}")
    if not isinstance(tensor, DTensor):
        return name, tensor, _plain(name, tensor)
    if tensor.device_mesh.get_coordinate() is None:
        raise refusal(name, "this rank is not in its mesh")
    with torch.no_grad():
        return name, tensor, _plain(name, tensor.to_local())


@contextlib.contextmanager
def casting(name: str, dtype: torch.dtype) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise refusal(name, f"torch cannot cast it to {dtype}: {error}") from None


def refusal(name: str, fault: str) -> commpool.InvalidArgument:
    return commpool.InvalidArgument(f"cannot send {name!r}: {fault}")


def identity(tensor: torch.Tensor, local: torch.Tensor) -> Hashable:
    """What tied tensors have in common. It keeps no memory alive."""
    layout = (tensor.device_mesh, *tensor.placements) if isinstance(tensor, DTensor) else ()
    place = weakref.ref(local.untyped_storage()), local.storage_offset(), local.stride()
    return place, local.dtype, tensor.shape, layout


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with no gradient, and with its bits as they read."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        if torch.nn.parameter.is_lazy(tensor):
            raise refusal(name, "it is not initialised yet: run the module once")
        tensor = settled(tensor).detach()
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
    raise refusal(name, fault)
