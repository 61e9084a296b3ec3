"""commpool for SGLang: see docs/sglang.md.

COMMPOOL_SGLANG=1 sglang serve --model-path MODEL --enable-memory-saver \\
    --custom-weight-loader commpool.sglang.load

SGLang imports this in every process once commpool is installed, so it imports nothing heavy.
"""

import json
from typing import TYPE_CHECKING, Any

import commpool
from commpool._switch import import_if_on

if TYPE_CHECKING:
    import torch

__all__ = ["update"]

_LOADER = "commpool.sglang.load"
_hooks: Any = None


def register() -> None:
    """SGLang calls this as a plug-in."""
    global _hooks
    _hooks = import_if_on("COMMPOOL_SGLANG", "commpool.sglang._hooks")


def update(
    name: str, version: int | None = None, *, device: str = "cpu", timeout: float = 60.0
) -> dict[str, Any]:
    """Return the arguments of ``update_weights_from_tensor`` that load a published version.

    Args:
        version: The number to wait for. By default the latest version is loaded.
        device: The pool that it was published in.
        timeout: How many seconds to wait for it.
    """
    import torch

    request = {"name": name, "version": version, "device": device, "timeout": timeout}
    # An empty tensor needs no shared memory, so the request can come from any process.
    return {"named_tensors": [(json.dumps(request), torch.empty(0))], "load_format": _LOADER}


def load(model: "torch.nn.Module", named_tensors: list[tuple[str, "torch.Tensor"]]) -> None:
    """SGLang calls this on each rank, with what ``update`` returned."""
    if _hooks is None:
        raise commpool.FailedPrecondition(
            "the commpool plug-in is off: start SGLang with COMMPOOL_SGLANG=1"
        )
    _hooks.rank.load(model, [name for name, _ in named_tensors])
