"""Follows the CUDA graphs that any thread captures, from the first call of ``follow`` on."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

captured: weakref.WeakSet[object] = weakref.WeakSet()
_underway: weakref.WeakSet[object] = weakref.WeakSet()
_beginning = threading.Lock()


@functools.cache
def follow() -> None:
    begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

    @functools.wraps(begin)
    def note_and_begin(graph: torch.cuda.CUDAGraph, *arguments: Any, **options: Any) -> None:
        with _beginning:
            captured.add(graph)
            begin(graph, *arguments, **options)
            _underway.add(graph)

    @functools.wraps(end)
    def end_and_note(graph: torch.cuda.CUDAGraph) -> None:
        try:
            end(graph)
        finally:
            _underway.discard(graph)

    torch.cuda.CUDAGraph.capture_begin = note_and_begin  # type: ignore[method-assign,assignment]
    torch.cuda.CUDAGraph.capture_end = end_and_note  # type: ignore[method-assign,assignment]


@contextlib.contextmanager
def none_beginning() -> Iterator[bool]:
    """No capture begins inside the block. Gives whether one is underway."""
    with _beginning:
        yield bool(_underway)
