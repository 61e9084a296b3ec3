"""Versions that the ranks of a sharded model write together."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import commpool
from commpool.torch import fetch, publish, receive, send, unpublish
from forked import die, forking
from harness import wait_until
from ranks import context, device, run_ranks
from state_dicts import describe


def new_model(width):
    """With tied weights, and a layer that has fewer rows than there are ranks."""
    torch.manual_seed(0)
    layers = nn.Linear(6, width), nn.Linear(width, 6), nn.Linear(6, 1), nn.BatchNorm1d(3)
    model = nn.Sequential(*layers, nn.Embedding(5, 6), nn.Linear(6, 5, bias=False))
    model[5].weight = model[4].weight
    return model


def sharded(layout, width):
    model = new_model(width).to(device())
    mesh = init_device_mesh(device().type, tuple(layout.values()), mesh_dim_names=tuple(layout))
    if "tp" in layout:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    if names := tuple(name for name in layout if name != "tp"):
        fully_shard(model, mesh=mesh[names])
    return model


@contextlib.contextmanager
def counting_gathers():
    with mock.patch.object(
        DTensor, "full_tensor", autospec=True, side_effect=DTensor.full_tensor
    ) as gathers:
        yield gathers


def fetched(**options):
    with fetch("policy", **options) as weights:
        assert weights.get("5.weight") is weights.get("4.weight")
        return describe((name, tensor.cpu()) for name, tensor in weights.items())


def publish_each_layout(layouts):
    for layout, width in layouts:
        state, whole = sharded(layout, width).state_dict(), new_model(width).state_dict()
        for dtype in None, torch.bfloat16:
            with counting_gathers() as gathers:
                publish("policy", state, version=width, dtype=dtype)
            assert not gathers.called, layout
            cast = {k: x.to(dtype) if x.is_floating_point() else x for k, x in whole.items()}
            assert fetched() == describe(cast.items()), layout
            dist.barrier()


@pytest.mark.oldest
def test_fsdp2_hsdp_and_tensor_parallel_need_no_gather(daemon):
    layouts = [{"dp": 4}, {"replica": 2, "dp": 2}, {"tp": 4}, {"dp": 2, "tp": 2}]
    cases = [(layout, width) for layout in layouts for width in (8, 7, 2)]
    run_ranks(daemon, 4, publish_each_layout, cases)


def publish_on_nodes(directories, layout):
    state = sharded(layout, 7).state_dict()
    with counting_gathers() as gathers:
        publish("policy", state, version=1, dir=directories[dist.get_rank() // 2])
    return gathers.call_count


@pytest.mark.parametrize(
    ("layout", "gathers"),
    [({"dp": 4}, [9] * 4), ({"replica": 2, "dp": 2}, [0] * 4), ({"dp": 2, "tp": 2}, [9, 4] * 2)],
)
def test_each_node_gets_a_whole_copy_and_gathers_only_what_it_lacks(start_daemon, layout, gathers):
    nodes = [start_daemon(), start_daemon()]
    directories = [node.dir for node in nodes]
    assert run_ranks(nodes[0], 4, publish_on_nodes, directories, layout) == gathers
    for directory in directories:
        assert fetched(dir=directory) == describe(new_model(7).state_dict().items())


def in_every_state():
    """Each DTensor, with what it stands for."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = torch.arange(35.0).view(5, 7)
    rows = distribute_tensor(whole, mesh, [Shard(0), Replicate()])
    return {
        "partial": (DTensor.from_local(whole, mesh, [Partial(), Partial("avg")]), 2 * whole),
        "twice by rows": (distribute_tensor(whole, mesh, [Shard(0), Shard(0)]), whole),
        "both ways": (distribute_tensor(whole, mesh, [Shard(1), Shard(0)]), whole),
        "on a part of the mesh": (distribute_tensor(whole, mesh["tp"], [Shard(1)]), whole),
        "transposed": (rows.T, whole.T),
        "in a graph": (nn.Parameter(rows) * 2, 2 * whole),
        "in flight": (rows.redistribute(placements=[Replicate()] * 2, async_op=True), whole),
        "plain and in flight": (all_reduce(whole, "sum", mesh["dp"]), 2 * whole),
        "scalar": (rows.sum(), whole.sum()),
        "empty": (distribute_tensor(whole[:0], mesh, [Shard(0), Shard(1)]), whole[:0]),
    }


