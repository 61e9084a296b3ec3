"""One rank of an FSDP2 job at its true size, in which no kernel runs and no byte is touched.

FSDP2, torch's allocator and commpool are the real ones. The other ranks do not exist. Memory is
read from the driver, and none of commpool's own figures is used.
"""

import contextlib
import gc
import weakref
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.tensor.debug
import torch.nn.functional as F
from layout import models
from torch._C._distributed_c10d import FakeWork
from torch.distributed._composable import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import commpool.torch

aten = torch.ops.aten
RANKS = 8
_WITHOUT_KERNELS = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.set_, aten.resize_, aten.record_stream),
}


@dataclass(frozen=True)
class Job:
    """Layers are checkpointed, gathered in bfloat16 and trained with Adam's state in float32."""

    model: str = "LLAMA3_8B"
    tokens: int = 8192
    batches: int = 1
    reshard: bool = True
    reduce: str = "float32"
    foreach: bool = False  # The optimizer makes a temporary of each shard, as Adam's default does.


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _Hollow(TorchDispatchMode):
    """Allocates each operator's results, and runs none. Lists what the model itself allocates."""

    def __init__(self):
        super().__init__()
        self.events = []  # Each is a list that holds a size: at its birth, and at its death.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor's planning.
            return func(*args, **kwargs)
        if not {torch.Tensor, torch.nn.Parameter}.issuperset(types):
            return NotImplemented
        if func.namespace == "c10d":
            work = FakeWork().boxed()
            return (args[0], work) if len(func._schema.returns) == 2 else work
        if func.is_view or func.overloadpacket in _WITHOUT_KERNELS:
            return func(*args, **kwargs)
        operands = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if not any(each.is_cuda for each in operands) and "cuda" not in str(kwargs.get("device")):
            return func(*args, **kwargs)
        if func.__name__.startswith("all_gather_copy_in"):
            _, output, _, length, rank = args
            return output.narrow(0, length * rank, length), output
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        options = kwargs | ({"device": "meta"} if "device" in kwargs else {})
        shapes = func(*tree_map_only(torch.Tensor, _on_meta, args), **options)
        return tree_map_only(torch.Tensor, self._allocate, shapes)

    def _allocate(self, like):
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cuda")
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            storage = tensor.untyped_storage()
            storage.event = [storage.nbytes()]
            self.events.append(storage.event)
            weakref.finalize(storage, self.events.append, storage.event)
        return tensor


class _Norm(torch.autograd.Function):
    """Keeps for the backward pass what the fused kernel does."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        return tuple(each.clone() for each in context.saved_tensors)


def _flash_attention(query, key, value, **_):
    return aten._scaled_dot_product_flash_attention(query, key, value, is_causal=True)[0]


def _routed(experts, x):
    """Six of 64 experts serve a token, so a rank's experts see six rows for each of its own."""
    rows = x.repeat(6, 1, 1).view(len(experts.up), -1, x.shape[-1])
    mixed = (F.silu(rows @ experts.gate) * (rows @ experts.up)) @ experts.down
    return mixed.view(6, *x.shape).sum(0)


def sharded(job, shape=None):
    with torch.device("meta"):
        model = models.Decoder(shape or getattr(models, job.model))
    mesh = init_device_mesh("cuda", (RANKS,))
    grid = init_device_mesh("cuda", (RANKS // 4, 4), mesh_dim_names=("edp", "ep"))
    policy = MixedPrecisionPolicy(torch.bfloat16, getattr(torch, job.reduce))
    for layer in model.layers:
        checkpoint(layer)
        if layer.experts:
            fully_shard(layer.experts, mesh=grid["edp"], mp_policy=policy)
    for unit in [model.embedding, *model.layers, model.head]:
        reshard = job.reshard and unit is not model.head
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def used():
    free, total = torch.cuda.mem_get_info()
    return total - free


def _train(job, pool, mode, steps):
    """Returns the card's peak in the last step, and the bytes of the sharded state."""
    model, before = sharded(job), used()
    shards = [p.to_local().detach() for p in model.to_empty(device="cuda").parameters()]
    moments = torch.empty(2 * sum(s.nbytes for s in shards), dtype=torch.uint8, device="cuda")
    state, gradients, peak = 3 * moments.nbytes // 2, [], 0
    if pool:
        commpool.torch.install(model, pool=pool)

    def reduce(params, whole, *arguments, stock=_fsdp_param_group.foreach_reduce, **options):
        """Whole gradients are communication's, and sharded ones the job's own."""
        for storage in [gradient.untyped_storage() for gradient in whole]:
            getattr(storage, "event", [0])[0] = 0
        storage = None
        new = [4 * p.sharded_size.numel() for p in params if p.sharded_param.grad is None]
        gradients.append([sum(new)])
        mode.events.append(gradients[-1])
        return stock(params, whole, *arguments, **options)

    mode.events.clear()
    with (
        mock.patch.object(_fsdp_param_group, "foreach_reduce", reduce),
        mock.patch.object(F, "scaled_dot_product_attention", _flash_attention),
        mock.patch.object(F, "rms_norm", lambda x, _, weight, eps: _Norm.apply(x, weight)),
        mock.patch.object(models.Experts, "forward", _routed),
    ):
        for _ in range(steps):
            peak = 0
            for _ in range(job.batches):
                tokens = torch.empty(1, job.tokens, dtype=torch.long, device="cuda")
                loss = F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
                peak = max(peak, used())
                loss.backward()
            temporaries = [shard.sqrt() for shard in shards if job.foreach]
            peak = max(peak, used())
            del temporaries, loss
            mode.events += gradients
            gradients.clear()
            model.zero_grad()
    return peak - before, state


def _reserved_for(events):
    """What torch's allocator reserves for these alone, on one stream."""
    before, live = used(), {}
    for event in events:
        if live.pop(id(event), None) is None:
            live[id(event)] = torch.empty(event[0], dtype=torch.uint8, device="cuda")
    return used() - before


def clear():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def rank(with_pool):
    # A pool refuses ranks that do not exist, so it is made before they are.
    pool = commpool.torch.Pool(device="cuda:0", registration="none") if with_pool else None
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    try:
        yield pool
    finally:
        if pool:
            pool.close()
        dist.destroy_process_group()
        torch.distributed.tensor.debug._clear_sharding_prop_cache()


def run(job, with_pool):
    """The card's peak in a steady step; what the job needs by itself; and the pool's report."""
    clear()
    with rank(with_pool) as pool:
        with _Hollow() as mode:
            peak, state = _train(job, pool, mode, steps=3)
        report = pool.report() if pool else ""
    clear()
    return peak, state + _reserved_for(mode.events[:]), report


def runs_on(card, job, with_pool):
    """Whether the job runs on a card of this many bytes."""
    clear()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - card, dtype=torch.uint8, device="cuda")
    try:
        with rank(with_pool) as pool, _Hollow() as mode:
            _train(job, pool, mode, steps=3)
    except torch.OutOfMemoryError:
        return False
    finally:
        del ballast
    return True
