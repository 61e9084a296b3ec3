"""Says what commpool would do for a model, without a GPU or a daemon."""

from __future__ import annotations

import contextlib
import mmap
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import commpool
from commpool._stats import format_bytes
from commpool.torch import _internals
from commpool.torch._core import baselines, report
from commpool.torch._estimate.recording import Shard, Step, rehearse
from commpool.trace import Trace

Units = type[nn.Module] | str | Iterable[type[nn.Module] | str | nn.Module]

_GRANULARITY = {"cuda": 2 << 20, "cpu": mmap.PAGESIZE}

# A smaller difference is within what a model of torch's allocator can tell.
_NOTABLE = 1.05


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What FSDP2's communication takes, in bytes for one rank unless noted. Print it."""

    world_size: int
    device: str
    """``"cuda"`` or ``"cpu"``."""
    ranks_per_node: int
    saved_bytes: int
    """How much less of a GPU the job takes than under stock FSDP2, counting everything."""
    gradient_bytes: int
    """The part of that which comes from sharded gradients reusing the memory of activations."""
    peak_live_bytes: int
    stock_bytes: int
    """What stock FSDP2 keeps for its gathers on a GPU, by a model of torch's allocator."""
    mem_pool_bytes: int
    """What a registered ``torch.cuda.MemPool`` would reserve, by the same model."""
    commpool_bytes: int
    """What commpool reserves in a steady step, by a dry run."""
    rank_limit_bytes: int
    """The most that one rank holds at any time, learning included."""
    trace: Trace = field(repr=False)
    """The buffers that all this rests on. ``commpool.picture.svg`` draws their plan."""

    @property
    def limit_bytes(self) -> int:
        """The daemon's limit under which the run succeeds, if nothing else uses the pool.

        That is ``--gpu-limit`` for a GPU with one rank, or ``--host-limit`` for all the ranks of
        a node, which share the host pool.
        """
        return self.rank_limit_bytes * (self.ranks_per_node if self.device == "cpu" else 1)

    @property
    def helps(self) -> bool:
        """Whether the job takes less memory than under stock FSDP2, or than with a MemPool."""
        return self._objection() is None

    @property
    def verdict(self) -> str:
        """What the figures mean, in a sentence or two."""
        if (objection := self._objection()) is not None:
            return f"This will not help you: {objection}."
        saved = report.saved(self.saved_bytes, "stock FSDP2")
        if self.saved_bytes <= 0:
            less = format_bytes(self.mem_pool_bytes - self.commpool_bytes)
            return f"{saved}\nIt registers the buffers in {less} less than a MemPool would."
        if self.gradient_bytes <= 0:
            return saved
        return (
            f"{saved}\nThis counts {format_bytes(self.gradient_bytes)} of gradients that reuse the "
            "memory of activations. If your activations take less than that, you save less."
        )

    def _objection(self) -> str | None:
        if self.world_size == 1:
            return "a single rank has no collectives to register"
        if self.peak_live_bytes == 0:
            return "the model has no sharded parameters, so FSDP2 asks for no buffers"
        if self.device == "cpu":
            return (
                "gloo registers nothing and copies through buffers of its own, so the host pool "
                "saves no time or memory. It only puts the buffers under a limit and a lease"
            )
        if self.saved_bytes <= 0 and self.mem_pool_bytes <= self.commpool_bytes * _NOTABLE:
            return "a MemPool gives you registered buffers in as little memory, with no daemon"
        return None

    def __str__(self) -> str:
        def row(name: str, size: int, note: str) -> str:
            return f"  {name:<14}{format_bytes(size):>11}  {note}"

        if self.device == "cpu":
            limit = f"--host-limit {self.limit_bytes} for each node of {self.ranks_per_node} ranks"
        else:
            limit = f"--gpu-limit {self.limit_bytes} for each GPU"
        model = "by a model of torch's CUDA allocator"
        return "\n".join(
            [
                *(textwrap.fill(line, 96) for line in self.verdict.splitlines()),
                f"FSDP2's collective buffers on {self.device}, for each rank of {self.world_size}",
                row("live", self.peak_live_bytes, "at the peak"),
                row("stock FSDP2", self.stock_bytes, f"not registered, {model}"),
                row("MemPool", self.mem_pool_bytes, f"registered, {model}"),
                row("commpool", self.commpool_bytes, "in a steady step, by a dry run"),
                row("pool limit", self.limit_bytes, f"learning included: {limit}"),
            ]
        )


