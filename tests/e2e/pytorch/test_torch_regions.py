"""commpool.torch.Region and Turn, on the host and on simulated GPUs."""

import copy
import ctypes
import gc
import json
import os
import sys
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import commpool
from commpool.torch import Pool, Region, Turn
from commpool.torch._internals.memory import CAN_SWAP
from harness import COMMPOOLCTL, MiB, run, simulate, wait_until
from ranks import device, run_ranks

LIMITS = ("--gpu-limit", "64MiB", "--host-limit", "256MiB")
CHUNK = 2 * MiB
oldest = pytest.mark.oldest


@pytest.fixture
def on_gpu(start_gpus):
    """Runs a function in a process of its own."""
    return lambda function, *a, **env: run_ranks(
        start_gpus(*LIMITS, **env), 1, function, *a, joined=False
    )


@pytest.fixture(params=["cpu", "cuda"])
def anywhere(request, start_daemon, on_gpu):
    if request.param == "cuda":
        return on_gpu
    if not CAN_SWAP:
        pytest.skip("this torch cannot move a host tensor's storage")
    return lambda function: run_ranks(start_daemon(*LIMITS), 1, function, joined=False)


def status(command="status"):
    return json.loads(run(COMMPOOLCTL, command, "--json").stdout)


def leased():
    """On the host, and on this rank's device."""
    pools = status()["pools"]
    return [
        pools[at]["leased_bytes"] for at in (0, 0 if device().index is None else device().index + 1)
    ]


def is_in(region, tensor):
    return tensor.untyped_storage().data_ptr() in region._home.addresses


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 16))
    model[2].weight = model[0].weight
    model.table = torch.arange(4.0, device=device())
    return model.to(device())


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(4, device=device())).square().mean().backward()
    optimizer.step()


def adopts_in_place():
    model, stock = tied_model(), tied_model()
    adam, stock_adam = (torch.optim.Adam(each.parameters()) for each in (model, stock))
    parameters, view = list(model.parameters()), model[0].weight.detach()[2:, ::2]
    region = Region("state", device())
    region.adopt(model, adam)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert all(is_in(region, t) for t in [*model.state_dict().values(), model.table, view])
    assert model[2].weight is model[0].weight

    for _ in range(2):
        step(model, adam)
        step(stock, stock_adam)
        assert all(is_in(region, state["exp_avg"]) for state in adam.state.values())
        addresses = [p.data_ptr() for p in parameters]
        region.suspend()
        region.resume()
        assert addresses == [p.data_ptr() for p in parameters]
        assert all(is_in(region, p.grad) for p in parameters)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert torch.equal(view, stock[0].weight[2:, ::2])
    assert region.nbytes <= 2 * CHUNK

    adam.load_state_dict(copy.deepcopy(stock_adam.state_dict()))
    assert all(is_in(region, state["exp_avg"]) for state in adam.state.values())
    assert not is_in(region, copy.deepcopy(model)[0].weight)


@oldest
def test_adopting_keeps_objects_ties_and_views_and_follows_what_is_made_later(anywhere):
    anywhere(adopts_in_place)


def refuses_calls():
    model = tied_model()
    sgd, region = torch.optim.SGD(model.parameters()), Region("state", device())
    compiled = torch.compile(model, backend="eager")
    region.adopt(compiled, sgd)
    tokens = torch.arange(4, device=device())
    for _ in range(2):
        region.suspend()
    for call in (
        lambda: model(tokens),
        lambda: model[0](tokens),
        lambda: compiled(tokens),
        sgd.step,
        lambda: region.empty(1),
        lambda: region.adopt(model),
    ):
        with pytest.raises(commpool.FailedPrecondition, match=r"region state.* is suspended"):
            call()
    for _ in range(2):
        region.resume()
    step(model, sgd)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_calls_raise_while_it_is_suspended_and_twice_does_nothing(anywhere):
    anywhere(refuses_calls)


