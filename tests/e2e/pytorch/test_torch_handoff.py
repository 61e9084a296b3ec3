"""What commpool.torch.send and receive carry from one process to another."""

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
from training import TINY, new_model

BUCKET = 64 * KiB
QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {x for x in vars(torch).values() if isinstance(x, torch.dtype)} - QUANTIZED, key=str
)


def noise(*shape, dtype=torch.float32):
    """Random bits, with NaNs of many kinds among them."""
    size = torch.Size(shape).numel() * dtype.itemsize
    generator = torch.Generator().manual_seed(size)
    values = 2 if dtype == torch.bool else 256
    data = torch.randint(values, (size,), dtype=torch.uint8, generator=generator)
    return data.view(dtype).view(shape)


def describe(items):
    """What must be equal on both sides."""
    described = []
    for name, tensor in items:
        flat = tensor.detach().resolve_conj().resolve_neg()
        if not flat.is_contiguous():
            flat = flat.contiguous()
        flat = flat.as_strided([flat.numel()], [1]).view(torch.uint8)
        described.append((name, tensor.dtype, tuple(tensor.shape), flat.numpy().tobytes()))
    return described


def every_dtype():
    return [
        (f"{dtype} {shape}", noise(*shape, dtype=dtype))
        for dtype in DTYPES
        for shape in [(), (3, 5), (BUCKET + 3,)]
    ] + [(f"no {dtype}", torch.empty(2, 0, dtype=dtype)) for dtype in DTYPES]


def odd_layouts():
    return [
        ("transposed", noise(5, 7).T),
        ("strided", noise(40, dtype=torch.bfloat16)[3::5]),
        ("one of a stride", noise(4, 4)[:1, 1]),
        ("expanded", noise(3, 1).expand(3, 9)),
        ("channels last", noise(2, 3, 4, 5).to(memory_format=torch.channels_last)),
        ("conjugate", torch.arange(6.0).view(3, 2).mul(1 + 2j).T.conj()),
        ("negative", torch.arange(6.0).mul(1 + 2j).conj().imag),
        ("parameter", torch.nn.Parameter(torch.ones(3))),
        ("in a graph", torch.ones(3, requires_grad=True) * 2),
        ("empty", torch.empty(0)),
    ]


def around_a_buckets_size():
    sizes = [1, BUCKET - 1, BUCKET, BUCKET + 1, 1, 5 * BUCKET, BUCKET, BUCKET, 2 * BUCKET]
    return [(f"t{i}", noise(size, dtype=torch.uint8)) for i, size in enumerate(sizes)]


def large_and_not_contiguous():
    return [
        ("transposed", noise(301, 203).T),
        ("rows larger than a bucket", noise(BUCKET + 5, 2, 2).permute(2, 1, 0)),
        ("strided", noise(3 * BUCKET, dtype=torch.float64)[::3]),
        ("expanded", noise(1, dtype=torch.int16).expand(3, BUCKET)),
    ]


def odd_names():
    names = [
        "",
        " ",
        'a"b\\',
        "a\nb\0",
        "重み",
        "\U0001f600",
        "\ud83d",
        "__metadata__",
        "last",
        "}",
    ]
    names += ["\U0001f600" * 4096, "x", "x", "y", "x"]
    return [(name, torch.tensor(i)) for i, name in enumerate(names)]


def tiny_tensors():
    return [(f"layer.{i}", row) for i, row in enumerate(noise(20_000, 2))]


def only_empty_tensors():
    return [(str(i), torch.empty(0, i)) for i in range(3000)]


def send_made(make, **options):
    send("policy", make(), **options)


def plain(items):
    for name, tensor in items:
        assert type(tensor) is torch.Tensor
        assert tensor.is_contiguous()
        assert not tensor.requires_grad
        yield name, tensor