def publish_and_send_every_state():
    pairs = in_every_state()
    publish("policy", ((name, given) for name, (given, _) in pairs.items()), version=1)
    state = {name: given for name, (given, _) in in_every_state().items()}
    send("stream", state, readers=int(dist.get_rank() == 0))
    return describe((name, whole) for name, (_, whole) in pairs.items())


def received():
    return describe(receive("stream"))


@pytest.mark.oldest
def test_dtensors_in_every_state_are_carried(daemon, fork):
    reader = fork(received)
    expected = run_ranks(daemon, 4, publish_and_send_every_state)[0]
    assert fetched() == reader.result() == expected
    unpublish("policy")


def publish_with_a_fault_on_one_rank(faulty):
    state = sharded({"dp": 2}, 7).state_dict()
    with torch.device("meta"):
        no_data = DTensor.from_local(torch.ones(2), state["0.bias"].device_mesh, [Shard(0)])
    publish("policy", state, version=1)
    for change, error, words in (
        ({"tensors": {"step": 7} | state}, commpool.InvalidArgument, "'step': it is a int"),
        ({"tensors": state | {"w": no_data}}, commpool.InvalidArgument, "'w'.*meta"),
        ({"tensors": state | {"w": torch.ones(1)}}, commpool.RankMismatch, "'w', which only one"),
        ({"dtype": torch.float16}, commpool.RankMismatch, "'0.weight'.*float16"),
        ({"version": 3}, commpool.RankMismatch, "the version"),
        ({"device": "meta"}, commpool.InvalidArgument, "no pool"),
        ({"dir": "/nowhere", "timeout": 0.1}, commpool.Unavailable, "/nowhere"),
    ):
        options = {"tensors": state, "version": 2} | (change if dist.get_rank() == faulty else {})
        with pytest.raises(error, match=words):
            publish("policy", **options)
    tensors = None if dist.get_rank() == faulty else state
    with pytest.raises(commpool.InvalidArgument, match="cannot send a NoneType"):
        publish("policy", tensors, version=2, group=dist.group.WORLD)
    large = state | {"large": torch.zeros(1).expand(1 << 30)}
    with pytest.raises(commpool.OutOfMemory):
        publish("policy", large, version=2)
    assert fetch("policy").version == 1
    publish("policy", state, version=2)


@pytest.mark.parametrize("faulty", [0, 1])
def test_one_ranks_fault_is_every_ranks_error_and_a_retry_is_safe(start_daemon, faulty):
    daemon = start_daemon("--host-limit", "64MiB")
    run_ranks(daemon, 2, publish_with_a_fault_on_one_rank, faulty)
    assert fetched(dir=daemon.dir) == describe(new_model(7).state_dict().items())


