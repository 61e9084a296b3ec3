"""Repeats the copies that an engine's loader has made, for the next version of the same layout.

A loader spends far longer in Python on each tensor than a GPU spends on copying it.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from commpool.torch._engines.parameters import Parameters
from commpool.torch._internals.dispatch import TorchDispatchMode, copy_each, tree_leaves, writes
from commpool.torch._weights.memory import bits_of
from commpool.torch._weights.version import Index

_BATCH = 64  # About as many tensors as one kernel of torch's takes.
_READ_NOTHING = torch.ops.aten.fill_, torch.ops.aten.zero_, torch.ops.aten.set_


class _View(NamedTuple):
    """A tensor without its memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor, base: int) -> "_View":
        offset = (tensor.data_ptr() - base) // tensor.itemsize
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)


class _Memory(dict[torch.dtype, torch.Tensor]):
    """A whole storage, as each dtype."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __missing__(self, dtype: torch.dtype) -> torch.Tensor:
        whole = torch.empty(0, dtype=dtype, device=self._storage.device).set_(self._storage)
        return self.setdefault(dtype, whole)

    def view(self, view: _View) -> torch.Tensor:
        return self[view.dtype].as_strided(view.shape, view.stride, view.offset)


class Replay:
    """Fills a model from any version that has the layout of the recorded one."""

    def __init__(self, copies: Sequence[tuple[torch.Tensor, _View]]) -> None:
        # torch copies a list with one kernel only if all of its tensors are alike.
        alike: dict[object, list[tuple[torch.Tensor, _View]]] = {}
        for target, source in copies:
            kind = target.dtype, source.dtype, target.stride() == source.stride
            alike.setdefault(kind, []).append((target, source))
        batches = (each[i : i + _BATCH] for each in alike.values() for i in _steps(each))
        self._batches = [([to for to, _ in each], [view for _, view in each]) for each in batches]

    @torch.no_grad()
    def run(self, index: Index) -> None:
        version = _Memory(index.storage)
        for targets, sources in self._batches:
            copy_each(targets, [version.view(source) for source in sources])


class _Recorder(TorchDispatchMode):
    """Watches a load. It gives up if anything but a plain copy reads what came from the version.

    So a model that quantizes, repacks or derives a tensor keeps going through its loader.
    """

    def __init__(self, model: torch.nn.Module, index: Index) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._start = index.storage.data_ptr()
        self._span = range(self._start, self._start + index.storage.nbytes())
        self._model = {_base(x): x for x in _tensors_of(model) if x.is_cuda and x.numel()}
        # By the address of a storage: for each view of it, where in the version that came from.
        self._filled: dict[int, dict[_View, _View]] = {}
        self._is_plain = True

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._is_plain:
            return result
        if func is torch.ops.aten.copy_.default:
            self._note_copy(*args[:2])
        elif func.overloadpacket not in _READ_NOTHING:
            read = {base for base in _bases((args, kwargs)) if self._has_weights(base)}
            made = tree_leaves(result)
            only_views = all(torch.is_tensor(x) and (x.is_meta or _base(x) in read) for x in made)
            if read and (writes(func) or not only_views):
                self._is_plain = False
        return result

    def replay(self, index: Index, needed: set[int]) -> Replay | None:
        """After the load. None unless the copies alone give every bit of those storages."""
        if not (self._is_plain and needed <= self._filled.keys() <= self._model.keys()):
            return None
        version, copies = _Memory(index.storage), []
        for base, filled in self._filled.items():
            storage = self._model[base].untyped_storage()
            real = _Memory(storage)
            # What no copy fills is padding. It must be zeros, as memory is after a drop.
            trial = _Memory(torch.zeros_like(real[torch.uint8]).untyped_storage())
            for target, source in filled.items():
                trial.view(target).copy_(version.view(source))
                copies.append((real.view(target), source))
            dtype = self._model[base].dtype
            covers_the_mark = any(target.offset == 0 for target in filled)
            if not (covers_the_mark and bits_of(trial[dtype]).equal(bits_of(real[dtype]))):
                return None
        return Replay(copies)

    def _has_weights(self, base: int) -> bool:
        return base in self._span or base in self._filled

    def _note_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.is_meta or source.is_meta or not target.numel():
            return
        to, origin = _base(target), _base(source)
        if origin in self._span and target.is_cuda:
            view = _View.of(source.expand_as(target), self._start)
            self._filled.setdefault(to, {})[_View.of(target, to)] = view
        elif self._has_weights(origin):
            # A reload by layers fills a temporary, and then copies all of that into place.
            is_same = _View.of(target, to) == _View.of(source, origin)
            if not is_same or (origin != to and origin in self._model) or origin in self._span:
                self._is_plain = False
            else:
                self._filled[to] = self._filled.pop(origin)


class Replays:
    """Keeps the replay of a model's last layout. ``parameters`` are those that a version fills."""

    def __init__(self, model: torch.nn.Module, parameters: Parameters) -> None:
        self._model = model
        self._needed = {_base(parameter) for parameter in parameters.values()}
        self._recorded: object = None
        self._replay: Replay | None = None

    def find(self, index: Index) -> Replay | None:
        return self._replay if self._recorded == self._key(index) else None

    @contextlib.contextmanager
    def recording(self, index: Index) -> Iterator[None]:
        """Around a load. A layout that could not be replayed is not watched again."""
        if (key := self._key(index)) == self._recorded:
            yield
            return
        recorder = _Recorder(self._model, index)
        with recorder:
            yield
        with torch.no_grad():
            self._recorded, self._replay = key, recorder.replay(index, self._needed)

    def _key(self, index: Index) -> object:
        return index.base, index.entries, [each.data_ptr() for each in self._model.parameters()]


def _tensors_of(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    for tensor in *model.parameters(), *model.buffers():
        yield tensor.data


def _base(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _bases(things: object) -> Iterator[int]:
    return (_base(x) for x in tree_leaves(things) if torch.is_tensor(x) and x.is_cuda)


def _steps(items: Sequence[object]) -> range:
    return range(0, len(items), _BATCH)
