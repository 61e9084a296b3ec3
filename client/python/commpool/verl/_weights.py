"""A policy's weights, in the forms in which they can go to the engines."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from verl.utils.model import convert_weight_keys
from verl.workers.engine.fsdp.transformer_impl import unfuse_moe_params

import commpool
from commpool.torch._engines.dtypes import Narrowing
from commpool.torch._internals.shards import runs_of
from commpool.torch._weights.items import Tensors
from commpool.torch._weights.memory import Room
from commpool.verl._gather import Gather

Pairs = Iterable[tuple[str, torch.Tensor]]


class PolicyWeights:
    """It stands where verl has an iterator of gathered tensors, and gathers nothing by itself.

    With LoRA these are the base weights. verl would move the whole model to the host for them.
    """

    def __init__(self, module: torch.nn.Module, model_type: str, has_lora: bool) -> None:
        self._module = module
        self._model_type = model_type
        self._has_lora = has_lora
        self._gather: Gather | None = None
        self._is_planned = has_lora

    def size_on_gpu(self, narrowing: Narrowing) -> int | None:
        """Of the version that ``write`` makes. None if it cannot. Every rank calls this."""
        if not self._is_planned and (runs := runs_of(self._module)):
            found = {name for run in runs for member in run.members for name in member.names}
            if found == self._module.state_dict().keys():  # Or a hook of the model's changes it.
                with contextlib.suppress(commpool.Unsupported):
                    self._gather = Gather(runs, narrowing, lambda x: self._split(self._renamed(x)))
        self._is_planned = True
        return self._gather.size if self._gather else None

    def write(self, room: Room) -> None:
        runs = runs_of(self._module)
        assert self._gather is not None
        assert runs is not None
        self._gather.write(runs, room)

    def for_the_host(self, narrowing: Narrowing) -> tuple[Tensors, dict[str, Any]]:
        """What to ``publish``, and the options for its cast."""
        shards = self._module.state_dict()
        if self._has_lora:
            shards = {
                name.removeprefix("base_model.model.").replace(".base_layer.", "."): shard
                for name, shard in shards.items()
                if ".lora_" not in name
            }
        shards = self._renamed(shards)
        if any(".experts." in name and x.dim() == 3 for name, x in shards.items()):
            return self._split(narrowed(shards, narrowing)), {}  # Only whole ones can be split.
        kept = {x for x, y in shards.items() if narrowing.dtype_of(x, y.dtype, y.dim()) == y.dtype}
        return shards, {"dtype": narrowing.usual, "keep_dtype": kept}

    def _renamed(self, tensors: dict[str, torch.Tensor]) -> Any:
        model = getattr(self._module, "_fsdp_wrapped_module", self._module)
        return convert_weight_keys(tensors, model)

    def _split(self, tensors: Tensors) -> Pairs:
        pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
        split: Pairs = unfuse_moe_params(pairs, self._model_type)
        return split


def narrowed(tensors: Tensors, narrowing: Narrowing) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole tensors, one at a time. A shard is cast before it is gathered."""
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        tensor = tensor.to(narrowing.dtype_of(name, tensor.dtype, tensor.dim()))
        if isinstance(tensor, DTensor):
            tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        yield name, tensor
