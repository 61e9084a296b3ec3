"""How send and receive use their buckets. test_state_dicts.py has what they carry."""

import itertools
import struct

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import commpool
from commpool.torch import receive, send
from harness import KiB, MiB
from llama import Llama
from ranks import context, run_ranks
from state_dicts import (
    BUCKET,
    REFUSED,
    around_a_buckets_size,
    describe,
    known_to_safetensors,
    noise,
    send_made,
    tied,
    two_small,
)
from training import TINY, new_model


def names_that_no_version_can_have():
    return [(name, torch.tensor(i)) for i, name in enumerate(["__metadata__", "x", "x", "y", "x"])]


def test_a_name_may_come_twice_or_be_that_of_a_header(fork):
    sender = fork(send_made, names_that_no_version_can_have)
    assert describe(receive("policy")) == describe(names_that_no_version_can_have())
    sender.result()


def state_of_a_model():
    torch.manual_seed(0)
    return Llama(TINY).state_dict()


def large_state():
    return {
        "small": noise(3),
        "large": noise(5 * MiB),
        "larger": noise(9 * MiB + 1),
        "end": noise(1),
    }


@pytest.mark.parametrize("make", [dict, state_of_a_model, large_state])
@pytest.mark.parametrize(("bucket", "views"), [(64 * MiB, True), (BUCKET, False)])
def test_a_model_can_be_kept_whole_also_as_views_if_it_fits_a_bucket(fork, make, bucket, views):
    sender = fork(send_made, make, bucket_bytes=bucket)
    kept = dict(receive("policy", views=views))
    sender.result()
    again = fork(send_made, zeros, bucket_bytes=64 * MiB)
    assert len(describe(receive("policy"))) == 3
    again.result()
    assert describe(kept.items()) == describe(make().items())


def zeros():
    return {name: torch.zeros(2 * MiB) for name in "abc"}


def test_a_large_tensor_goes_through_large_buckets_in_pieces(fork):
    sender = fork(send_made, large_state, bucket_bytes=12 * MiB + 1)
    copies = [(name, tensor.clone()) for name, tensor in receive("policy")]
    sender.result()
    assert describe(copies) == describe(large_state().items())


@pytest.mark.parametrize(("note_format", "copies"), [(0, 2), (1, 1)])
def test_a_reader_that_knows_no_ties_gets_the_bytes_twice(fork, note_format, copies):
    sender = fork(send_made, tied, bucket_bytes=BUCKET)
    size = 0
    with commpool.connect() as session:
        for parcel, _ in session.receive("policy", note_format=note_format):
            with parcel:
                size += parcel.size
    sender.result()
    assert size // tied()["large"].nbytes == copies


@pytest.mark.parametrize(("make", "free"), [(two_small, 16 * KiB), (large_state, 4 * MiB)])
def test_the_default_buckets_fit_a_pool_that_is_nearly_full(daemon, fork, make, free):
    with commpool.connect() as session, session.claim(daemon.pool()["limit_bytes"] - free):
        sender = fork(send_made, make, timeout=10)
        assert describe(receive("policy")) == describe(make().items())
        sender.result()


def read_all(name="policy"):
    return describe(receive(name))


def read_and_scribble():
    described = []
    for name, tensor in receive("policy", views=True):
        described += describe([(name, tensor)])
        tensor.fill_(7)
    return described


@pytest.mark.parametrize("readers", [1, 3])
def test_a_reader_that_writes_to_its_tensors_harms_nobody(fork, readers):
    others = [fork(read_and_scribble) for _ in range(readers)]
    sent = [item for _ in range(3) for item in around_a_buckets_size()]
    send("policy", sent, readers=readers, bucket_bytes=BUCKET)
    for reader in others:
        assert reader.result() == describe(sent) == describe(around_a_buckets_size() * 3)


def until_one_is_seen(seen):
    for i in itertools.count():
        yield str(i), torch.ones(1)
        if seen.wait(0.2):
            return


def send_slowly(seen):
    send("policy", until_one_is_seen(seen))


def test_a_slow_iterator_does_not_keep_its_reader_waiting_for_a_full_bucket(fork):
    seen = context().Event()
    sender = fork(send_slowly, seen)
    for _ in receive("policy"):
        seen.set()
    sender.result()


def test_safetensors_reads_a_parcel_and_its_note(fork):
    sender = fork(send_made, known_to_safetensors)
    loaded = {}
    with commpool.connect() as session:
        for parcel, note in session.receive("policy"):
            with parcel:
                loaded |= safetensors.torch.load(
                    struct.pack("<Q", len(note)) + note + bytes(parcel)
                )
    sender.result()
    assert len(loaded) >= 15
    assert describe(sorted(loaded.items())) == describe(known_to_safetensors().items())


