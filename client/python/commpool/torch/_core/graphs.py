"""Follows the CUDA graphs that any thread captures, from the first call of ``follow`` on."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

captured: weakref.WeakSet[object] = weakref.WeakSet()
count = 0
"""How many captures have begun."""
around_capture: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
"""Each is entered on the capturing thread, for as long as the capture lasts."""
_underway: weakref.WeakKeyDictionary[object, contextlib.ExitStack] = weakref.WeakKeyDictionary()
_beginning = threading.RLock()


@functools.cache
def follow() -> None:
    kind = torch.cuda.CUDAGraph
    begin, end, reset = kind.capture_begin, kind.capture_end, kind.reset
    captured.update(each for each in gc.get_objects() if issubclass(type(each), kind))

    @functools.wraps(begin)
    def note_and_begin(graph: torch.cuda.CUDAGraph, *arguments: Any, **options: Any) -> None:
        global count
        with _beginning, contextlib.ExitStack() as entered:
            for around in around_capture:
                entered.enter_context(around())
            captured.add(graph)
            count += 1
            begin(graph, *arguments, **options)
            _underway[graph] = entered.pop_all()

    @functools.wraps(end)
    def end_and_note(graph: torch.cuda.CUDAGraph) -> None:
        with _underway.get(graph, contextlib.nullcontext()):
            try:
                end(graph)
            finally:
                _underway.pop(graph, None)

    @functools.wraps(reset)
    def reset_and_note(graph: torch.cuda.CUDAGraph) -> None:
        reset(graph)
        captured.discard(graph)

    kind.capture_begin = note_and_begin  # type: ignore[method-assign,assignment]
    kind.capture_end = end_and_note  # type: ignore[method-assign,assignment]
    kind.reset = reset_and_note  # type: ignore[method-assign,assignment]


@contextlib.contextmanager
def none_beginning() -> Iterator[bool]:
    """No capture begins inside the block. Gives whether one is underway."""
    with _beginning:
        yield bool(_underway)
