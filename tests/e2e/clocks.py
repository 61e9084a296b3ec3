"""Vector clocks in place of torch.cpu's streams and events, which do nothing.

Each stream is also one of the simulated driver. The waits that FSDP2 asks of torch and those that
libcommpool asks of the driver then meet in one order, which says of any two operations whether a
GPU would have had to run one before the other.
"""

from collections import Counter

import torch

# A clock is a Counter: for each stream's handle, how many of its operations come before this point.
# So `a | b` joins two clocks, and `a <= b` says that b has seen all that a has.


class Timeline:
    """All of a process's streams. `on_unmap(addresses, clock)` is told what the host had seen."""

    def __init__(self, driver, on_unmap):
        self._driver = driver
        self._on_unmap = on_unmap
        self._streams = {}
        self._events = {}
        self._host = Counter()

    def replace_torch_streams(self):
        timeline = self

        class Event:
            def __init__(self):
                self.clock = Counter()

            def record(self, stream=None):
                self.clock = timeline.now((stream or torch.cpu.current_stream()).handle)

            def wait(self, stream=None):
                (stream or torch.cpu.current_stream()).wait_event(self)

        class Stream:
            def __init__(self, priority=0, handle=None):
                self.handle = timeline._driver.new_stream() if handle is None else handle

            def record_event(self):
                event = Event()
                event.record(self)
                return event

            def wait_event(self, event):
                timeline.wait(self.handle, event.clock)

            def wait_stream(self, stream):
                timeline.wait(self.handle, timeline.now(stream.handle))

        torch.cpu.Event, torch.cpu.Stream = Event, Stream
        torch.cpu._current_stream = torch.cpu._default_cpu_stream = Stream(handle=0)
        torch.accelerator.current_stream = torch.cpu.current_stream

    def now(self, stream):
        """What work that is queued on `stream` now comes after."""
        self.catch_up()
        return self._clock(stream)

    def wait(self, stream, clock):
        self._streams[stream] = self.now(stream) | clock

    def run(self, stream):
        """Queues an operation, and returns its clock."""
        self._streams[stream] = self.now(stream) + Counter([stream])
        return self._streams[stream]

    def _clock(self, stream):
        return self._streams.get(stream, Counter()) | self._host

    def catch_up(self):
        """Applies what libcommpool has asked of the driver since the last time."""
        for call, first, second in self._driver.take_order():
            if call == "cuEventRecord":
                self._events[first] = self._clock(second)
            elif call == "cuStreamWaitEvent":
                self._streams[first] = self._clock(first) | self._events[second]
            elif call == "cuEventQuery":
                self._host = self._host | self._events[first]
            else:
                self._on_unmap(range(first, first + second), self._host)
