"""The size of a turn: as it was given, and as it turns out."""

import os
import re

import torch

import commpool
from commpool._sizes import Size, to_bytes
from commpool.torch._internals import memory

WHOLE_POOL = (1 << 64) - 1


def bytes_of(size: Size, device: torch.device) -> int:
    """``size`` may also be ``"auto"``, or a part of the device such as ``"70%"``."""
    text = size.strip().lower() if isinstance(size, str) else ""
    if text == "auto":
        return WHOLE_POOL if device.type == "cuda" else 0  # On the host, only the parts count.
    if not text.endswith("%"):
        return to_bytes(size)
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", text) or not 0 < float(text[:-1]) <= 100:
        raise commpool.InvalidArgument(f"{size!r} is not a size: expected above 0% and up to 100%")
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(total * float(text[:-1]) / 100)


def peak_between(first: memory.Reserved, last: memory.Reserved) -> int:
    """The most that torch has had reserved in between, or a little more.

    Resetting torch's own peak would spoil it for the script. That peak is one bound, and what torch
    had at first with all that it has asked for since is another.
    """
    return max(last.now, min(last.peak, first.now + last.ever - first.ever))