def estimate(
    model: nn.Module,
    inputs: Any = None,
    *,
    world_size: int | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    units: Units | None = None,
    shard: Shard | None = None,
    step: Step | None = None,
    device: torch.device | str | None = None,
    ranks_per_node: int | None = None,
    split_reductions: bool = True,
) -> Estimate:
    """Say how much memory commpool would save against stock FSDP2, and what limit to set.

    Real FSDP2 trains a copy of the model that has no data, among ranks that do not exist. The
    model, the random state and the job's process groups stay as they are. It is not collective.

    Args:
        model: On any device, ``meta`` included. If it is sharded already, that sharding is used.
        inputs: An example for ``forward``: a tensor, a tuple of arguments or a dict of keywords.
            Without one, modules are taken to run once each, in the order of their definition.
            That also suits a ``forward`` that cannot run without data.
        world_size: The ranks to shard over. Needed unless the model is sharded.
        mp_policy: As for ``fully_shard``.
        units: The submodules to call ``fully_shard`` on, their classes, or the names of their
            classes. The root is always one. By default, the layers in each outermost
            ``ModuleList``, ``ModuleDict`` or ``Sequential``. For a Hugging Face model also the
            embedding and the head, as under accelerate, unless they are tied.
        shard: In place of the last two, ``shard(copy, mesh)`` shards the copy as you would, given
            a one-dimensional CPU mesh of all the ranks. It may make other CPU meshes.
        step: ``step(forward)`` does one round of your loop, where ``forward()`` calls the copy on
            the inputs. By default it is one forward and one backward pass.
        device: ``"cuda"`` or ``"cpu"``. By default a sharded model's own, otherwise ``"cuda"``.
        ranks_per_node: How many ranks share a host pool. By default all of them.
        split_reductions: As for ``install``.
    """
    if sharded := _internals.rehearsal.sharded_over(model):
        given = {"mp_policy": mp_policy, "units": units, "shard": shard}
        needless = [name for name, value in given.items() if value is not None]
        if needless or world_size not in (None, sharded[0]):
            raise commpool.InvalidArgument(
                f"the model is already sharded over {sharded[0]} ranks, so leave out "
                f"{' and '.join(needless) or 'world_size'}, or pass a model that is not sharded"
            )
        world_size, device = sharded[0], device or sharded[1]
    elif shard is None:
        shard = _sharder(model, units, mp_policy or MixedPrecisionPolicy())
    elif units is not None or mp_policy is not None:
        raise commpool.InvalidArgument(
            "shard takes the place of units and mp_policy: pass either shard, or those"
        )
    world_size = _count("world_size", world_size)
    local = _count("ranks_per_node", world_size if ranks_per_node is None else ranks_per_node)
    kind = "cpu" if device == "host" else str(device or "cuda").partition(":")[0]
    if kind not in _GRANULARITY:
        raise commpool.InvalidArgument(f"commpool has no pool for device '{device}'")

    recorder = rehearse(
        model,
        inputs,
        world_size=world_size,
        shard=shard,
        step=step,
        mark_passes=True,
        split=split_reductions and kind == "cuda",
    )
    stock, trace = recorder.journal.trace(), recorder.in_pieces()
    group = commpool.dry_run(_GRANULARITY[kind])
    trace.replay(group)
    stats = group.stats()
    limit = stats.peak_reserved_bytes
    if stats.departures:
        # A dry run lends the plan's slab to a step that departs. With registration or `check` the
        # slab stays beside it.
        limit += stats.reserved_bytes
    # The copy does not offload, since it has no GPU to offload from.
    moves = kind == "cuda" and not any(unit.offloads for unit in _internals.fsdp.units(model))
    by_gradients = recorder.saving.by_gradients(stock) if moves else 0
    by_pool = baselines.stock_bytes(stock) - stats.reserved_bytes if kind == "cuda" else 0
    return Estimate(
        world_size=world_size,
        device=kind,
        ranks_per_node=local,
        saved_bytes=by_pool + by_gradients,
        gradient_bytes=by_gradients,
        peak_live_bytes=trace.peak_live_bytes,
        stock_bytes=baselines.stock_bytes(stock),
        mem_pool_bytes=baselines.mem_pool_bytes(stock),
        commpool_bytes=stats.reserved_bytes,
        rank_limit_bytes=limit,
        trace=trace,
    )


def _count(name: str, value: int | None) -> int:
    if not isinstance(value, int) or value < 1:
        raise commpool.InvalidArgument(f"{name} must be a number of ranks, not {value!r}")
    return value


def _sharder(
    model: nn.Module, units: Units | None, mp_policy: MixedPrecisionPolicy
) -> Callable[[nn.Module, DeviceMesh], None]:
    # By name, because it is the copy that gets sharded.
    wanted = {*_layers(model), *_embeddings(model)} if units is None else {*_matching(model, units)}
    names = [name for name, module in model.named_modules() if name and module in wanted]

    def shard(copy: nn.Module, mesh: DeviceMesh) -> None:
        for name in [*reversed(names), ""]:
            fully_shard(copy.get_submodule(name), mesh=mesh, mp_policy=mp_policy)

    return shard


def _layers(module: nn.Module) -> Iterable[nn.Module]:
    is_stack = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for child in module.children():
        if not is_stack or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _layers(child)
        elif any(True for _ in child.parameters()):
            yield child


def _embeddings(model: nn.Module) -> list[nn.Module]:
    found = []
    for getter in "get_input_embeddings", "get_output_embeddings":
        with contextlib.suppress(AttributeError, NotImplementedError):
            found.append(getattr(model, getter)())
    modules = [module for module in found if isinstance(module, nn.Module)]
    # FSDP2 needs all the users of a parameter in one unit.
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [module for module in modules if all(uses[each] == 1 for each in module.parameters())]


def _matching(model: nn.Module, units: Units) -> Iterable[nn.Module]:
    for unit in [units] if isinstance(units, type | str) else units:
        found = [
            module
            for module in model.modules()
            if unit in (module, type(module).__name__)
            or (isinstance(unit, type) and isinstance(module, unit))
        ]
        if not found:
            raise commpool.InvalidArgument(f"units names {unit!r}, which is not in the model")
        yield from found
