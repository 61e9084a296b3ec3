"""Finds races on reused memory in a real FSDP2 run, with no GPU.

Every pool tensor of the run gets a twin from a real group on the simulated GPU, made and dropped at
the same moments and through the same native code as a GPU tensor. Each operation on a tensor counts
as one on its twin's addresses, on the stream that is current. A race is an operation that is not
ordered after all those on an earlier buffer at these addresses.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import commpool.torch
from clocks import Timeline
from commpool.torch import _internals
from commpool.torch._dlpack import dlpack_type
from simulated import Driver, address_of

# Twins are this much larger, so that a tiny model leases and gives back slabs as a real one does.
SCALE = 512


@dataclass
class Twin:
    addresses: range
    capsule: object
    earlier: Counter
    uses: Counter = field(default_factory=Counter)


@dataclass
class Findings:
    races: list = field(default_factory=list)
    # Operations that had to follow one on another stream, and slabs that had to be finished with.
    handovers: int = 0
    unmaps: int = 0
    streams: set = field(default_factory=set)


def overlap(first, second):
    return first.start < second.stop and second.start < first.stop


class Mirror(TorchDispatchMode):
    """Patches torch and commpool for the rest of the process. Operations count while it is entered.

    `rule` weakens the library, by hiding things from it:
      "no_wait"     its waits do nothing
      "no_finish"   it takes every event for complete
      "acquiring"   it never learns which stream is current at a release
      "releasing"   it never learns which stream a buffer was acquired on
    """

    def __init__(self, rule=None):
        super().__init__()
        self.findings = Findings()
        self._rule = rule
        self._driver = Driver()
        self._timeline = Timeline(self._driver, self._unmapped)
        self._timeline.replace_torch_streams()
        self._group = commpool.connect().group("mirror", "cuda:0", registration="none")
        self._live = {}  # By the addresses of the tensor.
        self._dead = []
        self._stand_ins = {}
        if rule == "no_wait":
            self._driver.drop("cuStreamWaitEvent")
        if rule == "no_finish":
            self._driver.drop("cuEventQuery")
        self._patch_pool()
        self._patch_all_gather()

    def _patch_pool(self):
        empty, mark_step = commpool.torch.Pool.empty, commpool.torch.Pool.mark_step

        def mirrored_empty(pool, *arguments, **options):
            tensor = empty(pool, *arguments, **options)
            self._acquire(tensor.untyped_storage())
            return tensor

        def mirrored_mark_step(pool):
            mark_step(pool)
            self._group.mark_step()

        commpool.torch.Pool.empty = mirrored_empty
        commpool.torch.Pool.mark_step = mirrored_mark_step

    def _patch_all_gather(self):
        """NCCL runs an asynchronous collective on a stream of its own, which wait() waits for."""
        stock = type(_internals.stock_all_gather)
        gather, own_stream = stock.__call__, torch.cpu.Stream()

        class Work(dist.Work):
            def __init__(self):
                super().__init__()
                self._done = own_stream.record_event()

            def wait(self, timeout=None):
                self._done.wait()
                return True

        def like_nccl(comm, output, shard, group, async_op):
            if not async_op:
                return gather(comm, output, shard, group, False)
            own_stream.wait_stream(torch.cpu.current_stream())
            with torch.cpu.stream(own_stream):
                gather(comm, output, shard, group, False)
            return Work()

        stock.__call__ = like_nccl

    def _acquire(self, storage):
        stream = first = torch.cpu.current_stream().handle
        if self._rule == "releasing":  # A stream with no work, whose waits are passed on below.
            if stream not in self._stand_ins:
                self._stand_ins[stream] = self._driver.new_stream()
            first = self._stand_ins[stream]
        answers = [first]

        def current_stream():
            if answers:
                return answers.pop()
            return stream if self._rule == "acquiring" else torch.cpu.current_stream().handle

        size = storage.nbytes() * SCALE
        capsule = self._group._handle.export_tensor(
            (size,), dlpack_type(torch.uint8), current_stream, 0.0
        )
        self._timeline.wait(stream, self._timeline.now(first))
        addresses = range(address_of(capsule), address_of(capsule) + size)
        assert not any(overlap(addresses, twin.addresses) for twin in self._live.values())
        key = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        self._live[key] = Twin(addresses, capsule, self._uses_of(addresses))
        weakref.finalize(storage, self._release, key)

    def _release(self, key):
        twin = self._live.pop(key)
        self._dead.append(twin)
        twin.capsule = None

    def _uses_of(self, addresses):
        uses = Counter()
        for twin in self._dead:
            if overlap(twin.addresses, addresses):
                uses |= twin.uses
        return uses

    def _unmapped(self, addresses, seen):
        self.findings.unmaps += 1
        if not self._uses_of(addresses) <= seen:
            self.findings.races.append("cuMemUnmap")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            for tensor in tree_leaves((args, kwargs)):
                if type(tensor) is torch.Tensor:
                    self._use(tensor.data_ptr(), operator)
        return operator(*args, **kwargs or {})

    def _use(self, address, operator):
        stream = torch.cpu.current_stream().handle
        for twin in [twin for key, twin in self._live.items() if address in key]:
            clock = self._timeline.run(stream)
            twin.uses[stream] = clock[stream]
            self.findings.streams.add(stream)
            self.findings.handovers += bool(twin.earlier.keys() - {stream})
            if not twin.earlier <= clock:
                self.findings.races.append(str(operator))

    def finish(self):
        """Closes the group, which must hold nothing. Returns the findings and the group's stats."""
        stats = self._group.stats()
        assert stats.live_buffers == 0
        self._group.close()
        self._timeline.catch_up()
        assert self._driver.take_violations() == ""
        return self.findings, stats
