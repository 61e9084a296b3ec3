"""What a pool has in common with a model's hooks and with turns."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import commpool
from commpool import _native
from commpool._wrapper import handle_of
from commpool.torch import _internals
from commpool.torch._core import backends
from commpool.torch._core.backends import label
from commpool.torch._core.device import resolve_device
from commpool.torch._core.full import empty_cache
from commpool.torch._core.report import Account
from commpool.torch._core.served import Served


class PoolCore:
    """Keeps a pool's group in step with its process groups, and with the model that it serves.

    ``options`` are the rest of those of ``Session.group``.
    """

    def __init__(
        self,
        name: str,
        device: torch.device,
        process_group: dist.ProcessGroup | None,
        dir: str | os.PathLike[str] | None,
        timeout: float | None,
        registration: commpool.Registration | None,
        **options: Any,
    ) -> None:
        self.name = name
        self.device = device
        self.dir = dir
        self._session = commpool.connect(dir)
        on_gpu = self.device.type == "cuda"
        self.registers = on_gpu and registration != "none"
        self.served = Served(self.device, self.registers)
        rank, size, exchange, default_timeout = 0, 1, None, 300.0
        if process_group is not None and process_group.size() > 1:
            rank, size = process_group.rank(), process_group.size()
            exchange = self.served.exchange_over(process_group)
            default_timeout = backends.timeout(process_group, self.device)
        self.group = self._session.group(
            self.name,
            self.device,
            rank=rank,
            size=size,
            registration=registration,
            exchange=exchange,
            timeout=default_timeout if timeout is None else timeout,
            **options,
        )
        self.current_stream = (
            _internals.groups.current_stream_getter(self.device) if on_gpu else None
        )
        if on_gpu:
            _native.set_full_device_handler(empty_cache)
        self._acquires_seen = 0
        self.undo: list[Callable[[], object]] = []  # Each removes one of the model's hooks.
        self._process_group = process_group if exchange else None  # The one whose store it uses.
        self.place = rank, size
        self._spans_world = process_group is dist.group.WORLD or (
            process_group is not None and size == dist.get_world_size()
        )
        self.vacate: Callable[[], None] | None = None  # Frees what a hook holds between steps.
        self.account: Account | None = None
        self.unpins = 0
        if process_group is not None:
            self.served.add(process_group)

    def add_communicators(self, create: bool) -> None:
        if not self.served.is_intact():
            if lost := self.served.lost():
                self.close(deregister=False)
                raise commpool.FailedPrecondition(
                    f"a process group of pool {self.name} has been destroyed or aborted, or has "
                    f"failed, so the pool is closed: {label(lost[0])}"
                )
            self._rebind(None)  # torch has given a group a new communicator.
        self.served.add_communicators(self.group, create)

    def prepare_to_resume(self, process_group: dist.ProcessGroup | None) -> None:
        groups = filter(None, [self._process_group, *self.served])
        destroyed = any(map(_internals.groups.is_destroyed, groups))
        if process_group is not None or destroyed or not self.served.is_intact():
            self._rebind(process_group)
        self.add_communicators(create=True)

    def _rebind(self, group: dist.ProcessGroup | None) -> None:
        """Move to a new process group, and forget those that have been lost."""
        if group is None and self._process_group is not None:
            group = self._process_group
            if _internals.groups.is_destroyed(group):
                if not (self._spans_world and dist.group.WORLD):
                    raise commpool.FailedPrecondition(
                        f"the process group of pool {self.name} has been destroyed: make it "
                        "again, and pass it to resume() as process_group="
                    )
                group = dist.group.WORLD
        if group is not None and (group.rank(), group.size()) != self.place:
            raise commpool.InvalidArgument(
                "pool {} is rank {} of {}, but in the new process group rank {} of {}".format(
                    self.name, *self.place, group.rank(), group.size()
                )
            )
        exchange = None
        if group is not None and group.size() > 1:
            exchange = self.served.exchange_over(group)
        self.group.rebind(exchange)
        self._process_group = group if exchange else None
        self.served.start_again(group)

    def prepare_to_suspend(self) -> None:
        if not self.served.is_intact():
            self._rebind(None)
        if self.vacate:
            self.vacate()
        if self.registers:
            torch.cuda.synchronize(self.device)  # Collectives run on streams that we never see.
        self._await_dead_tensors()

    def _await_dead_tensors(self) -> None:
        """A dropped tensor may be in a cycle, or still with a backend's thread."""

        def any_live() -> bool:
            stats = _native.group_stats(handle_of(self.group))
            return stats["live_buffers"] > stats["pinned_buffers"]

        if any_live():
            gc.collect()
        deadline = time.monotonic() + 1
        while any_live() and time.monotonic() < deadline:
            time.sleep(0.002)

    def note_use(self, tensor: torch.Tensor) -> None:
        """Like ``record_stream`` with the current stream, for a tensor as ``empty`` made it."""
        if self.current_stream:
            _native.record_tensor_stream(tensor.data_ptr(), self.current_stream())

    def end_use(self, tensor: torch.Tensor) -> None:
        """Say that the current stream has the tensor's last use, and has waited for the others."""
        if self.current_stream:
            _native.end_tensor_use(tensor.data_ptr(), self.current_stream())

    def has_new_requests(self) -> bool:
        """Whether a tensor has been made since this was last asked."""
        before, self._acquires_seen = (
            self._acquires_seen,
            _native.group_stats(handle_of(self.group))["acquires"],
        )
        return self._acquires_seen != before

    def take_over(self, device: torch.device) -> None:
        """Leave the model that it serves, if any, for one on this device."""
        if resolve_device(device) != self.device:
            raise commpool.InvalidArgument(
                f"pool {self.name} is on {self.device}, and the model on {device}"
            )
        self.unhook()

    def unhook(self) -> None:
        self.vacate = self.account = None
        while self.undo:
            self.undo.pop()()

    def close(self, deregister: bool) -> None:
        self.unhook()
        if not deregister:
            self.group.abandon()
        elif self.registers:
            torch.cuda.synchronize(self.device)  # Collectives run on streams that we never see.
        self._session.close()
