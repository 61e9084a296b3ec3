"""Hand-offs of tensors whose other side is slow, keeps them, forks, gives up or dies."""

import functools
import gc
import itertools
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import commpool
from commpool.torch import send
from forked import die
from harness import KiB, MiB, wait_until
from ranks import context

receive = functools.partial(commpool.torch.receive, views=True)  # Which can hold up a sender.
BUCKET = 64 * KiB
COUNT = 12


def bucketfuls(count=COUNT, first=0):
    for i in range(first, first + count):
        yield str(i), torch.full((BUCKET // 4,), i, dtype=torch.int32)


def is_right(name, tensor):
    return tensor.numel() == BUCKET // 4 and bool(tensor.eq(int(name)).all())


def send_all(items=bucketfuls, **options):
    send("policy", items(), bucket_bytes=BUCKET, **options)


def read_all():
    return sum(is_right(name, tensor) for name, tensor in receive("policy"))


def fails(error, function, *arguments, **options):
    with pytest.raises(error) as raised:
        function(*arguments, **options)
    return str(raised.value)


def keep_all(**options):
    kept = []
    with pytest.raises(commpool.Error) as raised:
        kept.extend(receive("policy", **options))
    right = [is_right(*item) for item in kept]
    kept.clear()  # This frame is in a cycle with the traceback.
    return right, raised.type, str(raised.value)


def test_a_reader_that_keeps_tensors_keeps_right_data_and_both_sides_are_told_why(daemon, fork):
    keeper, other = fork(keep_all), fork(fails, commpool.Unavailable, read_all)
    wait_until(lambda: len(daemon.waiters()) == 2, 60)
    with pytest.raises(commpool.Timeout, match=f"pid {keeper.pid} still holds .* must copy"):
        send_all(readers=2, timeout=2)
    kept, kind, message = keeper.result()
    assert (kept, kind) == ([True, True], commpool.Unavailable)
    assert "this reader still holds data in both buckets" in message
    assert "still holds" not in other.result()


def test_a_keeper_that_times_out_first_is_told_why(daemon, fork):
    sender = fork(fails, commpool.Unavailable, send_all)
    wait_until(daemon.leases, 60)
    kept, kind, message = keep_all(timeout=1.5)
    assert (kept, kind) == ([True, True], commpool.Timeout)
    assert "Copy the tensors that you keep" in message
    assert f"pid {os.getpid()}" in sender.result()


def test_the_sender_goes_on_when_another_thread_drops_what_was_kept(fork):
    sender, items = fork(send_all), receive("policy")
    kept = [next(items), next(items)]
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(lambda: sum(is_right(*item) for item in items))
        assert all(is_right(*item) for item in kept)
        kept.clear()
        assert rest.result() == COUNT - 2
    sender.result()


def test_a_loop_variable_holds_up_no_sender_and_no_lease(daemon, fork):
    sender = fork(send_all)
    for name, tensor in receive("policy"):
        assert is_right(name, tensor)
    sender.result()
    assert not daemon.leases()
    assert is_right(str(COUNT - 1), tensor)


def test_a_reader_that_stops_asking_after_the_last_tensor_has_reached_the_end(fork):
    sender = fork(send_all)
    assert all(is_right(*item) for item in itertools.islice(receive("policy"), COUNT))
    sender.result()


def send_and_say(returned):
    send_all()
    returned.set()


def test_send_returns_only_when_the_reader_has_reached_the_end(fork):
    returned = context().Event()
    sender = fork(send_and_say, returned)
    for name, _ in receive("policy"):
        if name == str(COUNT - 1):
            assert not returned.wait(0.3)
    sender.result()


@pytest.mark.parametrize("taken", [1, COUNT - 1])
def test_a_reader_that_breaks_early_fails_the_sender_and_keeps_its_tensor(fork, taken):
    sender = fork(fails, commpool.Unavailable, send_all)
    for name, tensor in receive("policy"):  # noqa: B007
        if name == str(taken - 1):
            break
    assert "gave up before the end" in sender.result()
    assert is_right(name, tensor)
    del tensor


def dying_after(count):
    yield from bucketfuls(count)
    die()


@pytest.mark.parametrize("sent", [0, COUNT // 2, COUNT])
def test_a_dead_sender_is_an_error_and_never_a_whole_model(fork, sent):
    sender = fork(send_all, functools.partial(dying_after, sent))
    right = []
    with pytest.raises(commpool.Unavailable, match=rf"pid {sender.pid}\) died"):
        right.extend(is_right(*item) for item in receive("policy"))
    assert all(right)
    assert len(right) == max(sent - 1, 0)


def read_and_die(count):
    with commpool.connect() as session:
        receiver = session.receive("policy")
        for _ in range(count):
            next(receiver)
        die()


@pytest.mark.parametrize("taken", [0, COUNT // 2, COUNT])
def test_a_dead_reader_is_an_error_for_the_sender(fork, taken):
    reader = fork(read_and_die, taken)
    with pytest.raises(commpool.Unavailable, match=rf"pid {reader.pid}\) died"):
        send_all()


def test_a_dead_reader_is_an_error_for_the_other_readers(fork):
    fork(read_and_die, 3)
    other = fork(fails, commpool.Unavailable, read_all)
    fails(commpool.Unavailable, send_all, readers=2)
    assert "incomplete" in other.result()


def test_each_side_says_what_it_waited_for(daemon, fork):
    assert "0 of 1 readers came" in fails(commpool.Timeout, send_all, timeout=0.5)
    assert '"policy"' in fails(commpool.Timeout, next, receive("policy", timeout=0.1))


def test_an_iterators_exception_is_the_senders_and_leaves_nothing_leased(daemon, fork):
    def breaking():
        yield from bucketfuls(3)
        raise KeyError("lost")

    reader = fork(fails, commpool.Unavailable, read_all)
    with pytest.raises(KeyError, match="lost") as raised:
        send_all(breaking)
    assert "incomplete" in reader.result()
    wait_until(lambda: not daemon.leases())
    assert raised.tb  # Which is still alive, with every frame of the sender.


def collect_garbage(_):
    gc.collect()


def forking_at(index, items, kill):
    """Passes the items on, and meanwhile starts loader workers that outlive the hand-off."""
    for i, item in enumerate(items):
        if i == index:
            loader = DataLoader(
                range(9),
                num_workers=1,
                worker_init_fn=collect_garbage,
                multiprocessing_context="fork",
            )
            batches = iter(loader)
            assert next(batches) == 0
            if kill:  # Stopped, the worker cannot notice that it is an orphan, and leave.
                kill.value = multiprocessing.active_children()[0].pid
                os.kill(kill.value, signal.SIGSTOP)
                die()
        yield item
    assert next(batches) == 1


def send_with_a_loader(kill):
    send("policy", forking_at(3, bucketfuls(), kill), bucket_bytes=BUCKET)


def read_with_a_loader(kill):
    return sum(is_right(*item) for item in forking_at(3, receive("policy"), kill))


def test_loader_workers_forked_on_both_sides_disturb_nothing(fork):
    sender, reader = fork(send_with_a_loader, None), fork(read_with_a_loader, None)
    assert reader.result() == COUNT
    sender.result()


def test_a_loader_worker_does_not_hide_its_parents_death(fork):
    for dying, living in (send_with_a_loader, read_all), (read_with_a_loader, send_all):
        worker = context().Value("i", 0)
        fork(dying, worker)
        try:
            assert "died" in fork(fails, commpool.Unavailable, living).result()
        finally:
            if worker.value:
                os.kill(worker.value, signal.SIGKILL)


HAND_OFFS = 1000


def footprint(pid="self"):
    resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir(f"/proc/{pid}/fd"))


def repeat(once):
    """Returns the growth in memory and fds from the 100th time on."""
    for i in range(HAND_OFFS):
        if i == 100:
            before = footprint()
        once(i)
    return [after - before for before, after in zip(before, footprint(), strict=True)]


def send_many():
    return repeat(lambda i: send_all(functools.partial(bucketfuls, 4, first=4 * i), readers=2))


def read_many(nap):
    def once(i):
        names = []
        for name, tensor in receive("policy"):
            time.sleep(nap)  # Before it looks, which is when an early reuse would show.
            assert is_right(name, tensor)
            names.append(int(name))
        assert names == list(range(4 * i, 4 * i + 4))

    return repeat(once)


def test_a_thousand_hand_offs_with_a_slow_reader_are_right_and_leak_nothing(daemon, fork):
    before = footprint(daemon.pid)
    for process in [fork(send_many), fork(read_many, 0), fork(read_many, 0.0005)]:
        memory, fds = process.result()
        assert memory < 2 * MiB
        assert fds == 0
    assert not daemon.leases()
    assert footprint(daemon.pid)[0] - before[0] < 8 * MiB
    wait_until(lambda: footprint(daemon.pid)[1] - before[1] < 8)  # A warm slab or two.
