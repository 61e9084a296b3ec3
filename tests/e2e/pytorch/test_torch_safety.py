"""Mistakes with regions and turns are errors that name their cause, and never wrong answers."""

import copy
import io
import os
import signal
import threading
import warnings

import pytest
import torch
from simulated_gpu import count
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.multiprocessing.reductions import reduce_tensor

import commpool
from commpool.torch import Region, Turn
from harness import MiB, wait_until
from llama import Llama
from ranks import join, run_ranks
from training import TINY, ddp_model, outcome, plain_steps

NEW_TORCH = pytest.mark.skipif(torch.__version__ < "2.16", reason="it cannot guard a storage")


@pytest.fixture
def on_gpu(start_gpus):
    def run(function, *arguments, **env):
        daemon = start_gpus("--gpu-limit", "128MiB", **env)
        return run_ranks(daemon, 1, function, *arguments, joined=False)[0]

    return run


def linear(size=8, device="cuda"):
    return nn.Linear(size, size, bias=False, device=device)


def touching_what_is_suspended(lazy):
    region, model, x = Region("state"), nn.Sequential(linear()), torch.ones(8, device="cuda")
    region.adopt(model)
    with region:
        in_block = torch.ones(8, device="cuda")
    compiled, view = torch.compile(model, backend="eager"), model[0].weight[1:]
    made, expected = region.empty(8).fill_(1), compiled(x).tolist()
    turn = Turn(region, lazy=lazy)
    turn.release()
    for use in model.state_dict, lambda: model.load_state_dict({}), lambda: compiled(x):
        with pytest.raises(commpool.FailedPrecondition, match="region state is suspended"):
            use()
    uses = [str, torch.Tensor.cpu, torch.sum, copy.deepcopy, lambda t: torch.save(t, io.BytesIO())]
    for tensor in in_block, made, view.detach():
        for use in uses:
            with pytest.raises(RuntimeError, match="region state is suspended"):
                use(tensor)
    with turn.take():
        assert compiled(x).tolist() == expected
        assert (in_block + made).eq(2).all()


@NEW_TORCH
@pytest.mark.parametrize("lazy", [False, True])
def test_every_use_of_a_suspended_tensor_names_its_region(on_gpu, lazy):
    on_gpu(touching_what_is_suspended, lazy)


def nesting_and_interrupting():
    region = Region("state")
    data = region.empty(20 * MiB, dtype=torch.uint8).fill_(3)
    turn, other = Turn(region), Turn(region)
    with turn.take():
        for inner in turn, other:
            with inner.take():
                pass
            assert not region.suspended
    assert region.suspended
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        turn.take(30)
    assert (region.suspended, region.stats().resident_bytes) == (True, 0)
    with turn.take(30):
        assert data.eq(3).all()


def test_an_inner_block_keeps_the_turn_and_ctrl_c_gives_it_back(on_gpu):
    on_gpu(nesting_and_interrupting, COMMPOOL_SIM_HOST_LINK_BYTES_PER_SECOND=2e7)


def failing_on_one_rank():
    state, cache = Region("state"), Region("cache", keep=False)
    tensors = [each.empty(8 * MiB, dtype=torch.uint8).fill_(5) for each in (state, cache)]
    turn = Turn(state, cache, process_group=torch.distributed.group.WORLD)
    with pytest.raises(commpool.Error, match="rank 1"):
        turn.release(10)
    assert all(tensor.eq(5).all() for tensor in tensors)
    turn.release(10)


def with_a_bad_link_on_rank_1():
    if os.environ["RANK"] == "1":
        os.environ["COMMPOOL_SIM_FAIL"] = "cuMemcpyDtoHAsync:1:1"
    join()
    failing_on_one_rank()


def test_a_copy_that_fails_on_one_rank_undoes_the_release_on_all(gpus):
    run_ranks(gpus, 2, with_a_bad_link_on_rank_1, joined=False)


def sizing(size):
    model, state = linear(2048, "cpu"), Region("state")  # 16 MiB, and twice that for Adam.
    optimizer, turn = torch.optim.Adam(model.parameters()), Turn(state, size=size, lazy=True)
    room = []
    with warnings.catch_warnings(record=True, action="always") as warned:
        for step in range(3):
            with turn.take(timeout=float("inf")):
                if step == 0:
                    state.adopt(model, optimizer)
                try:
                    commpool.connect().claim("16MiB", "cuda:0").release()
                    room.append(True)
                except commpool.OutOfMemory:
                    room.append(False)
                model(torch.ones(2048, device="cuda")).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    assert (state.nbytes, count("bytes_to_host")) == (48 * MiB, 0)
    return room, [str(each.message) for each in warned if "commpool" in str(each.message)]


@pytest.mark.oldest
def test_a_turn_sizes_itself_or_warns_with_its_peak(on_gpu):
    room, warned = on_gpu(sizing, "auto")
    assert (room[0], room[-1], warned) == (False, True, [])
    assert "has a size of 20.0 MiB, but used" in on_gpu(sizing, "20MiB")[1][0]


