"""Writes down when tensors are made and when their memory dies."""

import itertools
import weakref
from collections.abc import Callable

import torch

from commpool.trace import Event, Trace


class Journal:
    """A trace in the making. `stream` names the stream that is current when it is called."""

    def __init__(self, stream: Callable[[], str]) -> None:
        self.events: list[Event] = []
        self._stream = stream
        self._ids = itertools.count()

    def watch(self, tensor: torch.Tensor, size: int, kind: str, group: str = "") -> int:
        """Note a buffer of ``size`` bytes that lives as long as the tensor. Returns its id."""
        event = Event("alloc", next(self._ids), size, kind, group)
        self._note(event)
        weakref.finalize(tensor.untyped_storage(), self._note, event._replace(op="free"))
        return event.id

    def mark_step(self) -> None:
        self.events.append(Event("step"))

    def trace(self) -> Trace:
        return Trace(tuple(self.events))

    def _note(self, event: Event) -> None:
        self.events.append(event._replace(stream=self._stream()))


class FirstSteps(Journal):
    """Keeps only the first few steps that use each kind of buffer, so later ones pay nothing."""

    _STEPS = 3
    _MOST_EVENTS = 1 << 17

    def __init__(self, stream: Callable[[], str]) -> None:
        super().__init__(stream)
        self.wanted = {"ag_out", "rs_in"}
        """The kinds that are worth a call to `offer`."""
        self._unseen = set(self.wanted)
        self._steps_left = 0

    def offer(self, tensor: torch.Tensor, size: int, kind: str) -> None:
        if kind in self._unseen:  # Training may start after any number of evaluations.
            self._unseen.remove(kind)
            self._steps_left = self._STEPS
            self.wanted = {"ag_out", "rs_in"}
        if len(self.events) < self._MOST_EVENTS:
            self.watch(tensor, size, kind)

    def mark_step(self) -> None:
        if self._steps_left > 0:
            super().mark_step()
            self._steps_left -= 1
            if self._steps_left == 0:
                self.wanted = set(self._unseen)
