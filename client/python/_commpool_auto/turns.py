"""The Python side of `commpoolctl run --turns`.

The preloaded library can pause a job anywhere. This makes a pause cheaper: it stops the script
where few tensors are alive, and says which of torch's blocks need not be copied.
"""

import ctypes
import os
import re
import sys
import threading
from types import FrameType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

# As in client/turns/script.h.
_STEP, _FORWARD, _FORWARD_WITHOUT_GRADIENTS = range(3)
_RUNNING, _WANTED = 0, -1

_library = ctypes.CDLL(None)


def start() -> None:
    if not hasattr(_library, "commpool_turns_join"):
        _say("this process does not take turns, since something has changed its LD_PRELOAD.")
        return
    _library.commpool_turns_await_change.argtypes = [ctypes.c_int64]
    _library.commpool_turns_await_change.restype = ctypes.c_int64
    _library.commpool_turns_answer.argtypes = [ctypes.c_int64, ctypes.c_void_p, ctypes.c_size_t]
    _library.commpool_turns_join()
    register_optimizer_step_post_hook(_after_step)
    torch.cuda._lazy_call(_when_cuda_starts)


def _say(text: str) -> None:
    print(f"commpool: {text}", file=sys.stderr, flush=True)


def _when_cuda_starts() -> None:
    """commpoolctl has checked the environment, but the script may have changed it since."""
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        _say(f"this job cannot take turns: it needs torch's own allocator, and has {backend}.")
        os._exit(1)
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    without, found = re.subn(r"(expandable_segments\s*:\s*)True", r"\1False", settings)
    if found:
        _say("expandable_segments is turned off, since such memory cannot take turns.")
        torch._C._accelerator_setAllocatorSettings(without)
    threading.Thread(target=_serve, name="commpool-turns", daemon=True).start()


def _serve() -> None:
    """Modules are hooked only while another job waits, since a global hook slows every call."""
    state, hook = _RUNNING, None
    while True:
        state = _library.commpool_turns_await_change(state)
        if state == _WANTED:
            hook = torch.nn.modules.module.register_module_forward_pre_hook(_before_forward)
            continue
        if state != _RUNNING:
            dead = _dead_blocks()
            _library.commpool_turns_answer(
                state, (ctypes.c_uint64 * len(dead))(*dead), len(dead) // 2
            )
        if hook is not None:
            hook.remove()
            hook = None


def _dead_blocks() -> list[int]:
    """Addresses and sizes in turn. A free block of a graph's pool can carry data between graphs."""
    return [
        number
        for segment in torch.cuda.memory_snapshot(include_traces=False)
        if tuple(segment["segment_pool_id"]) == (0, 0)
        for block in segment["blocks"]
        if block["state"] == "inactive"
        for number in (block["address"], block["size"])
    ]


def _reach(point: int) -> None:
    if _library.commpool_turns_reach(point):
        while not _library.commpool_turns_knock():  # In Python, so that Ctrl-C works.
            pass


def _after_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _reach(_STEP)


def _before_forward(*_: object) -> None:
    if torch.compiler.is_compiling() or torch._C._current_graph_task_id() != -1:
        return
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame is not None:
        depth += frame.f_code.co_name == "_call_impl"
        frame = frame.f_back
    if depth == 1:
        _reach(_FORWARD if torch.is_grad_enabled() else _FORWARD_WITHOUT_GRADIENTS)