class Wrapped(torch.optim.Optimizer):
    """As accelerate's and torchtitan's are, it only passes its calls on."""

    def __init__(self, *optimizers):
        self.optimizers = list(optimizers)


class Remembering(nn.Linear):
    def forward(self, batch):
        self.latest, self.table = batch, torch.ones(MiB, device="cuda")
        return super().forward(batch)


def adopting_all_and_no_more():
    model = Remembering(8, 8, device="cuda")
    master = torch.ones(MiB, device="cuda", requires_grad=True)
    optimizer, data = torch.optim.Adam([master]), torch.ones(100, 8, device="cuda")
    region = Region("state")
    region.adopt(model, Wrapped(optimizer))
    master.grad = torch.ones_like(master)
    optimizer.step()
    for batch in data[:4], data:
        model(batch)
        region.suspend()
        assert data.eq(1).all()
        assert torch.cuda.memory_allocated() < MiB or torch.__version__ < "2.16"
        region.resume()
    assert region.nbytes >= 20 * MiB


@pytest.mark.oldest
def test_adopt_takes_master_weights_and_own_tables_but_not_the_callers_data(on_gpu):
    on_gpu(adopting_all_and_no_more)


def refusing():
    region, shared, model = Region("state"), torch.ones(8, device="cuda"), linear()
    reduce_tensor(shared)
    with pytest.raises(commpool.InvalidArgument, match="shared with other processes"):
        region.adopt(model, shared)
    assert region.nbytes == 0
    with pytest.raises(
        commpool.Unsupported, match="CUDA IPC cannot share a tensor of region state"
    ):
        reduce_tensor(region.empty(8))
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(shared)
    with pytest.raises(commpool.InvalidArgument, match="a CUDA graph exists"):
        region.adopt(model)
    del graph
    region.adopt(model)
    on_host = linear(device="cpu")
    view = on_host.weight.detach().numpy()
    with pytest.raises(commpool.InvalidArgument, match="a NumPy array"):
        Region("host", "cpu").adopt(on_host)
    assert view.shape == (8, 8)


def test_adopt_refuses_what_another_has_the_address_of(on_gpu):
    on_gpu(refusing)


def fsdp1_model():
    torch.manual_seed(0)
    precision = MixedPrecision(torch.bfloat16)
    return FullyShardedDataParallel(Llama(TINY).cuda(), mixed_precision=precision)


def between_turns(make):
    def train(model, region=None):
        for loss in plain_steps(model):
            with torch.no_grad():
                model(torch.zeros(1, 4, dtype=torch.long, device="cuda"))
            if region:
                region.suspend()
                region.resume()
            yield loss

    stock, model, region = outcome(make(), train), make(), Region("state")
    region.adopt(model)
    assert outcome(model, lambda model: train(model, region)) == stock
    return region.stats().live_bytes, sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize(("make", "copies"), [(fsdp1_model, 1), (ddp_model, 2)])
def test_fsdp1_and_ddps_buckets_are_adopted_and_train_as_stock(gpus, make, copies):
    live, parameters = run_ranks(gpus, 2, between_turns, make)[0]
    assert live >= copies * parameters


def changing_a_frozen_region():
    region, model = Region("reference", frozen=True), linear(1024)
    region.adopt(model)

    def copied():
        region.suspend()
        size = region.stats().copied_bytes
        region.resume()
        return size

    assert (copied(), copied()) == (4 * MiB, 0)
    model.weight.data[-1, -1] = 7
    assert (copied(), copied(), model.weight[-1, -1].item()) == (2 * MiB, 0, 7)
    tensors = []
    for value in 1, 2:
        with region:
            tensors.append(torch.full((9,), value, device="cuda"))
        copied()
    assert [tensor.sum().item() for tensor in tensors] == [9, 18]


def test_a_frozen_region_notices_a_changed_tensor_and_a_new_one(on_gpu):
    on_gpu(changing_a_frozen_region)


def freeing_and_capturing():
    region, counter = Region("state"), torch.zeros(1, device="cuda")
    box = [region.empty(2 * MiB)]
    with region:
        box.append(torch.empty(4 * MiB, device="cuda"))
        graph = torch.cuda.CUDAGraph()

        def capture():
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                counter.add_(torch.rand(1, device="cuda") + 1)
                (dropper := threading.Thread(target=box.clear)).start()
                dropper.join()

        with pytest.warns(RuntimeWarning, match="graph's memory stays outside"):
            capture()
    wait_until(lambda: region._region.nbytes == 0)  # With no call that would trim it.
    region.suspend()
    graph.replay()
    assert counter.item() >= 1


@pytest.mark.oldest
def test_a_free_breaks_no_capture_and_its_memory_goes_back_by_itself(on_gpu):
    on_gpu(freeing_and_capturing)
