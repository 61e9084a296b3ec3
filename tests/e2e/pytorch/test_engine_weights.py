"""How weights get from FSDP's shards into an engine without leaving the GPU."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import commpool
from commpool.torch import fetch, publish
from commpool.torch._engines.dtypes import Narrowing, describe
from commpool.torch._engines.replay import Replays
from commpool.torch._internals.shards import runs_of
from commpool.torch._weights.fetch import index_of
from commpool.torch._weights.memory import Room, current_stream
from commpool.verl._gather import Gather
from ranks import device, run_ranks

BF16, F32 = torch.bfloat16, torch.float32


class Layer(nn.Module):
    """Of odd sizes, so that shards are uneven and end inside tensors."""

    def __init__(self):
        super().__init__()
        self.up, self.gate = nn.Linear(5, 7), nn.Linear(5, 21, bias=False)
        self.experts, self.scale = nn.Parameter(torch.randn(3, 2, 5)), nn.Parameter(torch.randn(1))
        self.register_buffer("counts", torch.arange(3))


def trained():
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(9, 5), "head": nn.Linear(5, 9, bias=False)})
    model["head"].weight = model["embed"].weight
    model["layers"] = nn.Sequential(Layer(), Layer())
    return nn.Sequential(model).to(device())


def unstacked(tensors):
    for name, tensor in tensors.items():
        if name.endswith("experts"):
            yield from ((f"{name}.{number}", each) for number, each in enumerate(tensor))
        else:
            yield name, tensor


def gather_twice():
    expected = dict(unstacked(trained().state_dict()))
    narrowing = Narrowing({"*": BF16, "gate.weight": F32}, expected)
    second = trained()
    for part in *second[0]["layers"], second:
        fully_shard(part)
    policy = ModuleWrapPolicy([Layer])
    firsts = [
        FullyShardedDataParallel(trained(), auto_wrap_policy=policy, use_orig_params=original)
        for original in (False, True)
    ]
    for model in *firsts, second:
        gather = Gather(runs_of(model), narrowing, unstacked)
        for version in 1, 2:
            with commpool.connect() as session:
                draft = session.draft("policy", gather.size, device(), version=version)
                with Room(draft, device()) as room:
                    gather.write(runs_of(model), room)
                    draft.publish(current_stream(device()))
                weights = fetch("policy", device=device())
            assert weights.keys() == expected.keys()
            for name, whole in expected.items():
                is_cast = whole.dim() > 1 and "gate" not in name
                right = whole * version if whole.is_floating_point() else whole
                assert weights[name].dtype == (BF16 if is_cast else whole.dtype), name
                assert weights[name].equal(right.to(weights[name].dtype)), name
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.mul_(2)
    with pytest.raises(commpool.Unsupported, match="not a plain part"):
        Gather(runs_of(second), narrowing, lambda all: ((k, x.clone()) for k, x in all.items()))


@pytest.mark.oldest
def test_each_gpu_gets_a_whole_version_in_the_engines_dtypes_from_either_fsdp(gpus):
    run_ranks(gpus, 2, gather_twice)


def test_only_what_the_engine_would_cast_is_cast():
    engine = {"model.mlp.gate.weight": torch.ones(2, 2), "model.A": torch.ones(2)}
    described = describe(engine | {"model.up.weight": torch.ones(2, 2, dtype=BF16)}, BF16)
    narrowing = Narrowing(described, ["text.mlp.gate.weight"])
    assert narrowing.dtype_of("text.up.weight", F32, 2) == BF16
    assert narrowing.dtype_of("text.mlp.gate.base_layer.weight", F32, 2) == F32
    assert narrowing.dtype_of("text.A_log", F32, 1) == F32
    for other in torch.float8_e4m3fn, torch.float16, torch.int64:
        assert narrowing.dtype_of("text.up.weight", other, 2) == other
    assert Narrowing(described, ["text.router.weight"]).dtype_of("text.up.weight", F32, 2) == F32


def in_place(weight, given):
    weight[:3].copy_(given[:, 2:])
    weight[3:].fill_(0)


def through_a_temporary(weight, given):
    in_place(temporary := torch.empty_like(weight), given)
    weight.copy_(temporary)


def computed(weight, given):
    in_place(weight, -given)


def changed_afterwards(weight, given):
    in_place(weight, given)
    weight.mul_(2)


def padded_with_ones(weight, given):
    in_place(weight, given)
    weight[3:].fill_(1)


def with_something_derived(weight, given):
    in_place(weight, given)
    weight.largest = weight.max()


def record_each_loader():
    def version(*shape):
        publish("policy", {"weight": torch.randn(shape)}, version=0, device=device())
        return fetch("policy", device=device())

    plain = in_place, through_a_temporary
    for loader in *plain, computed, changed_afterwards, padded_with_ones, with_something_derived:
        model = nn.Linear(2, 4, False, device(), BF16).requires_grad_(False)
        replays, first = Replays(model, dict(model.named_parameters())), version(3, 4)
        with replays.recording(index_of(first)):
            loader(model.weight, first["weight"])
        assert replays.find(index_of(version(4, 3))) is None
        replay = replays.find(index_of(second := version(3, 4)))
        assert (replay is not None) == (loader in plain), loader
        if replay:
            replay.run(index_of(second))
            assert model.weight[:3].equal(second["weight"][:, 2:].to(BF16))
            model.weight.data = model.weight.clone()
            assert replays.find(index_of(second)) is None


@pytest.mark.oldest
def test_a_load_is_replayed_only_if_it_is_nothing_but_copies(gpus):
    run_ranks(gpus, 1, record_each_loader)