def publish_until_a_rank_dies(dying, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = int(dying)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    state = sharded({"dp": 2}, 7).state_dict()
    publish("policy", state, version=1)
    if dying:
        with mock.patch("commpool.torch._weights.memory.copy", side_effect=lambda *_, **__: die()):
            publish("policy", state, version=2)
    with pytest.raises(commpool.Unavailable, match="another rank does not answer"):
        publish("policy", state, version=2)


def test_a_rank_that_dies_half_way_leaves_the_version_before(fork, tmp_path):
    living, dying = (fork(publish_until_a_rank_dies, dies, tmp_path) for dies in (False, True))
    assert dying.was_killed()
    living.result()
    assert fetch("policy").version == 1
    assert fetched() == describe(new_model(7).state_dict().items())
    unpublish("policy")


def publish_on_gpus():
    state, whole = sharded({"dp": 2}, 7).state_dict(), describe(new_model(7).state_dict().items())
    for where, count in ("cpu", 0), ("cuda:0", 0), ("cuda", 9):
        with counting_gathers() as gathers:
            publish("policy", state, version=count, device=where)
        assert gathers.call_count == count
        assert fetched(device=where) == whole
        dist.barrier()


def test_gpu_ranks_publish_to_the_host_to_one_gpu_or_each_to_its_own(gpus):
    run_ranks(gpus, 2, publish_on_gpus)


def publish_merged_shards():
    state, whole = sharded({"dp": 2}, 7).state_dict(), new_model(7).state_dict()

    def merged():
        for name, tensor in state.items():
            yield name, tensor.add_(1)
            tensor.copy_(torch.zeros_like(tensor))

    del state["5.weight"], whole["5.weight"]
    publish("policy", merged(), version=1)
    assert describe(fetch("policy").items()) == describe((k, x + 1) for k, x in whole.items())
    dist.barrier()


def publish_whole_tensors():
    def private_bytes():
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def gathered():
        before = private_bytes()
        for index in range(16):
            yield str(index), buffer.fill_(index)
        grown.append(private_bytes() - before)

    buffer, grown = torch.ones(1 << 20), []
    publish("policy", gathered(), version=1, group=dist.group.WORLD)
    assert [int(each[-1]) for each in fetch("policy").values()] == [*range(16)]
    assert grown[0] < 2 * buffer.nbytes
    dist.barrier()


@pytest.mark.parametrize("body", [publish_merged_shards, publish_whole_tensors])
def test_an_iterator_is_stored_as_it_was_yielded_and_not_in_private_memory(daemon, body):
    run_ranks(daemon, 2, body)


def carry_offloaded_shards():
    state = {name: x.cpu() for name, x in sharded({"dp": 2}, 7).state_dict().items()}
    whole = new_model(7).state_dict()
    cast = describe((k, x.bfloat16() if x.is_floating_point() else x) for k, x in whole.items())
    for where, given_as in ("cpu", iter), ("cuda", list), ("cuda", iter):
        with counting_gathers() as gathers:
            publish(
                "policy", given_as(state.items()), version=1, device=where, dtype=torch.bfloat16
            )
        assert all(call.args[0].dtype == torch.bfloat16 for call in gathers.call_args_list)
        with fetch("policy", device=where) as weights:
            assert describe((name, x.cpu()) for name, x in weights.items()) == cast
        dist.barrier()
    with ThreadPoolExecutor() as threads:
        got = threads.submit(lambda: describe(receive(f"to {dist.get_rank()}")))
        send(f"to {dist.get_rank()}", state, dtype=torch.bfloat16)
        assert got.result() == cast


def test_shards_on_the_host_go_anywhere_and_are_cast_before_a_gather(gpus):
    run_ranks(gpus, 2, carry_offloaded_shards)


PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
LAST = 3


def generate(model):
    prompt = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(PROMPT, return_tensors="pt")
    return model.generate(**prompt, max_new_tokens=12, do_sample=False)[0].tolist()


def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)


def train_and_publish(killed):
    model = pretrained()
    for part in *model.model.layers, model:
        fully_shard(part)
    for version in range(1, LAST + 1):
        publish("policy", model.state_dict(), version=version, ttl=600)
        assert killed.wait(120)


def serve(newer_than, killed=None):
    config = transformers.AutoConfig.from_pretrained(PRETRAINED)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with fetch("policy", newer_than=newer_than, timeout=120) as weights:
        if killed:
            model.load_state_dict(dict(list(weights.items())[:100]), strict=False)
            killed.set()
            die()
        assert weights["lm_head.weight"] is weights["model.embed_tokens.weight"]
        model.load_state_dict(weights)
    return generate(model)


def test_a_pretrained_model_reaches_an_engine_that_is_killed_on_the_way(start_daemon):
    daemon, killed = start_daemon("--host-limit", "2GiB"), context().Event()
    expected = generate(pretrained())
    with forking(daemon) as fork:
        first = fork(serve, 0, killed)
        run_ranks(daemon, 2, train_and_publish, killed)
        assert first.was_killed()
        assert fork(serve, LAST - 1).result() == expected
    assert "Paris" in transformers.AutoTokenizer.from_pretrained(PRETRAINED).decode(expected)
    wait_until(lambda: len(daemon.leases()) == 1)
