"""Records which buffers FSDP2 asks for: in a real run, or in a rehearsal with fake tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule

import commpool
from commpool.torch import _internals
from commpool.torch._core.journal import Journal
from commpool.torch._core.saving import Saving
from commpool.torch._core.splits import Splits
from commpool.torch._core.steps import Steps
from commpool.torch._estimate.leftovers import leaving_no_fakes
from commpool.trace import Event, Trace

Shard = Callable[[nn.Module, DeviceMesh], object]
Step = Callable[[Callable[..., Any]], object]


class Recorder:
    """Hooks every unit of a sharded model, and notes each buffer's birth and death.

    The journal has the buffers of stock FSDP2. ``split`` is as for ``install`` on a GPU.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        communicate: bool = True,
        mark_passes: bool = False,
        split: bool = True,
    ) -> None:
        self.journal = Journal(_internals.rehearsal.stream_namer(model))
        self.saving = Saving(None)
        self._steps = Steps(model, self.journal.mark_step) if mark_passes else None
        units = _internals.fsdp.units(model)
        self._splits = Splits(units, split)
        self._pieces: dict[int, list[int]] = {}  # Their sizes, by the flat input's id.
        for unit in units:
            unit.accept_carriers()
            gather, reduce = unit.comms if communicate else (None, None)
            unit.comms = (
                _Comm(self, unit, ("ag_out",), gather),
                _Comm(self, unit, ("rs_in", "rs_out"), reduce),
            )

    def allocate(
        self, unit: _internals.fsdp.Unit, kind: str, length: int, dtype: torch.dtype
    ) -> torch.Tensor:
        if self._steps is not None and kind != "rs_out":
            self._steps.before_buffer((unit, kind))
        tensor = torch.empty(length, dtype=dtype, device=unit.device)
        number = self.journal.watch(
            tensor, tensor.nbytes, kind, _internals.rehearsal.mesh_label(unit)
        )
        ranks = unit.process_group.size()
        if kind == "ag_out":
            self.saving.before_gather()
        elif kind == "rs_in" and ranks > 1:
            if bounds := self._splits.bounds(unit, length // ranks, dtype):
                widths = (end - begin for begin, end in itertools.pairwise(bounds))
                self._pieces[number] = [width * ranks * dtype.itemsize for width in widths]
            if final := unit.gradient_dtype(dtype):
                self.saving.before_gradients(unit, length // ranks * final.itemsize)
        return tensor

    def in_pieces(self) -> Trace:
        """The buffers that a GPU's pool is asked for."""
        events, numbers = [], itertools.count(len(self.journal.events))
        for event in self.journal.events:
            if event.op == "step" or event.id not in self._pieces:
                events.append(event)
            elif event.op == "alloc":
                last: list[Event] = []
                for size in self._pieces[event.id]:
                    piece = event._replace(id=next(numbers), bytes=size, stream="reduce_scatter")
                    events += [piece, *last]
                    last = [piece._replace(op="free")]
                events += last
        return Trace(tuple(events))


class _Comm(_internals.fsdp.AllGather, _internals.fsdp.ReduceScatter):
    """An all-gather or a reduce-scatter. FSDP2 asks for the buffers of `kinds` in that order."""

    def __init__(
        self, recorder: Recorder, unit: _internals.fsdp.Unit, kinds: Sequence[str], real: Any
    ) -> None:
        self._recorder = recorder
        self._unit = unit
        self._kinds = itertools.cycle(kinds)
        self._real = real

    def allocate(
        self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return self._recorder.allocate(self._unit, next(self._kinds), math.prod(size), dtype)

    def __call__(  # type: ignore[override]
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> None:
        if self._real is None:
            return
        # gloo's thread may drop its references late, which must not decide when a buffer dies.
        output, source = output_tensor.clone(), input_tensor.clone()
        self._real(output_tensor=output, input_tensor=source, **options | {"async_op": False})
        output_tensor.copy_(output)


def rehearse(
    model: nn.Module,
    inputs: Any = None,
    *,
    world_size: int,
    shard: Shard | None,
    step: Step | None = None,
    steps: int = 3,
    mark_passes: bool = False,
    split: bool = True,
) -> Recorder:
    """Train a copy of `model` that has no data, as rank 0 of ranks that do not exist.

    `shard` is None if the model is sharded already. With `mark_passes`, steps end where `install`
    would end them, and not after each call of `step`. See `estimate` for the other arguments.
    """
    with _stage(world_size), contextlib.ExitStack() as afterwards:
        fake = _internals.rehearsal.fake_tensors()
        if inputs is not None:  # Only then does the model's own code run.
            afterwards.enter_context(leaving_no_fakes(model, fake))
        with fake:
            twins = _internals.rehearsal.make_twin(model, keep_hooks=inputs is not None)
            args, kwargs = _internals.rehearsal.fake_like(_arguments(inputs))
        twin = twins[model]
        # Meshes are made of real tensors, so this stays outside the mode.
        if shard is None:
            _internals.rehearsal.shard_alike(model, twins)
        else:
            shard(twin, init_device_mesh("cpu", (world_size,), mesh_dim_names=("dp",)))
        if not any(isinstance(module, FSDPModule) for module in twin.modules()):
            raise commpool.InvalidArgument("shard(copy, mesh) must call fully_shard on the copy")
        if inputs is None:
            for module in twin.modules():
                module.forward = functools.partial(_visit_in_order, module)

        recorder = Recorder(twin, communicate=False, mark_passes=mark_passes, split=split)

        def forward() -> Any:
            try:
                return twin(*args, **kwargs)
            except Exception as error:
                error.add_note(
                    "commpool ran the model on the CPU with tensors that have no data. If its "
                    "forward pass cannot work that way, leave out the inputs."
                )
                raise

        with fake:
            for _ in range(steps):
                (step or _train)(forward)
                twin.zero_grad()
                if not mark_passes:
                    recorder.journal.mark_step()
        return recorder


@contextlib.contextmanager
def _stage(world_size: int) -> Iterator[None]:
    """Shield the rehearsal from the caller's modes, and the caller's state from the rehearsal."""
    python_rng = random.getstate()
    try:
        with (
            _internals.rehearsal.fake_world(world_size),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
        ):
            yield
    finally:
        random.setstate(python_rng)


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if inputs is None:
        return (torch.zeros(()),), {}
    if hasattr(inputs, "keys"):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _visit_in_order(module: nn.Module, value: torch.Tensor) -> torch.Tensor:
    """A forward pass that uses each parameter, and calls each child in the order of definition."""
    for parameter in module.parameters(recurse=False):
        value = value + parameter.sum()
    for child in module.children():
        value = child(value)
    return value


def _train(forward: Callable[..., Any]) -> None:
    outputs = _internals.rehearsal.tensors_in(forward())
    if losses := [output.sum() for output in outputs if output.requires_grad]:
        torch.autograd.backward(losses)
