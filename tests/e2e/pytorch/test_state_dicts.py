"""What holds for a state dict whichever way it goes: by publish and fetch, or send and receive."""

import functools

import pytest
import torch

import commpool
from commpool.torch import fetch, publish, receive, send, unpublish
from state_dicts import (
    BUCKET,
    around_a_buckets_size,
    describe,
    every_dtype,
    large_and_not_contiguous,
    odd_layouts,
    odd_names,
    only_empty_tensors,
    plain,
    send_made,
    tied,
    tiny_tensors,
    two_small,
    use_as_any_tensor,
)


def as_a_version(_fork, make, one_by_one):
    made = make()
    if one_by_one:
        made = iter(made.items() if isinstance(made, dict) else made)
    publish("policy", made, version=1)
    with fetch("policy") as weights:
        assert all(tensor.data_ptr() % 256 == 0 for tensor in weights.values())
        yield from weights.items()
    unpublish("policy")


def handed_off(fork, make, views):
    sender = fork(send_made, make, bucket_bytes=BUCKET)
    yield from receive("policy", views=views)
    sender.result()


WAYS = {
    "published": functools.partial(as_a_version, one_by_one=False),
    "published from an iterator": functools.partial(as_a_version, one_by_one=True),
    "sent": functools.partial(handed_off, views=False),
    "sent, and seen in place": functools.partial(handed_off, views=True),
}


@pytest.fixture(params=WAYS)
def carry(request, fork):
    """Given a function that makes a state dict, yields the names and tensors that arrive."""
    return functools.partial(WAYS[request.param], fork)


@pytest.mark.filterwarnings("ignore:.*support is experimental")
@pytest.mark.parametrize(
    "make",
    [
        *(every_dtype, odd_layouts, around_a_buckets_size, large_and_not_contiguous),
        *(odd_names, tiny_tensors, only_empty_tensors, list),
    ],
)
def test_tensors_arrive_in_order_and_bit_for_bit(carry, make):
    assert describe(plain(carry(make))) == describe(make())


@pytest.mark.oldest
def test_tied_tensors_arrive_tied(carry):
    state = dict(carry(tied))
    assert describe(state.items()) == describe(tied().items())
    assert state["head"] is state["embedding"]
    assert state["large again"] is state["large"]


def from_one_buffer():
    buffer = torch.nn.Parameter(torch.zeros(4))
    for i in range(3):
        buffer.data.fill_(i)
        yield str(i), buffer
    buffer.untyped_storage().resize_(0)


def test_an_iterator_may_overwrite_or_free_what_it_has_yielded(carry):
    assert [tensor.tolist() for _, tensor in carry(from_one_buffer)] == [[i] * 4 for i in range(3)]


@pytest.mark.oldest
def test_what_arrives_can_be_used_as_any_tensor(carry):
    use_as_any_tensor(dict(carry(two_small)))


def assert_refuses(call, good, **bad):
    bad = {
        "name": ["", "a\0", "n" * 257],
        "namespace": ["a\0", "n" * 257],
        "device": ["meta"],
        "timeout": [float("nan")],
    } | bad
    for option, values in bad.items():
        for value in values:
            with pytest.raises(commpool.InvalidArgument):
                call(**{"name": "policy"} | good | {option: value})


NO_STATE_DICTS = [torch.nn.Linear(1, 1), torch.ones(2, 2)]


def test_publish_and_fetch_refuse_bad_arguments(daemon):
    good = {"dir": daemon.dir}
    bad = {"version": ["7", 1.5, 1 << 63, None], "dtype": [torch.int8, "bfloat16"], "ttl": [0, -1]}
    assert_refuses(publish, good | {"tensors": {}, "version": 1}, tensors=NO_STATE_DICTS, **bad)
    assert_refuses(fetch, good)


def test_send_and_receive_refuse_bad_arguments_without_waiting_for_the_other_side(daemon):
    good, timeout = {"dir": daemon.dir}, [0, float("nan")]
    bad = {"readers": [-1, 257, 1 << 40], "bucket_bytes": [0, -1], "timeout": timeout}
    assert_refuses(send, good | {"tensors": {}}, tensors=NO_STATE_DICTS, **bad)
    assert_refuses(lambda **options: next(receive(**options)), good, timeout=timeout)
