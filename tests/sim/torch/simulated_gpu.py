"""Makes PyPI's CUDA build of torch compute on the simulated GPU.

torch calls `load` as its import ends, through the entry point `torch.backends`. That does nothing
unless the simulated runtime is preloaded, as it is under `./dev simulate`.
"""

import ctypes
import importlib.metadata
import os
import warnings
from pathlib import Path

HERE = Path(__file__).parent  # In the build directory, beside the libraries.
_kept: list[object] = []


def count(name: str) -> int:
    """The calls so far to a simulated function in this process, or one of README.md's counters."""
    function = ctypes.CDLL("libcuda.so.1").commpool_sim_count
    function.restype = ctypes.c_int64
    return int(function(name.encode()))


def load() -> None:
    if not hasattr(ctypes.CDLL(None), "commpool_sim_count"):
        return
    import torch

    path = HERE / f"operators-{importlib.metadata.version('torch')}.so"
    if not path.exists():
        raise RuntimeError(f"{path} has not been built: only the torch of ./dev can be simulated")
    operators = ctypes.CDLL(path)
    operators.commpool_sim_route_operators()
    torch.cuda._lazy_call(operators.commpool_sim_poison_freed_blocks)

    major, minor, patch = torch.cuda.nccl.version()[:3]
    os.environ.setdefault("COMMPOOL_SIM_NCCL_VERSION", f"{major}{minor:02}{patch:02}")
    _avoid_kernels_that_only_cuda_has()


def _avoid_kernels_that_only_cuda_has() -> None:
    import torch

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)

    def rms_norm(*arguments):
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return torch.ops.aten._fused_rms_norm.default._op_dk(composite, *arguments)

    # The CPU's kernel would draw from the CPU's generator.
    def dropout(tensor, p, train):
        if train is False:
            return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
        mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(1 - p)
        return tensor * mask * (0 if p == 1 else 1 / (1 - p)), mask

    # The CPU's products have no `out_dtype`. To widen the factors first loses nothing.
    def with_out_dtype(product):
        def kernel(*arguments, out=None, **scales):
            *tensors, dtype = arguments
            *added, left, right = (tensor.dtype for tensor in tensors)
            widens = dtype == torch.float32 and left in (torch.float16, torch.bfloat16)
            if left != right or not (dtype == left or widens) or not {*added} <= {left, dtype}:
                given = ", ".join(str(tensor.dtype) for tensor in tensors)
                raise RuntimeError(f"{product.__name__} of {given} cannot have out_dtype {dtype}")
            return product(*(tensor.to(dtype) for tensor in tensors), **scales, out=out)

        return kernel

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for key in ("AutogradCUDA", "CUDA"):
            library.impl("_fused_rms_norm", rms_norm, key)
        library.impl("native_dropout", dropout, "CUDA")
        for name in ("mm", "addmm", "bmm", "baddbmm"):
            for overload in ("dtype", "dtype_out"):
                library.impl(f"{name}.{overload}", with_out_dtype(getattr(torch, name)), "CUDA")
    _kept.append(library)
