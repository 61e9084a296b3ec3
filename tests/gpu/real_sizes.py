"""The bundle's steps that move as many bytes as real jobs do, and check every one of them."""

import argparse
import contextlib
import functools
import os
from collections.abc import Iterator

import switch
import torch
from answers import record
from layout import Daemon
from table import Row, record_table, seconds, size
from turns import seconds_of

import commpool.torch
from commpool.torch import Region

MiB, GiB = 1 << 20, 1 << 30
DEVICE = torch.device("cuda:0")


@contextlib.contextmanager
def default_daemon(flags: list[str]) -> Iterator[None]:
    with Daemon(*flags) as daemon:
        os.environ.update(daemon.settings)
        yield


def finished(work) -> float:
    """The seconds until the GPU has done it."""
    torch.cuda.synchronize()
    return seconds_of(lambda: (work(), torch.cuda.synchronize()))


def switches(flags: list[str], small: bool) -> None:
    """Each side has 40 GiB or $SWITCH_GIB, and at most half of the card or a third of the host."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    most = min(int(os.getenv("SWITCH_GIB", "40")) * GiB, torch.cuda.mem_get_info()[1] / 2, host / 3)
    total = 24 * MiB if small else round(most / GiB) * GiB
    found = {}
    for section, name, value in switch.measure(
        ["--gpu-limit", "42MiB", *flags] if small else flags, total, 1 if small else 3
    ):
        record(section, name, value)
        found[name] = value
    record_table("Switches", switch.rows(found))


def weights(flags: list[str], small: bool) -> None:
    """As many tensors as Llama-3-8B has, and as many bytes, through the host pool."""
    count, length = (3, 1 << 18) if small else (291, 27_600_000)
    wide = {str(i): torch.randn(length, device=DEVICE) for i in range(count)}
    narrow = {name: tensor.bfloat16() for name, tensor in wide.items()}
    engine = {name: torch.empty_like(tensor) for name, tensor in narrow.items()}
    times = {}

    def timed(name, work):
        times[name] = finished(work)
        record("times", name, times[name])

    def load():
        with commpool.torch.fetch("policy") as version:
            for name, tensor in version.items():
                engine[name].copy_(tensor)

    def publish_and_load(how, state, version, **options):
        for name, tensor in wide.items():  # Or an older version would pass for this one.
            narrow[name].copy_(tensor.add_(1))
        publish = functools.partial(commpool.torch.publish, "policy", state, version=version)
        timed(f"publish, {how}", lambda: publish(**options))
        timed(f"fetch and load, {how}", load)
        assert all(torch.equal(engine[name], narrow[name]) for name in narrow), "wrong weights"

    with default_daemon(flags):
        publish_and_load("the first version", narrow, 1)
        commpool.torch.publish("policy", narrow, version=2)  # The two slabs then take turns.
        publish_and_load("a later version", narrow, 3)
        publish_and_load("a later version, cast from float32", wide, 4, dtype=torch.bfloat16)
    pinned = torch.empty(length, dtype=torch.bfloat16, pin_memory=True)
    timed("the same bytes to pinned memory", lambda: [pinned.copy_(t) for t in narrow.values()])
    timed("the same bytes from pinned memory", lambda: [t.copy_(pinned) for t in engine.values()])

    def row(measure, name, direction):
        peer = f"the same bytes {direction} pinned memory"
        return Row(measure, seconds, times[name], peer, times[peer])

    what = f"`publish` of {size(2 * count * length)} in bfloat16, from the GPU to the host pool"
    record_table(
        "Weights",
        [
            row(what, "publish, a later version", "to"),
            row("The same, cast from float32", "publish, a later version, cast from float32", "to"),
            row("The same, the first version", "publish, the first version", "to"),
            row("`fetch`, and a copy into the GPU", "fetch and load, a later version", "from"),
        ],
    )


def llama(flags: list[str], small: bool) -> None:
    """It is built and warmed up in a block, where torch also makes what it keeps for itself."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, layers = (64, 2) if small else (2048, 16)
    config = LlamaConfig(
        vocab_size=16 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
    )
    prompt = torch.arange(3, 11, device=DEVICE)[None]

    def products() -> torch.Tensor:
        """Long and thin ones, for which cuBLAS and cuBLASLt use their workspaces."""
        ones = torch.ones(16, 256 if small else 65536, dtype=torch.bfloat16, device=DEVICE)
        return torch.addmm(ones[0, :16], ones, ones.T) + ones @ ones.T

    def tokens() -> list[int]:
        return model.generate(prompt, max_new_tokens=16, do_sample=False)[0].tolist()

    with default_daemon(flags):
        region = Region("llama", DEVICE)
        with region, DEVICE:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            before, expected = tokens(), products().cpu()
        assert region.nbytes >= sum(p.nbytes for p in model.parameters()), "it is not in the region"
        region.suspend()
        assert products().cpu().equal(expected), "a product that has no tensor in the region"
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        record(
            "sizes",
            "what torch keeps after a product",
            torch.cuda.memory_allocated() - used(region),
        )
        record("sizes", "the card's used memory, with a Llama's process asleep", total - free)
        region.resume()
        assert tokens() == before, "other tokens after a resume"


def used(region: Region) -> int:
    """What torch counts as allocated in a region."""
    stats = region.stats()
    inside = range(stats.base, stats.base + stats.address_bytes)
    return sum(s["allocated_size"] for s in torch.cuda.memory_snapshot() if s["address"] in inside)


def across_chunks(flags: list[str], small: bool) -> None:
    """Copies, fills and products on a tensor of two and a half chunks, beside a stock one."""
    with default_daemon(["--gpu-limit", "64MiB", *flags] if small else flags):
        region = Region("across", DEVICE)
        rows = 5 * region.stats().chunk_bytes // 4 // 1024
        stock = torch.randn(rows, 1024, dtype=torch.bfloat16, device=DEVICE)
        other = stock[:8].T.contiguous()
        ours = region.empty(stock.shape, dtype=stock.dtype).copy_(stock)
        region.suspend()
        region.resume()
        assert ours.equal(stock), "a copy within the GPU"
        assert (ours @ other).equal(stock @ other), "a product"
        on_host = ours.cpu()
        assert on_host.equal(stock.cpu()), "a copy to the host"
        assert not ours.zero_().any(), "a fill"
        assert ours.copy_(on_host).equal(stock), "a copy from the host"


def malloc_async(flags: list[str], small: bool) -> None:
    """Under torch's other allocator, each way into a region works or is refused by name."""
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"

    def in_a_block(region):
        with region:
            return torch.ones(MiB, device=DEVICE)

    def adopted(region):
        region.adopt(tensor := torch.ones(MiB, device=DEVICE))
        return tensor

    def from_empty(region):
        return region.empty(MiB).fill_(1)

    with default_daemon(flags):
        for way in in_a_block, adopted, from_empty:
            region, outcome = Region(way.__name__, DEVICE), "works"
            try:
                tensor = way(region)
                region.suspend(keep=False)
                region.resume()
                assert not tensor.any(), f"{way.__name__}: the tensor is not in the region"
            except commpool.Unsupported as error:
                outcome = f"refused: {error}"
            record("checks", f"with cudaMallocAsync, {way.__name__}", outcome)


STEPS = {
    "switch": switches,
    "weights": weights,
    "llama": llama,
    "across-chunks": across_chunks,
    "malloc-async": malloc_async,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the daemon.")
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("--small", action="store_true", help="for the simulated GPU")
    options, daemon_flags = parser.parse_known_args()
    STEPS[options.step](daemon_flags, options.small)
