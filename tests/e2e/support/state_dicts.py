"""What a state dict can hold, for the tests of hand-offs and of versions."""

import copy
import io
import pickle

import safetensors.torch
import torch

from commpool.torch import send
from harness import KiB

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
    names = ["", " ", 'a"b\\', "a\nb\0", "重み", "\ud83d", "last", "}", "\U0001f600" * 4096]
    return [(name, torch.tensor(i)) for i, name in enumerate(names)]


def two_small():
    return {"a": noise(3, 2), "b": noise(5)}


def tiny_tensors():
    return [(f"layer.{i}", row) for i, row in enumerate(noise(20_000, 2))]


def only_empty_tensors():
    return [(str(i), torch.empty(0, i)) for i in range(3000)]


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


def send_made(make, **options):
    send("policy", make(), **options)


def plain(items):
    for name, tensor in items:
        assert type(tensor) is torch.Tensor
        assert tensor.is_contiguous()
        assert not tensor.requires_grad
        yield name, tensor


def tied():
    shared, large = noise(4, 4), noise(3 * BUCKET)
    return {
        "embedding": shared,
        "large": large,
        "transposed": shared.T,
        "a row": shared[0],
        "head": shared.detach(),
        "large again": large.detach(),
    }


def use_as_any_tensor(state):
    """The state has two small float tensors, "a" and "b"."""
    a, expected = state["a"], describe(state.items())
    saved = io.BytesIO()
    torch.save(state, saved)
    saved.seek(0)
    for made in (
        torch.load(saved),
        copy.deepcopy(state),
        pickle.loads(pickle.dumps(state)),
        dict(sorted(safetensors.torch.load(safetensors.torch.save(state)).items())),
    ):
        assert describe(made.items()) == expected
    assert a.untyped_storage().nbytes() == a.nbytes
    assert a.numpy().tobytes() == expected[0][-1]
    parameter = torch.nn.Parameter(a)
    parameter.sum().backward()
    assert parameter.grad.eq(1).all()
    assert describe([("a", a.share_memory_())]) == expected[:1]


class Wrapped(torch.Tensor):
    pass


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return "w", tensor


REFUSED = [
    (lambda: ("extra", b"state"), "'extra': it is a bytes"),
    (lambda: (7, torch.ones(1)), "not 7"),
    (lambda: ("n" * 4097, torch.ones(1)), "at most 4096"),
    (lambda: "weight", "a name and a tensor, not 'weight'"),
    (lambda: ("w", torch.ones(1, device="meta")), "'w'.*meta"),
    (lambda: ("w", torch.nn.LazyLinear(2).weight), "'w'.*not initialised"),
    (lambda: ("w", None), "'w': it is a NoneType"),
    (freed, "'w'.*freed"),
    (lambda: ("w", torch.eye(2).to_sparse()), "'w'.*not dense"),
    (lambda: ("w", torch.ones(1).as_subclass(Wrapped)), "'w'.*Wrapped"),
]