def send_raw(note):
    with commpool.connect() as session, session.send("policy") as sender:
        sender.post(sender.next(4), 4, note)
        with pytest.raises(commpool.Unavailable):
            sender.finish()


@pytest.mark.parametrize(
    "note", [b"\x80\x04K\x01.", b'{"a":{"dtype":"F3","shape":[1],"data_offsets":[0,4]}}']
)
def test_a_note_of_another_kind_is_refused(fork, note):
    sender = fork(send_raw, note)
    with pytest.raises(commpool.Unsupported, match=r"not commpool\.torch\.send"):
        list(receive("policy"))
    sender.result()


def read_to_a_failure():
    with pytest.raises(commpool.Unavailable, match="incomplete"):
        read_all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("make", "words"), REFUSED)
def test_an_entry_that_cannot_be_sent_is_named_and_fails_the_reader_too(fork, make, words):
    reader = fork(read_to_a_failure)
    with pytest.raises(commpool.InvalidArgument, match=words):
        send("policy", [("fine", torch.ones(1)), make()])
    reader.result()


def sharded_state():
    mesh = init_device_mesh("cpu", (2,))
    return new_model(mesh=mesh).state_dict() | {
        "columns": distribute_tensor(noise(3, 5), mesh, [Shard(1)]),
        "fewer rows than ranks": distribute_tensor(noise(1, 4), mesh, [Shard(0)]),
        "replicated": distribute_tensor(noise(4), mesh, [Replicate()]),
        "plain": noise(2),
    }


def whole_state():
    extra = {"columns": (3, 5), "fewer rows than ranks": (1, 4), "replicated": (4,), "plain": (2,)}
    return state_of_a_model() | {name: noise(*shape) for name, shape in extra.items()}


def send_sharded():
    rank, state = dist.get_rank(), sharded_state()
    send("once", state.items(), readers=1 if rank == 0 else 0, bucket_bytes=4 * KiB)
    send(f"each/{rank}", state.items(), bucket_bytes=4 * KiB)


@pytest.mark.oldest
def test_dtensors_are_gathered_for_one_reader_or_for_one_on_each_rank(daemon, fork):
    readers = [fork(read_all, name) for name in ("once", "each/0", "each/1")]
    run_ranks(daemon, 2, send_sharded)
    for reader in readers:
        assert reader.result() == describe(whole_state().items())


def send_sharded_in_vain():
    state = sharded_state()
    for name, timeout, error in (
        ("nobody", 0.1, commpool.Timeout),
        ("quitter", 60, commpool.Unavailable),
    ):
        with pytest.raises(error):
            send(name, state, readers=1 - dist.get_rank(), bucket_bytes=4 * KiB, timeout=timeout)
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


def read_one():
    next(receive("quitter"))


def test_a_hand_off_that_fails_does_so_on_every_rank(daemon, fork):
    fork(read_one)
    assert run_ranks(daemon, 2, send_sharded_in_vain) == [2, 2]


def breaking(state, at):
    for index, item in enumerate(state.items()):
        if index == at:
            raise KeyError("lost")
        yield item


def gathering(state):
    return ((name, getattr(x, "full_tensor", x.clone)()) for name, x in state.items())


def send_with_a_fault_on_one_rank(faulty):
    """Returns the error of each attempt. After them all, a good hand-off works."""
    state, rank = sharded_state(), dist.get_rank()
    items = list(state.items())
    errors = []
    for good, bad, options in (
        (state, [("step", 7), *items], {}),
        (state, [*items, ("step", 7)], {}),
        (state, [(7, items[0][1]), *items[1:]], {}),
        (state, items[:3], {}),
        (state, items[::-1], {}),
        (state, breaking(state, 3), {}),
        (
            gathering(state),
            itertools.chain([("step", 7)], gathering(state)),
            {"group": dist.group.WORLD},
        ),
    ):
        with pytest.raises((commpool.Error, KeyError)) as raised:
            send("policy", bad if rank == faulty else good, readers=0, **options)
        errors.append(raised.type.__name__)
    send("policy", state, readers=1 - rank)
    return errors


@pytest.mark.parametrize("faulty", [0, 1])
def test_one_ranks_own_fault_is_every_ranks_error_and_a_retry_is_safe(daemon, fork, faulty):
    reader = fork(read_all)
    errors = run_ranks(daemon, 2, send_with_a_fault_on_one_rank, faulty)
    first = ["InvalidArgument"] * 3 + ["RankMismatch"] * 2
    assert errors[faulty] == [*first, "KeyError", "InvalidArgument"]
    assert errors[1 - faulty] == [*first, "Unavailable", "InvalidArgument"]
    assert reader.result() == describe(whole_state().items())
