"""FSDP2's reduce-scatter, with its input in the pool and its output where activations were."""

import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from commpool.torch import _internals
from commpool.torch._core import registration
from commpool.torch._core.dlpack import borrow
from commpool.torch._trainers.hooks import Hooks


@functools.cache
def _warn_of_unused_window(why: str) -> None:
    warnings.warn(
        f"commpool: reduce-scatter does not use the window: {why.removeprefix('no: ')}",
        RuntimeWarning,
        stacklevel=1,
    )


@functools.cache
def _casting_stream(device: torch.device) -> torch.cuda.Stream:
    """It has a high priority, since the link waits for its work."""
    return torch.cuda.Stream(device, priority=-1)


class _Pieces:
    """A flat input that is never made whole. It is a matrix with a row for each rank."""

    def __init__(self, ranks: int, bounds: list[int]) -> None:
        self.bounds = bounds
        self._ranks = ranks
        self._matrices: list[torch.Tensor] = []  # The gradients, which lie side by side in it.

    def take(self, gradient: torch.Tensor) -> None:
        if padding := -len(gradient) % self._ranks:
            gradient = torch.cat([gradient, gradient.new_zeros(padding, *gradient.shape[1:])])
        if gradient.numel() > 0:
            self._matrices.append(gradient.contiguous().view(self._ranks, -1))

    def fill(self, piece: torch.Tensor, begin: int, end: int) -> None:
        torch.cat(list(self._columns(begin, end)), dim=1, out=piece.view(self._ranks, -1))

    def _columns(self, begin: int, end: int) -> Iterator[torch.Tensor]:
        for matrix in self._matrices:
            width = matrix.shape[1]
            if begin < width and end > 0:
                yield matrix[:, max(begin, 0) : end]
            begin, end = begin - width, end - width


def _wait(stream: torch.cuda.Stream, others: list[torch.cuda.Stream]) -> None:
    for other in others:
        stream.wait_stream(other)


# It derives from FSDP2's own, since some of its setters refuse to replace any other.
class ReduceScatter(_internals.fsdp.DefaultReduceScatter):
    """The output becomes ``param.grad`` and can live for ever, so it stays out of the pool."""

    def __init__(self, hooks: Hooks, unit: _internals.fsdp.Unit) -> None:
        self._hooks = hooks
        self._core = hooks.core
        self._unit = unit
        self._ranks = unit.process_group.size()
        self._input_length: int | None = None
        self._gradients: torch.Tensor | None = None

    def allocate(
        self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        # FSDP2 asks for the input, then the output, and does not say which. Going by the length
        # keeps this right after an exception between the two.
        length, gradients = math.prod(size), self._gradients
        self._gradients = None
        if length * self._ranks == self._input_length:
            self._input_length = None
            return torch.empty(size, dtype=dtype, device=device) if gradients is None else gradients
        self._input_length = None
        tensor = self._new_input(length, dtype, device)
        if device.type == "cuda" and self._ranks > 1:
            self._gradients = self._new_gradients(length // self._ranks, dtype, device)
        self._input_length = length
        return tensor

    def _new_input(self, length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        hooks = self._hooks
        hooks.steps.before_buffer(self)
        if device.type == "cuda" and (
            bounds := hooks.splits.bounds(self._unit, length // self._ranks, dtype)
        ):
            pieces = _Pieces(self._ranks, bounds)
            tensor = _internals.fsdp.new_carrier(dtype, device, pieces.take)
            vars(tensor)["pieces"] = pieces
        else:
            tensor = hooks.pool.empty(length, dtype=dtype)
        if "rs_in" in hooks.journal.wanted:
            hooks.journal.offer(tensor, length * dtype.itemsize, "rs_in")
        return tensor

    def _new_gradients(
        self, length: int, reduced: torch.dtype, device: torch.device
    ) -> torch.Tensor | None:
        """The output, if it will become the gradients, on the stream of the backward pass.

        FSDP2 would allocate it on a stream of its own, which cannot reuse activations' memory. That
        stream has yet to wait for this one, so it may write here.
        """
        if (dtype := self._unit.gradient_dtype(reduced)) is None:
            return None
        if "rs_in" in self._hooks.journal.wanted:
            self._hooks.saving.before_gradients(self._unit, length * dtype.itemsize)
        gradients = torch.empty(length, dtype=dtype, device=device)
        # If the pass fails, they can be dropped while the reduction is still writing them.
        streams = torch.cuda.current_stream(device), self._unit.reducing_streams
        guard = weakref.finalize(gradients.untyped_storage(), _wait, *streams)
        guard.atexit = False  # type: ignore[misc]
        self._hooks.guards.append(guard)
        return gradients

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        name = getattr(op, "op", op).name
        collective = registration.Collective("reduce-scatter", name, input_tensor.dtype)
        self._core.served.add(group, collective)
        in_place = (
            not input_tensor.is_cuda
            or self._gains_in_place(collective, group)
            or output_tensor.dtype != input_tensor.dtype
        )
        if (pieces := vars(input_tensor).get("pieces")) is None:
            self._reduce(output_tensor, input_tensor, group, op, in_place)
            return
        reducing, casting = torch.cuda.current_stream(), _casting_stream(input_tensor.device)
        casting.wait_stream(reducing)
        for begin, end in itertools.pairwise(pieces.bounds):
            with torch.cuda.stream(casting):
                # The last piece is still alive here, so this one is cast while that is reduced.
                piece = self._hooks.pool.empty((end - begin) * self._ranks, dtype=collective.dtype)
                pieces.fill(piece, begin, end)
            reducing.wait_stream(casting)
            self._reduce(output_tensor[begin:end], piece, group, op, in_place)

    def _reduce(
        self,
        output: torch.Tensor,
        source: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        in_place: bool,
    ) -> None:
        whole = borrow(source)
        self._core.note_use(source)
        if in_place:
            shard = whole.narrow(0, group.rank() * output.numel(), output.numel())
            _internals.fsdp.stock_reduce_scatter(shard, whole, group, op)
            output.copy_(shard)
        else:
            _internals.fsdp.stock_reduce_scatter(output, whole, group, op)
        self._core.end_use(source)

    def _gains_in_place(
        self, collective: registration.Collective, group: dist.ProcessGroup
    ) -> bool:
        made = self._core.served.registration(self._core.group, group)
        if made.mode == registration.Mode.SYMMETRIC and registration.is_ruled_out(collective, made):
            _warn_of_unused_window(registration.explain(collective, made))
        return registration.needs_registered_output(collective, made)
