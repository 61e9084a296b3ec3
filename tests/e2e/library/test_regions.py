"""Regions and turns between real processes, on a simulated GPU and with no torch."""

import contextlib
import json
import signal
import threading
import time

import pytest

import commpool
from client_process import Client
from control import Control
from harness import CallError, MiB, refused, stopped, wait_until
from raw_session import message
from scrape import Scrape
from switching import CHUNK, side, switch

GPU_CHUNKS = 20


class Card:
    """A daemon whose GPU fits 20 chunks, and the processes that share it."""

    def __init__(self, stack, daemon):
        self._stack, self.daemon = stack, daemon
        self.control = stack.enter_context(Control(daemon))

    def side(self, name, chunks, **options):
        return self._stack.enter_context(side(self.daemon, name, chunks, **options))

    def client(self):
        return self._stack.enter_context(Client(self.daemon))

    def pair(self, resident=16, parked=16, **options):
        second = self.side("second", parked, **options)
        second("region.suspend()")
        return self.side("first", resident, **options), second

    def chunks(self, field="leased_bytes"):
        """On the host, and on the GPU."""
        return [getattr(pool, field) // CHUNK for pool in self.control.list("pools")[:2]]

    def waits(self, count=1):
        wait_until(lambda: len(self.control.list("waiters")) == count)


@pytest.fixture
def start_card(start_gpus):
    with contextlib.ExitStack() as stack:

        def start(host_chunks=60, *flags, **env):
            limits = ["--gpu-limit", GPU_CHUNKS * CHUNK, "--host-limit", host_chunks * CHUNK]
            return Card(stack, start_gpus(*limits, *flags, **env))

        yield start


@pytest.fixture
def card(start_card):
    return start_card()


@pytest.mark.parametrize(("resident", "parked"), [(16, 16), (18, 7), (7, 18)])
def test_a_switch_needs_host_room_for_the_larger_side_and_four_chunks(start_card, resident, parked):
    card = start_card(max(resident, parked) + 4)
    sides = card.pair(resident, parked)
    for round in range(4):
        leaver, arriver = sides if round % 2 == 0 else reversed(sides)
        leaver(f"it.fill({round})")
        switch(card.control, leaver, arriver)
        assert arriver("it.is_intact()")
        assert card.chunks() == ([resident, parked] if round % 2 == 0 else [parked, resident])


def test_repeated_switches_make_and_pin_each_host_slab_once(card):
    first, second = card.pair()

    for _ in range(5):
        switch(card.control, first, second)
        switch(card.control, second, first)
    # How many of the 4 spare slabs exist depends on how far the leaver has ever been ahead.
    slabs = len(card.daemon.slab_fds())
    assert 16 <= slabs <= 20
    for work in first("host_work()"), second("host_work()"):  # In all ten.
        assert 16 * CHUNK <= work["pinned"] <= slabs * CHUNK
        assert work["staged"] == 0


def test_the_pool_is_never_charged_past_its_limit_and_the_card_never_overfull(start_card):
    card = start_card(COMMPOOL_SIM_GPU_BYTES=GPU_CHUNKS * CHUNK)
    first, second = card.pair(GPU_CHUNKS, GPU_CHUNKS)
    events, most = card.control.watch(), 0
    events.initial_metadata()
    sizes = {lease.id: lease.size_bytes for lease in card.control.list("leases", kind=6)}
    switch(card.control, first, second)
    while sorted(sizes.values()) != [GPU_CHUNKS * CHUNK] or most == 0 or len(sizes) > 1:
        lease = message("Event").FromString(next(events)).lease
        if lease.kind == 6:
            sizes[lease.id] = lease.size_bytes
            sizes = {id: size for id, size in sizes.items() if id != lease.id or lease.state != 5}
            most = max(most, len(sizes))
            assert sum(sizes.values()) <= GPU_CHUNKS * CHUNK
    assert most == 2, "one region arrived only once the other had gone"
    assert second("it.is_intact()")


def test_with_no_room_on_the_host_a_suspend_changes_nothing_and_can_be_tried_again(start_card):
    card = start_card(17)
    only, other = card.side("only", 16), card.client()
    other(f"claim = session.claim({2 * CHUNK}, job='hog')")
    with refused("OutOfMemory", "cannot suspend region only"):
        only("region.suspend()")
    with refused("Timeout", "cannot suspend region only"):
        only("region.suspend(timeout=0.5)")
    assert only("not region.suspended and it.is_intact()")
    assert card.chunks() == [2, 16]

    only.begin("region.suspend(timeout=30)")
    other("claim.release()")
    only.result()
    only("region.resume()")
    assert only("it.is_intact()")


def test_a_region_leaves_a_card_that_is_too_full_for_another_stream(start_card):
    only = start_card(COMMPOOL_SIM_GPU_BYTES=GPU_CHUNKS * CHUNK).side("only", GPU_CHUNKS - 1)
    only(f"last = region.allocate({CHUNK})")
    only("region.suspend(); region.resume()")
    assert only("it.is_intact()")


def test_only_a_suspend_with_no_timeout_is_advised_to_pass_one(start_card):
    only = start_card(4).side("only", 3)
    only(f"claim = session.claim({2 * CHUNK})")
    for timeout, ending in (
        (None, "Pass timeout= to wait, or raise the limit."),
        (0.1, "Wait longer, or raise the limit."),
    ):
        with pytest.raises(CallError) as error:
            only(f"region.suspend(timeout={timeout})")
        assert error.value.message.endswith(ending)


def test_a_suspend_that_waits_for_the_host_goes_ahead_once_the_other_side_comes(start_card):
    card = start_card(20)
    first, second = card.pair()
    first.begin("region.suspend(timeout=30)")
    second("region.resume(30)")
    first.result()
    assert second("it.is_intact()")


def test_a_region_serves_other_threads_while_its_suspend_waits_for_the_host(start_card):
    card = start_card(17)
    only, other = card.side("only", 15), card.client()
    only("small = [region.allocate(1000)]")
    other(f"claim = session.claim({2 * CHUNK})")
    only("from concurrent.futures import ThreadPoolExecutor")
    only("suspending = ThreadPoolExecutor().submit(region.suspend, timeout=600)")
    card.waits()
    only("small.append(region.allocate(1000)); region.resume()")
    other("claim.release()")
    only("suspending.result(); region.resume()")
    assert only("it.is_intact()")


def test_with_no_room_on_the_gpu_a_resume_names_the_holder_and_takes_nothing(card):
    first, second = card.pair()
    for timeout, code in (None, "OutOfMemory"), (0.1, "Timeout"):
        with refused(code, f"region first (pid {first.pid}"):
            second(f"region.resume({timeout})")
        assert second("region.suspended")
        assert card.chunks() == [16, 16]


def test_a_card_that_is_full_of_what_the_daemon_cannot_see_is_waited_for(start_card):
    card = start_card(COMMPOOL_SIM_GPU_BYTES=GPU_CHUNKS * CHUNK, COMMPOOL_SIM_FOREIGN_PIDS=1)
    only, hog = card.side("only", 16), card.client()
    only("region.suspend()")
    hog("from switching import _driver; import ctypes; driver, _ = _driver()")
    hog(f"driver._call('cuMemAlloc_v2', ctypes.byref(ctypes.c_size_t()), {10 * CHUNK})")
    with refused("OutOfMemory", "is full, although its pool is under its limit"):
        only("region.resume(0.1)")
    assert card.chunks() == [16, 0]
    only.begin("region.resume(30)")
    hog.kill()
    only.result()
    assert only("it.is_intact()")


def test_a_region_waits_to_grow_on_such_a_card(start_card):
    card = start_card(COMMPOOL_SIM_GPU_BYTES=GPU_CHUNKS * CHUNK, COMMPOOL_SIM_FOREIGN_PIDS=1)
    only, hog = card.side("only", 8), card.client()
    hog("from switching import _driver; import ctypes; driver, _ = _driver()")
    hog(f"driver._call('cuMemAlloc_v2', ctypes.byref(ctypes.c_size_t()), {10 * CHUNK})")
    with refused("OutOfMemory", "is full, although its pool is under its limit"):
        only(f"region.allocate({8 * CHUNK}, timeout=0.1)")
    assert card.chunks() == [0, 8]
    only.begin(f"more = region.allocate({8 * CHUNK}, timeout=30)")
    hog.kill()
    only.result()
    assert card.chunks() == [0, 16]


@pytest.mark.parametrize("host_is_full", [False, True])
def test_a_waiter_whose_leaver_stalls_keeps_every_byte(start_card, host_is_full):
    speed = 20 * CHUNK
    card = start_card(40, COMMPOOL_SIM_COSTS=f"to_gpu_speed={speed},to_host_speed={speed}")
    first, second = card.pair(GPU_CHUNKS, 16)
    hog = card.client()
    second.begin("region.resume(3)")
    card.waits()
    first.begin("region.suspend()")
    wait_until(lambda: card.control.list("regions")[0].resident_bytes >= 4 * CHUNK)
    with stopped(first.pid):
        wait_until(lambda: card.control.list("pools")[1].leased_bytes == GPU_CHUNKS * CHUNK)
        if host_is_full:
            held = sum(lease.size_bytes for lease in card.control.list("leases", pool="host"))
            hog(f"claim = session.claim({40 * CHUNK - held}, timeout=2)")
        with refused("Timeout", "has not been given up"):
            second.result()
        assert second("region.suspended")
        assert (second("region.stats().resident_bytes") > 0) == host_is_full
        hog.kill()
    first.result()
    second("region.resume(30)")
    assert second("it.is_intact()")
    switch(card.control, second, first)
    assert first("it.is_intact()")


def test_idle_slabs_give_way_while_their_owner_is_busy(start_card):
    card = start_card(16)
    only = card.side("only", 16)
    only("region.suspend(); region.resume()")
    assert (card.chunks(), card.chunks("idle_bytes")) == ([0, 16], [16, 0])
    only.begin("__import__('time').sleep(60)")
    card.client()(f"session.claim({16 * CHUNK})")
    with open(f"/proc/{only.pid}/maps") as maps:
        assert "commpool-slab" not in maps.read()


def test_idle_slabs_of_a_stopped_process_stay_counted(start_card):
    card = start_card(16)
    only, other = card.side("only", 16), card.client()
    only("region.suspend(); region.resume()")
    with stopped(only.pid):
        with refused("Timeout", f"pid {only.pid} has not unmapped"):
            other(f"session.claim({16 * CHUNK}, timeout=0.1)")
        assert card.chunks("idle_bytes") == [16, 0]
    other(f"session.claim({16 * CHUNK}, timeout=30)")


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_nothing_is_left_of_a_suspended_region(card, ending):
    first, second = card.pair()
    switch(card.control, first, second)
    for each in first, second:
        each.kill() if ending == "kill" else each("region.close(); it.buffer.release()")
    wait_until(lambda: card.chunks() == card.chunks("idle_bytes") == [0, 0])
    wait_until(lambda: not card.control.list("regions") and not card.daemon.slab_fds())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_of_the_daemon_loses_no_region(card, how):
    first, second = card.pair()
    switch(card.control, first, second)
    card.daemon.restart(how)
    assert card.chunks() == [16, 16]
    wait_until(lambda: len(card.control.list("regions")) == 2)
    switch(card.control, second, first)
    assert first("it.is_intact()")


def test_a_daemon_that_has_lost_its_record_is_told_of_every_region(card):
    first, second = card.pair()
    with card.daemon.away():
        (card.daemon.dir / "record").unlink()
    wait_until(lambda: card.chunks() == [16, 16])
    switch(card.control, first, second)
    assert second("it.is_intact()")
    assert card.chunks() == [16, 16]


def test_a_frozen_region_is_copied_out_once(card):
    only = card.side("only", 4, frozen=True)
    copied = []
    for _ in range(2):
        only("region.suspend()")
        copied.append(only("region.stats().copied_bytes"))
        only("region.resume()")
        assert only("it.is_intact()")
    assert copied == [4 * CHUNK, 0]
    assert card.chunks() == [4, 4]


def test_a_higher_priority_goes_first_and_takes_nothing_from_the_holder(card):
    holder, low, high = card.side("holder", 16), card.client(), card.client()
    for count, (client, priority) in enumerate([(low, 0), (high, 5)], 1):
        client(f"turn = session.turn(extra='30MiB', device='cuda:0', priority={priority})")
        client.begin("bool(turn.take(30))")
        card.waits(count)
    assert [waiter.priority for waiter in card.control.list("waiters")] == [0, 5]
    assert holder("it.is_intact()")
    holder("region.suspend()")
    assert high.result()
    assert [waiter.pid for waiter in card.control.list("waiters")] == [low.pid]
    high("turn.release()")
    assert low.result()


def test_a_turn_is_wanted_only_while_another_process_waits_for_its_room(card):
    first, second = card.pair()
    for each in first, second:
        each("turn = session.turn(region, extra='4MiB')")
    first("turn.take()")
    assert not first("turn.wanted")
    second.begin("bool(turn.take(30))")
    wait_until(lambda: first("turn.wanted"))
    first("turn.release()")
    assert second.result()
    assert not first("turn.wanted")
    assert not second("turn.wanted")
    assert card.chunks() == [16, 18]


def test_a_holder_resumes_its_parts_one_at_a_time_past_a_waiter(card):
    engine, trainer = card.side("weights", 4), card.client()
    engine("cache = Filled(session, 'cache', 14, keep=False); cache.region.suspend()")
    trainer.begin("bool(session.turn(extra='36MiB', device='cuda:0').take(30))")
    card.waits()
    engine("cache.region.resume()")
    assert engine("cache.is_zero()")
    engine("session.turn(region, cache.region).release()")
    assert trainer.result()


def test_a_region_grows_into_its_turns_extra_room_when_the_pool_is_full(card):
    only = card.side("only", 16)
    only("turn = session.turn(region, extra='8MiB'); turn.take()")
    only(f"more = region.allocate({3 * CHUNK})")
    assert sorted(lease.size_bytes // CHUNK for lease in card.control.list("leases")) == [1, 19]


def test_operators_see_regions_parked_bytes_and_switches(start_card, tmp_path):
    (tmp_path / "config").write_text('[metrics]\nlisten = "127.0.0.1:0"\n')
    card = start_card(60, "--config", tmp_path / "config")
    first, second = card.pair(job="rl")
    switch(card.control, first, second)

    status = json.loads(card.daemon.ctl("status", "--json"))
    regions = {region["name"]: region for region in status["regions"]}
    where = ("suspended", "resident_bytes", "parked_bytes", "pid", "job")
    assert [regions["first"][key] for key in where] == [True, 0, 16 * CHUNK, first.pid, "rl"]
    assert [regions["second"][key] for key in where] == [False, 16 * CHUNK, 0, second.pid, "rl"]
    last = regions["second"]["last_switch"]
    assert (last["resumed"], last["copied_bytes"]) == (True, 16 * CHUNK)
    for key, seconds in ("wait_time", "wait_seconds"), ("copy_time", "copy_seconds"):
        assert float(last[key][:-1]) == pytest.approx(second(f"region.stats().{seconds}"), abs=1e-5)
    assert status["pools"][0]["parked_bytes"] == 16 * CHUNK
    assert len(card.daemon.grpcurl("ListRegions", {"job": "rl"})["regions"]) == 2
    for command in ["status"], ["top"]:
        lines = card.daemon.ctl(*command).splitlines()
        assert any("suspended" in line and "first" in line for line in lines), lines

    metrics = Scrape(card.daemon)
    assert metrics("pool_parked_bytes", pool="host") == 16 * CHUNK
    assert metrics("regions", state="suspended") == 1
    assert metrics("switch_copy_seconds_count", direction="suspend") == 2
    assert metrics("switch_wait_seconds_count", direction="resume") == 1
    assert metrics("switch_bytes_total", direction="resume") == 16 * CHUNK
    wait_until(lambda: 'region "second" (32.0 MiB' in card.daemon.log())


@pytest.fixture
def small(start_daemon):
    daemon = start_daemon("--host-limit", "16MiB")
    with commpool.connect(daemon.dir) as session:
        yield daemon, session


def test_a_claim_grows_and_shrinks_in_place(small):
    daemon, session = small
    claim, other = session.claim("2MiB"), session.claim("8 mib")
    ids = [lease["id"] for lease in daemon.leases()]
    with pytest.raises(commpool.OutOfMemory, match=r"cannot claim 8\.0 MiB more"):
        claim.resize("10MiB")
    with pytest.raises(commpool.OutOfMemory, match="more than the pool's limit"):
        claim.resize("17MiB", timeout=60)
    threading.Timer(0.05, other.resize, ["6MiB"]).start()
    claim.resize("10MiB", timeout=30)
    sizes = {lease["id"]: lease["size_bytes"] for lease in daemon.leases()}
    assert sizes == dict(zip(ids, [10 * MiB, 6 * MiB], strict=True))


def test_a_claim_that_shrinks_while_the_daemon_is_away_is_put_right(small):
    daemon, session = small
    claim = session.claim("8MiB")
    with daemon.away():
        claim.resize("1MiB")
    wait_until(lambda: daemon.pool()["leased_bytes"] == MiB)


@pytest.mark.parametrize("what", ["claim", "region", "turn", "part of a turn", "session"])
def test_closing_ends_a_wait(small, what):
    daemon, session = small
    region, claim = session.region("kv", keep=False), session.claim(1)
    buffer = region.allocate("8MiB")
    turn = session.turn(region)
    turn.release()
    with commpool.connect(daemon.dir) as other, other.claim("12MiB"):
        wait, close = {
            "claim": (lambda: claim.resize("8MiB", 600), claim.release),
            "region": (lambda: region.resume(600), region.close),
            "turn": (lambda: turn.take(600), turn.close),
            "part of a turn": (lambda: turn.take(600), region.close),
            "session": (lambda: turn.take(600), session.close),
        }[what]
        threading.Thread(target=lambda: wait_until(daemon.waiters) and close()).start()
        began = time.monotonic()
        with pytest.raises(commpool.FailedPrecondition, match="is closed"):
            wait()
        assert time.monotonic() - began < 60
        wait_until(lambda: not daemon.waiters())
    buffer.release()


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), (" 1.5 m ", 3 << 19), ("2KB", 2000), ("2Ki", 2048), ("12 bytes", 12)],
)
def test_a_size_may_be_text(session, text, size):
    assert session.region("any").allocate(text).size == size


@pytest.mark.parametrize("text", ["", "MiB", "1.5", "-1M", "6 GiBs", "1e3", "25%", "\u0663M"])
def test_text_that_is_no_size_is_named(session, text):
    with pytest.raises(commpool.InvalidArgument, match="is not a size"):
        session.claim(text)


def test_a_turn_refuses_parts_that_cannot_be_its(session, start_daemon):
    region = session.region("one")
    with commpool.connect(start_daemon().dir) as elsewhere:
        for parts, words in [
            ([region, region], "twice"),
            ([elsewhere.region("other")], "of one daemon"),
            (["one"], "regions and groups"),
        ]:
            with pytest.raises(commpool.InvalidArgument, match=words):
                session.turn(*parts)