@pytest.mark.filterwarnings("ignore:.*support is experimental")
@pytest.mark.parametrize(
    "make",
    [
        *(every_dtype, odd_layouts, around_a_buckets_size, large_and_not_contiguous),
        *(odd_names, tiny_tensors, only_empty_tensors, list),
    ],
)
def test_tensors_arrive_in_order_and_bit_for_bit(fork, make):
    sender = fork(send_made, make, bucket_bytes=BUCKET)
    assert describe(plain(receive("policy"))) == describe(make())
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
def test_a_model_that_fits_a_bucket_can_be_kept_whole(fork, make):
    sender = fork(send_made, make, bucket_bytes=64 * MiB)
    kept = dict(receive("policy"))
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


def read_all(name="policy"):
    return describe(receive(name))


def read_and_scribble():
    described = []
    for name, tensor in receive("policy"):
        described += describe([(name, tensor)])
        tensor.fill_(7)
    return described


@pytest.mark.parametrize("readers", [1, 3])
def test_a_reader_that_writes_to_its_tensors_harms_nobody(fork, readers):
    others = [fork(read_and_scribble) for _ in range(readers)]
    sent = around_a_buckets_size() * 3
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


def known_to_safetensors():
    known = {}
    for dtype in set(DTYPES) - {getattr(torch, "float4_e2m1fn_x2", None)}:  # It counts halves.
        tensor = noise(2, 128, dtype=dtype)  # Whole multiples of the alignment leave no gaps.
        try:
            safetensors.torch.load(safetensors.torch.save({"": tensor}))
        except (KeyError, TypeError, safetensors.SafetensorError):
            continue
        known[str(dtype)] = tensor
    return dict(sorted(known.items()))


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


class Wrapped(torch.Tensor):
    pass


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return "w", tensor


def read_to_a_failure():
    with pytest.raises(commpool.Unavailable, match="incomplete"):
        read_all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ("extra", b"state"), "'extra': it is a bytes"),
        (lambda: (7, torch.ones(1)), "not 7"),
        (lambda: ("n" * 4097, torch.ones(1)), "at most 4096"),
        (lambda: "weight", "a name and a tensor, not 'weight'"),
        (lambda: ("w", torch.ones(1, device="meta")), "'w'.*meta"),
        (freed, "'w'.*freed"),
        (lambda: ("w", torch.eye(2).to_sparse()), "'w'.*not dense"),
        (lambda: ("w", torch.ones(1).as_subclass(Wrapped)), "'w'.*Wrapped"),
    ],
)
def test_an_entry_that_cannot_be_sent_is_named_and_fails_the_reader_too(fork, make, words):
    reader = fork(read_to_a_failure)
    with pytest.raises(commpool.InvalidArgument, match=words):
        send("policy", [("fine", torch.ones(1)), make()])
    reader.result()


@pytest.mark.parametrize(
    "change",
    [
        *({"name": ""}, {"name": "a\0"}, {"name": "n" * 257}, {"device": "meta"}),
        *({"tensors": torch.nn.Linear(1, 1)}, {"tensors": torch.ones(2, 2)}),
        *({"readers": -1}, {"readers": 257}, {"readers": 1 << 40}),
        *({"bucket_bytes": 0}, {"bucket_bytes": -1}, {"timeout": 0}, {"timeout": float("nan")}),
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_arguments_are_refused_without_waiting_for_the_other_side(daemon, change):
    with pytest.raises(commpool.InvalidArgument):
        send(**{"name": "policy", "tensors": {}, "dir": daemon.dir} | change)
    if change.keys() <= {"name", "device", "timeout"}:
        with pytest.raises(commpool.InvalidArgument):
            next(receive(**{"name": "policy", "dir": daemon.dir} | change))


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
        if dist.get_rank() == 0:
            with pytest.raises(error):
                send(name, state, bucket_bytes=4 * KiB, timeout=timeout)
        else:
            send(name, state, readers=0)
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


def read_one():
    next(receive("quitter"))


def test_a_failed_hand_off_leaves_no_rank_behind_in_a_gather(daemon, fork):
    fork(read_one)
    assert run_ranks(daemon, 2, send_sharded_in_vain) == [2, 2]
