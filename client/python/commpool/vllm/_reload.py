"""One reload of a vLLM model, in either of vLLM's modes, and what it has filled."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from commpool.torch._engines.parameters import Marks, checkpoint_parameters
from commpool.torch._engines.versions import Tensors
from commpool.vllm._release import require

# isort: split
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise

require(reload, "initialize_layerwise_reload", "finalize_layerwise_reload")
require(layerwise, "get_layerwise_info", "_place_kernel_tensors", "LOADING_LAYERS")


@contextlib.contextmanager
def without_lora(model: torch.nn.Module) -> Iterator[None]:
    """Puts each layer in the place of its LoRA wrapper, which changes its parameters' names."""
    wrappers = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if "base_layer" in dict(child.named_children())
    ]
    for parent, name, wrapper in wrappers:
        parent.register_module(name, wrapper.get_submodule("base_layer"))
    try:
        yield
    finally:
        for parent, name, wrapper in wrappers:
            parent.register_module(name, wrapper)


def start(model: torch.nn.Module) -> None:
    getattr(reload, "start_reload", reload.initialize_layerwise_reload)(model)


def finish(model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
    if hasattr(reload, "finish_reload"):
        reload.finish_reload(model, model_config, device)
    else:
        reload.finalize_layerwise_reload(model, model_config)


def abandon(model: torch.nn.Module) -> None:
    """A layer keeps what it has been given until it is whole, and would mix it into a retry."""
    for layer in model.modules():
        info = layerwise.get_layerwise_info(layer)
        if info.can_load() and info.kernel_tensors is not None:
            layerwise._place_kernel_tensors(layer, info)
            info.reset()
    layerwise.LOADING_LAYERS.clear()


def load(model: Any, tensors: Tensors, quantized: bool, kept: set[str]) -> set[str]:
    """Between ``start`` and ``finish``. Returns the parameters that are neither filled nor kept."""
    with without_lora(model):
        wanted = checkpoint_parameters(model, quantized)
        wanted = {name: x for name, x in wanted.items() if name not in kept}
        places = {name: _Place(model, name, x) for name, x in wanted.items()}
        marks = Marks({name: x for name, x in wanted.items() if not x.is_meta})
        model.load_weights(tensors)
    left = marks.left()
    filled = {place.identity for name, place in places.items() if place.is_filled(name in left)}
    missing = {x.identity: name for name, x in reversed(places.items()) if x.identity not in filled}
    return set(missing.values())


class _Place:
    """One name of a parameter.

    A direct reload writes in place. A layerwise one puts a tensor with no memory there, collects
    what is loaded into it, and moves all of a layer into place when that is whole.
    """

    def __init__(self, model: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        path, _, self._name = name.rpartition(".")
        self._info = layerwise.get_layerwise_info(model.get_submodule(path))
        self._is_meta = parameter.is_meta
        real = self._info.kernel_tensors[0] if self._info.kernel_tensors else {}
        self.identity = id(real.get(self._name, parameter))

    def is_filled(self, has_mark: bool) -> bool:
        if any(name == self._name for name, _ in self._info.loaded_weights):
            return True
        return not (self._info.can_load() if self._is_meta else has_mark)