def shares_and_returns_chunks():
    region = Region("many", device())
    small = [region.empty(100) for _ in range(1000)]
    assert region.nbytes == leased()[1] == CHUNK
    large = region.empty(5 * CHUNK, dtype=torch.uint8)
    address = large.data_ptr()
    assert region.nbytes == leased()[1] == 6 * CHUNK
    del large
    assert region.nbytes == leased()[1] == CHUNK
    assert region.empty(4, CHUNK // 4).data_ptr() == address
    del small
    assert (region.nbytes, status("leases")["leases"]) == (0, [])
    with pytest.raises(commpool.OutOfMemory, match="more than the pool's limit"):
        region.empty(300 * MiB, dtype=torch.uint8)
    with pytest.raises(commpool.OutOfMemory, match="more than its device holds"):
        region.empty(1 << 46, dtype=torch.uint8)


def test_small_tensors_share_chunks_and_empty_chunks_go_back(anywhere):
    anywhere(shares_and_returns_chunks)


def keeps_or_not():
    on_gpu = device().type == "cuda"
    for keep, once in (True, None), (True, False), (False, None), (False, True):
        region = Region("either", device(), keep=keep)
        tensor = region.empty(CHUNK // 2).fill_(3)
        kept = keep if once is None else once
        region.suspend(keep=once)
        assert leased() == [2 * CHUNK * kept, 2 * CHUNK * (kept and not on_gpu)]
        region.resume()
        assert tensor.eq(3 * kept).all()
        assert region.stats().copied_bytes == 2 * CHUNK * (kept and on_gpu)
        region.close()
        assert tensor.eq(3 * kept).all()
        del tensor
        wait_until(lambda: leased() == [0, 0])


def test_what_is_not_kept_comes_back_as_zeros(anywhere):
    anywhere(keeps_or_not)


def refuses_to_adopt():
    region, other = Region("one", device()), Region("two", device())
    for thing, words in [
        (nn.Linear(2, 2, device="meta"), "it is on meta"),
        (other.empty(1), "it is in region two"),
        (torch.eye(2).to_sparse(), "its layout is|only plain tensors"),
        ("model", "not str"),
    ]:
        with pytest.raises(commpool.InvalidArgument, match=words):
            region.adopt(torch.ones(1, device=device()), thing)
    assert region.nbytes == 0


def test_what_cannot_be_adopted_is_named_before_anything_moves(anywhere):
    anywhere(refuses_to_adopt)


def adopts_on_a_full_card():
    tensors = [torch.full((3 * MiB,), i, device="cuda", dtype=torch.int32) for i in range(4)]
    Region("large", "cuda").adopt(tensors)
    assert [tensor[-1].item() for tensor in tensors] == [0, 1, 2, 3]


@oldest
def test_adopting_needs_room_for_only_one_more_tensor(on_gpu):
    on_gpu(adopts_on_a_full_card, COMMPOOL_SIM_GPU_BYTES=60 * MiB)


def leaves_a_graphs_gradients():
    model, region = nn.Linear(4, 1, device="cuda"), Region("state", "cuda")
    region.adopt(model)
    model.weight.grad = torch.zeros_like(model.weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.weight.grad += 1
    region.suspend()
    region.resume()
    graph.replay()
    assert model.weight.grad.eq(1).all()


def test_a_suspend_moves_no_tensor_that_a_graph_may_have(on_gpu):
    on_gpu(leaves_a_graphs_gradients)


def blocks_nest():
    outer, inner = Region("outer", "cuda"), Region("inner", "cuda", keep=False)
    found = []

    def make():
        found.append(torch.ones(100, device="cuda"))

    with outer:
        make()
        with inner:
            make()
            with outer:
                make()
            make()
        make()
        (thread := threading.Thread(target=make)).start()
        thread.join()
        with pytest.raises(commpool.FailedPrecondition, match="inside its block"):
            outer.suspend()
    make()
    homes = [[is_in(region, tensor) for tensor in found] for region in (outer, inner)]
    assert homes == [[1, 0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0, 0]]

    for _ in range(50):
        with outer:
            make()
    assert outer.nbytes == CHUNK
    with outer:
        large = torch.ones(3 * MiB, device="cuda") + 1
    assert outer.nbytes == 7 * CHUNK, "the temporary's chunks have not gone back"
    outer.suspend()
    with pytest.raises(commpool.FailedPrecondition, match="suspended"), outer:
        pass
    outer.resume()
    assert large.eq(2).all()
    del large
    wait_until(lambda: leased()[1] == 2 * CHUNK)
    with pytest.raises(torch.OutOfMemoryError), outer:
        torch.empty(100 * MiB, device="cuda")
    found.clear()
    assert outer.nbytes == inner.nbytes == 0


@oldest
def test_blocks_nest_and_give_back_what_is_freed(on_gpu):
    on_gpu(blocks_nest)


EXPANDABLE = """
import torch, commpool.torch
region, outside = commpool.torch.Region("state"), torch.ones(1 << 20, device="cuda")
assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
with region:
    inside = torch.full((1 << 20,), 2.0, device="cuda")
assert inside.data_ptr() in region._home.addresses
region.adopt(outside)
region.suspend()
region.resume()
assert (inside + outside).eq(3).all()
"""


@oldest
def test_a_region_works_with_torchs_expandable_segments(start_gpus):
    """In a new process, since torch reads the setting as it is imported."""
    daemon = start_gpus(*LIMITS, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    done = run(sys.executable, "-c", EXPANDABLE, env=daemon.env | simulate.torch_environment())
    assert done.returncode == 0, done.stderr


def frees_during_a_capture():
    region = Region("graph", "cuda")
    doomed, kept = region.empty(CHUNK), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del doomed
        for call in lambda: region.empty(1), region.suspend, region.__enter__:
            with pytest.raises(commpool.Unsupported, match="capturing"):
                call()
        kept += 1
    graph.replay()
    assert kept.item() == 1
    region.empty(1)
    assert region.nbytes == 0


def test_a_capture_is_not_disturbed(on_gpu):
    on_gpu(frees_during_a_capture)


def warns_of_what_is_left():
    region = Region("state", "cuda")
    with region:
        inside = torch.ones(10 * MiB, device="cuda")
    turn = Turn(region, extra="2MiB")
    with warnings.catch_warnings(action="error"), turn.take():
        torch.empty(12 * MiB, device="cuda")  # It is only cached.
    assert torch.cuda.memory_reserved() == inside.nbytes
    words = r"still holds 48\.0 MiB of cuda:0 .* has leased 0 B"
    with pytest.warns(RuntimeWarning, match=words) as caught, turn.take():
        left = torch.empty(12 * MiB, device="cuda")
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"), commpool.connect() as session:
        session.claim(left.nbytes, "cuda:0")
        turn.release()


@oldest
def test_a_release_empties_the_cache_and_warns_of_memory_that_is_not_leased(on_gpu):
    on_gpu(warns_of_what_is_left)


def releases_after_an_exception():
    region, pool = Region("kv", device(), keep=False), Pool(device=device())
    tensor = region.empty(1)
    pool.reserve("2MiB")
    with pytest.raises(ZeroDivisionError), Turn(region, pool, extra="1MiB").take() as turn:
        raise ZeroDivisionError(tensor.shape, turn.wanted)
    assert leased() == [0, 0]


def test_a_turn_is_released_after_an_exception_too(anywhere):
    anywhere(releases_after_an_exception)


def together(with_pool):
    region = Region("state", device())
    tensor = region.empty(4 * MiB).fill_(dist.get_rank())
    parts, options = [region], {"process_group": dist.group.WORLD}
    if with_pool:
        parts, options = [region, Pool()], {}
        parts[1].reserve("4MiB")
    turn, session = Turn(*parts, extra="4MiB", **options), commpool.connect()

    def rank_1_is_in_the_way(size, where, call, errors):
        claim = session.claim(size, where) if dist.get_rank() == 1 else None
        dist.barrier()
        before = region.suspended, leased()
        dist.barrier()  # The ranks share the host pool, and the call leases from it.
        with pytest.raises(errors):
            call()
        dist.barrier()
        assert (region.suspended, leased()) == before
        dist.barrier()
        if claim:
            claim.release()
        dist.barrier()

    rank_1_is_in_the_way("236MiB", "cpu", turn.release, commpool.OutOfMemory)
    turn.release()
    dist.barrier()
    rank_1_is_in_the_way("50MiB", device(), turn.take, commpool.OutOfMemory)
    rank_1_is_in_the_way("50MiB", device(), lambda: turn.take(0.1), commpool.Timeout)

    # A failure on one rank after both have their room.
    if dist.get_rank() == 1:
        ctypes.CDLL("libcuda.so.1").commpool_sim_fail(b"cuMemMap", ctypes.c_int64(3), 999)
    with pytest.raises(commpool.Error, match="rank 1"):
        turn.take(30)
    assert (region.suspended, leased()[1]) == (True, 0)

    with turn.take(30):
        dist.all_reduce(tensor)
        assert tensor.eq(1).all()
        assert leased()[1] == (24 if with_pool else 20) * MiB


@pytest.mark.parametrize("with_pool", [False, True])
def test_all_ranks_take_or_release_a_turn_or_none_does(start_gpus, with_pool):
    run_ranks(start_gpus(*LIMITS), 2, together, with_pool)


def forks():
    region = Region("state", "cpu")
    tensor = region.empty(4).fill_(5)
    if (pid := os.fork()) == 0:
        seen = tensor.numpy().sum()
        del tensor
        gc.collect()
        region.close()
        os._exit(int(seen))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 20
    assert (tensor.sum(), leased()[0]) == (20, region.nbytes)


def test_a_region_has_the_job_that_is_set_as_it_is_made(daemon, monkeypatch):
    regions = []
    for job in "first", "second":
        monkeypatch.setenv("COMMPOOL_JOB", job)
        regions.append(Region(job, "cpu", dir=daemon.dir))
    tensors = [region.empty(1) for region in regions]
    shown = {(lease["group"], lease["job"]) for lease in daemon.leases()}
    assert shown == {("first", "first"), ("second", "second")}
    del tensors
    for region in regions:
        region.close()


def test_a_forked_child_can_read_a_host_region_and_frees_nothing(daemon):
    run_ranks(daemon, 1, forks, joined=False)


@oldest
@pytest.mark.parametrize("ending", ["", "region.suspend()", "region.suspend(); region.close()"])
def test_a_process_can_exit_in_any_state(start_gpus, ending):
    daemon = start_gpus(*LIMITS)
    script = f"""
import torch, commpool.torch
region = commpool.torch.Region("state")
with region:
    inside = torch.ones(5, device="cuda")
made = region.empty(5)
{ending}
"""
    done = run(sys.executable, "-c", script, env=daemon.env | simulate.torch_environment())
    assert (done.returncode, done.stderr) == (0, "")
    wait_until(lambda: not daemon.leases())
