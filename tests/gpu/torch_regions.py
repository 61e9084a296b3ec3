"""The checks of torch_checks.py for regions and turns. Each is called on both ranks."""

import torch
import torch.distributed as dist
from torch_cuda_features import SLOW_CYCLES, MiB
from torch_features import assert_equal, own_leases, sharded

import commpool.torch
from commpool.torch import Region, Turn


def there_and_back(*regions: Region) -> None:
    for region in regions:
        region.suspend()
    for region in regions:
        region.resume(timeout=30)


def train_between_turns(device: torch.device) -> None:
    """An FSDP2 model and Adam, whose state is made later, leave the device after each step."""

    def step(model, adam, seed):
        tokens = torch.randint(64, (2, 9), generator=torch.Generator().manual_seed(seed))
        adam.zero_grad()  # So the gradients are there at the release.
        loss = model(tokens.to(device))
        loss.backward()
        adam.step()
        return loss.detach().cpu()

    stock, model = sharded(device), sharded(device)
    theirs, ours = (torch.optim.Adam(each.parameters()) for each in (stock, model))
    state = Region("state", device)
    state.adopt(model, ours)
    with commpool.torch.install(model) as pool:
        turn = Turn(state, pool, extra="8MiB")
        for seed in range(3):
            with turn.take(timeout=30):
                assert_equal([step(model, ours, seed)], [step(stock, theirs, seed)])
            kinds = {lease["kind"] for lease in own_leases()}
            assert kinds == {"LEASE_KIND_PARKED" if device.type == "cuda" else "LEASE_KIND_REGION"}
        state.resume(timeout=30)
        assert_equal(*([p.to_local() for p in each.parameters()] for each in (model, stock)))
    state.close()


def graph_replays_after_a_resume(device: torch.device) -> None:
    kept, dropped = Region("kept", device), Region("dropped", device, keep=False)
    weights = kept.empty(MiB).fill_(2)
    with dropped:
        cache = torch.ones(MiB, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache += weights
    graph.replay()
    assert cache.eq(3).all()
    there_and_back(kept, dropped)
    graph.replay()
    assert cache.eq(2).all()
    kept.close()
    dropped.close()


def suspend_waits_for_slow_streams(device: torch.device) -> None:
    region, side = Region("late", device), torch.cuda.Stream(device)
    tensor = region.empty(MiB).zero_()
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
        tensor.fill_(7)
    there_and_back(region)
    assert tensor.eq(7).all()
    region.close()


def collectives_on_a_region(device: torch.device) -> None:
    """On a group from before the block, one from after it, and one made while it is suspended."""
    region, groups = Region("reduced", device), [dist.group.WORLD]
    with region:
        tensors = [
            torch.ones(size, device=device) for size in (8, 3 * region.stats().chunk_bytes // 8)
        ]
        dist.all_reduce(tensors[0].div_(dist.get_world_size()))
    tensors.append(region.empty(MiB).fill_(1))
    groups.append(dist.new_group())
    for _ in range(2):
        for group in groups:
            for tensor in tensors:
                dist.all_reduce(tensor, group=group)
                assert tensor.div_(group.size()).eq(1).all()
        region.suspend()
        groups.append(dist.new_group())
        region.resume(timeout=30)
    for group in groups[1:]:
        dist.destroy_process_group(group)
    del tensors, tensor
    region.close()
    assert not own_leases(), "a closed region with no tensors holds a lease"


CHECKS = [train_between_turns]
CUDA_CHECKS = [
    graph_replays_after_a_resume,
    suspend_waits_for_slow_streams,
    collectives_on_a_region,
]
