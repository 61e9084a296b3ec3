"""GPU leases through a restart of the daemon, on the simulated driver."""

import contextlib

import pytest

from client_process import Client
from harness import MiB, refused, stopped, wait_until

SETUP = """
import simulated
from communicators import join, leave, new_id
driver = simulated.Driver()
stream = driver.new_stream()

def fill(buffer, byte):
    driver.fill(simulated.address_of(buffer.__dlpack__()), 4, byte, stream)
    driver.synchronize(stream)

def read(buffer):
    copy = driver.read(simulated.address_of(buffer.__dlpack__()), 4, stream)
    driver.synchronize(stream)
    return list(copy.raw)
"""


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(sim=True)


@pytest.fixture
def on_gpu(daemon):
    """Starts clients, each with the GPU of the given number as its cuda:0."""

    def start(gpu=0):
        client = clients.enter_context(Client(daemon, CUDA_VISIBLE_DEVICES=str(gpu)))
        client(SETUP)
        return client

    with contextlib.ExitStack() as clients:
        yield start


def together(ranks, code):
    for rank in ranks:
        rank.begin(code)
    return [rank.result() for rank in ranks]


@pytest.fixture
def ranks(on_gpu):
    """The two ranks of a group, each with a deposited, registered slab."""
    ranks = [on_gpu(0), on_gpu(1)]
    for number, rank in enumerate(ranks):
        rank(f"rank = {number}")
    for name in "world", "side":
        together(ranks, f"{name} = join({ranks[0]('new_id()')!r}, rank, 2)")
    options = "rank=rank, size=2, exchange_communicator=side"
    together(ranks, f"group = session.group('dp', 'cuda:0', {options})")
    together(ranks, f"group.add_communicator(world, 'world'); group.reserve({2 * MiB})")
    return ranks


def described(daemon):
    keys = ["id", "pool", "state", "holders", "origin", "registration", "communicators", "group_id"]
    return [{key: lease[key] for key in keys} for lease in daemon.leases()]


def test_registered_and_deposited_slabs_stay_so_and_the_group_can_register_more(daemon, ranks):
    together(ranks, "buffer = group.acquire(4); fill(buffer, 7)")
    before = described(daemon)
    assert [(each["origin"], each["communicators"]) for each in before] == 2 * [
        ("SLAB_ORIGIN_CLIENT", ["world"])
    ]
    daemon.restart()
    assert described(daemon) == before

    together(ranks, f"group.reserve({4 * MiB})")
    assert [each["registration"] for each in described(daemon)] == 4 * ["REGISTRATION_LOCAL"]
    assert together(ranks, "read(buffer)") == 2 * [[7, 7, 7, 7]]
    together(ranks, "group.close()")
    wait_until(lambda: [pool["leased_bytes"] for pool in daemon.pools()] == [0, 0, 0])


@pytest.mark.parametrize("when", ["before", "in the gap", "afterwards"])
def test_dead_ranks_registered_slab_drains_until_its_peer_lets_go(daemon, ranks, when):
    def states():
        return sorted(daemon.states().values())

    with stopped(ranks[0].pid):
        if when == "before":
            ranks[1].kill()
            wait_until(lambda: states() == ["ACTIVE", "DRAINING"])
        with daemon.away():
            if when == "in the gap":
                ranks[1].kill()
        ranks[1].kill()
        wait_until(lambda: states() == ["ACTIVE", "DRAINING"])
        daemon.restart()
        assert states() == ["ACTIVE", "DRAINING"]
    ranks[0]("session.claim(1, timeout=10).release(); group.abandon()")  # Once it has reconnected.
    daemon.restart()
    assert states() == ["DRAINING", "DRAINING"]  # NCCL still holds both.
    ranks[0]("leave(world)")
    wait_until(lambda: states() == [])


@pytest.mark.parametrize("error", [802, 100], ids=["not_ready", "no_device"])
def test_a_daemon_that_finds_no_gpu_leaves_the_gpu_leases_to_the_next(daemon, ranks, error):
    before = described(daemon)
    daemon.end()
    with pytest.raises(AssertionError, match="commpoold exited with 1"):
        daemon.start(prefix=["env", f"COMMPOOL_SIM_FAIL=cuInit:0:{error}"])
    daemon.start()
    assert described(daemon) == before


def test_group_that_closed_in_the_gap_leaves_nothing_draining(daemon, ranks):
    with daemon.away():
        together(ranks, "group.close()")
    wait_until(lambda: daemon.leases() == [])


def test_published_gpu_buffer_is_handed_back(daemon, on_gpu):
    writer, reader = on_gpu(), on_gpu()
    writer("buffer = session.create('weights', 4, 'cuda:0'); fill(buffer, 9); buffer.publish()")
    daemon.restart()
    reader("buffer = session.open('weights', 'cuda:0', timeout=10)")
    assert reader("read(buffer)") == [9, 9, 9, 9]


def test_process_that_can_no_longer_open_the_gpu_keeps_its_slabs_and_gets_no_more(
    daemon, on_gpu, tmp_path
):
    client = on_gpu()
    client("kept = session.group('kept', 'cuda:0').acquire(4); fill(kept, 5)")
    client("group = session.group('dp', 'cuda:0'); group.acquire(4).release()")
    assert len(daemon.leases()) == 2
    daemon.end()
    daemon.start("--device-nodes", tmp_path)
    with refused("PermissionDenied", str(tmp_path)):
        client(f"group.acquire({8 * MiB})")
    assert client("group.stats().slabs") == 1
    assert len(daemon.leases()) == 2
    assert client("read(kept)") == [5, 5, 5, 5]
    client("session.claim(1)")
