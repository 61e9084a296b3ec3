"""A step's critical path in the simulated GPU's virtual time, beside stock FSDP2's.

The layers hold few parameters and compute nothing, but each kernel and collective is given the
time that it would take. FSDP2, torch's allocator and their streams and events are the real ones.
"""

import functools
from dataclasses import dataclass

import on_simulated_gpus
import torch
import torch.distributed as dist
from fsdp_step import on_ranks
from table import Row, Table, at_most
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import commpool.torch
from commpool.torch._core import splits

TICK = 1024  # The unit of time, in nanoseconds. The link moves a byte in each nanosecond.
HEADER = ("Model", "Pass", "commpool", "Stock FSDP2", "Ratio", "Target", "Result", "Slab/live")


@dataclass(frozen=True)
class Unit:
    """How many ticks its gather and its forward pass take. The backward pass takes twice that."""

    gather: float
    forward: float
    experts: "Unit | None" = None  # A unit inside it, on a process group of its own.


@dataclass(frozen=True)
class Case:
    name: str
    units: list[Unit]
    train: bool = True
    mixed: bool = False  # Gathers in bf16 and reduces in fp32, and keeps the last unit gathered.


def _real_shapes(ratio):
    """The parameters of the traces' models, in tens of millions. `ratio` is a dense unit's gather
    over its forward pass. An embedding computes next to nothing, and 3 in 8 experts are active."""

    def dense(size, experts=None):
        return Unit(size, size / ratio, experts)

    sparse = dense(3.41, Unit(13.84, 13.84 * 3 / 8 / ratio))
    models = {
        "Llama-3-8B": [Unit(52.5, 0.1), *[dense(21.8)] * 32, dense(52.5)],
        "MoE 16B": [Unit(21, 0.1), dense(8.4), *[sparse] * 27, dense(21)],
    }
    for name, units in models.items():
        yield Case(f"{name}, gather/forward {ratio:g}", units, mixed=True)


SLOW_EXPERTS = [Unit(2, 5), Unit(16, 15)] * 3
CASES = [
    Case("Equal layers, compute-bound", [Unit(5, 10)] * 6),
    Case("Equal layers, balanced", [Unit(10, 10)] * 6),
    Case("Equal layers, communication-bound", [Unit(10, 5)] * 6),
    Case("Small and large in turn", [Unit(2, 15), Unit(16, 5)] * 3),
    Case("The same, the large ones slow", SLOW_EXPERTS),
    Case("The same, the large ones slow", SLOW_EXPERTS, train=False),
    Case("Embedding, blocks and head", [Unit(12, 1), *[Unit(5, 10)] * 4, Unit(12, 20)]),
    *(case for ratio in (0.25, 0.5, 1, 2) for case in _real_shapes(ratio)),
]


class _Spend(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, ticks):
        context.ticks, context.like = ticks, weight.new_empty(0)
        context.shape = weight.shape
        torch.cuda._sleep(round(ticks * TICK))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        torch.cuda._sleep(round(2 * context.ticks * TICK))
        return gradient, context.like.new_zeros(context.shape), None


class _Layer(nn.Module):
    def __init__(self, unit, bytes_each):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(round(unit.gather * TICK / bytes_each / 2) * 2))
        self.experts = _Layer(unit.experts, bytes_each) if unit.experts else nn.Identity()
        self._ticks = unit.forward

    def forward(self, x):
        return self.experts(_Spend.apply(x, self.weight, self._ticks))


def _model(case, mesh, experts_mesh):
    policy = MixedPrecisionPolicy(*(torch.bfloat16, torch.float32) if case.mixed else ())
    model = nn.Sequential(*(_Layer(unit, 2 if case.mixed else 4) for unit in case.units))
    for layer in model:
        if isinstance(layer.experts, _Layer):
            fully_shard(layer.experts, mesh=experts_mesh, mp_policy=policy)
        reshard = not (case.mixed and layer is model[-1])
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def _ticks_in_a_steady_step(case, model, device):
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    x = torch.ones(1, device=device)
    for end in ends:
        with torch.set_grad_enabled(case.train):
            y = model(x)
        if case.train:
            y.sum().backward()
            model.zero_grad()
        end.record()
    torch.cuda.synchronize()
    return ends[-2].elapsed_time(ends[-1]) * 1e6 / TICK


def _measure(indices, device):
    splits.SMALLEST_PIECE = 2 * TICK  # As 32 MiB is to the real shapes.
    meshes = init_device_mesh("cuda", (2,)), DeviceMesh.from_group(dist.new_group(), "cuda")
    results = []
    for case in map(CASES.__getitem__, indices):
        stock = _ticks_in_a_steady_step(case, _model(case, *meshes), device)
        with commpool.torch.install(model := _model(case, *meshes)) as pool:
            ours, stats = _ticks_in_a_steady_step(case, model, device), pool.stats()
        results.append((ours, stock, stats.planned_bytes / stats.peak_live_bytes))
    return results


def on_two_ranks(indices):
    return on_ranks(None, functools.partial(_measure, indices), gpu=True)


def overlap(quick):
    indices = list(range(3, 9) if quick else range(len(CASES)))
    results = on_simulated_gpus.call(
        "overlap:on_two_ranks", indices, COMMPOOL_SIM_LINK_BYTES_PER_SECOND=1e9
    )
    lines, missed = [], 0
    for index, (ours, stock, packing) in zip(indices, results, strict=True):
        case = CASES[index]
        row = Row(case.name, "{:.1f}".format, ours, "stock", stock, at_most(1.005))
        name, ours, _, *rest = row.cells()
        lines.append(
            [name, "training" if case.train else "forward", ours, *rest, f"{packing:.3f}x"]
        )
        missed += row.missed
    return Table(HEADER, lines, missed, on_simulated_gpus.DEVICE)
