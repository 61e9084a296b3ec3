"""On the simulated GPU, torch gives the values and moves the bytes that it would on a real one."""

from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from simulated_gpu import count

from harness import GiB
from ranks import run_ranks

pytestmark = pytest.mark.oldest


def alike_calls(device):
    """Each call differs from the one before only in which arguments are the same, or are given."""
    x, y = torch.arange(64.0, device=device).view(2, 4, 8)
    rows = torch.tensor([1, 0], device=device)
    results = [torch.cat((x, x)), torch.cat((x, y)), x[rows], x[:, rows], x == x, x == y]
    results += [torch.isclose(x, torch.where(x < 5, x, y))]
    return [result.tolist() for result in results]


def products_with_a_wider_result():
    # 257 and the sums need more bits than bfloat16 has.
    left = torch.tensor([[256, 1]], dtype=torch.bfloat16, device="cuda")
    right = torch.ones(2, 1, dtype=torch.bfloat16, device="cuda")
    bias, wide = right[:1], {"out_dtype": torch.float32}
    out = torch.empty(1, 1, device="cuda")
    torch.mm(left, right, **wide, out=out)
    results = [
        out,
        torch.mm(left, right, **wide),
        torch.bmm(left[None], right[None], **wide),
        torch.addmm(bias, left, right, **wide, beta=3, alpha=2),
        torch.baddbmm(bias[None].float(), left[None], right[None], **wide, beta=2),
    ]
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.mm(left.float(), right.float(), out_dtype=torch.bfloat16)
    return [result.item() for result in results]


def bytes_of_casts():
    """For 100 numbers that go from float32 to bfloat16."""
    source, moved = torch.arange(100.0), {}
    for start, end, counter in ("cuda", "cpu", "bytes_to_host"), ("cpu", "cuda", "bytes_to_gpu"):
        for non_blocking in False, True:
            wide = source.to(start).view(10, 10).t()
            narrow = torch.empty(10, 10, dtype=torch.bfloat16, device=end)
            before = count(counter)
            narrow.copy_(wide, non_blocking=non_blocking)
            torch.cuda.synchronize()
            moved[end, non_blocking] = count(counter) - before
            assert narrow.t().flatten().tolist() == source.tolist()
    return moved


def computes():
    return alike_calls("cuda"), products_with_a_wider_result(), bytes_of_casts()


def test_operators_and_casts_follow_torch(gpus):
    [(alike, products, moved)] = run_ranks(gpus, 1, computes, joined=False)
    assert alike == alike_calls("cpu")
    assert products == [257, 257, 257, 517, 259]
    # A blocking copy casts on the CPU, and any other on the GPU.
    to_host = {("cpu", False): 400, ("cpu", True): 200}
    assert moved == to_host | {("cuda", False): 200, ("cuda", True): 400}


def moves_hollow_tensors():
    small = torch.full((4,), 3.0, device="cuda")
    on_host = torch.empty(GiB, dtype=torch.bfloat16, pin_memory=True)
    on_host[:4] = 5
    before = count("bytes_to_host")
    on_host.copy_(torch.ones(GiB, device="cuda"), non_blocking=True)
    torch.cuda.synchronize()
    return count("bytes_to_host") - before, on_host[:4].tolist(), small.tolist()


def test_a_hollow_copy_is_counted_and_moves_nothing(start_gpus):
    gpus = start_gpus(COMMPOOL_SIM_HOLLOW=1, COMMPOOL_SIM_SLOWDOWN=0)
    assert run_ranks(gpus, 1, moves_hollow_tensors, joined=False) == [(2 * GiB, [5] * 4, [3] * 4)]


def shares_a_tensor():
    """The writer waits for nothing on its GPU, so only torch's event orders the reader after it."""
    host = dist.new_group(backend="gloo")
    message = [None]
    if dist.get_rank() == 0:
        tensor = torch.arange(8.0, device="cuda")[2:5].mul_(2)
        message = [bytes(ForkingPickler.dumps(tensor))]
    dist.broadcast_object_list(message, group=host)
    if dist.get_rank() == 1:
        tensor = ForkingPickler.loads(message[0])
        seen = tensor.tolist()
        tensor.add_(1)
        del tensor
    dist.barrier(host)
    if dist.get_rank() == 0:
        seen = tensor.tolist()
    return seen, count("cuIpcOpenMemHandle"), count("cuIpcCloseMemHandle")


def test_a_tensor_goes_through_torchs_own_ipc(gpus):
    assert run_ranks(gpus, 2, shares_a_tensor) == [([5, 7, 9], 0, 0), ([4, 6, 8], 1, 1)]
