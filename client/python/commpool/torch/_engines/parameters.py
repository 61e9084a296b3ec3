"""Which of an engine's parameters a checkpoint fills, and whether a loader has filled them."""

from collections.abc import Collection, Mapping

import torch

from commpool.torch._internals import dispatch

Parameters = Mapping[str, torch.Tensor]

_MOST_NAMED = 5
# A checkpoint may leave these out, and the engine then has a value of its own.
_OPTIONAL = {"q_scale", "k_scale", "v_scale", "prob_scale", "input_scale_ub"}
# A NaN in each wide float, and as eight narrow numbers too unlikely to be met.
_MARK = 0xF5, 0xFF, 0xF3, 0xFF, 0xA5, 0xFF, 0xF9, 0xFF


def checkpoint_parameters(model: torch.nn.Module, quantized: bool) -> dict[str, torch.Tensor]:
    """Under each of their names. ``quantized`` is whether the checkpoint is."""
    found: dict[str, torch.Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if name in _OPTIONAL or not parameter.numel():
                continue
            # Quantization adds scales and tables. The engine computes those that have no loader,
            # and all of them if it quantizes as it loads.
            is_plain = name.endswith(("weight", "bias")) or not getattr(
                module, "quant_method", None
            )
            if is_plain or (quantized and hasattr(parameter, "weight_loader")):
                found[f"{path}.{name}" if path else name] = parameter
    return found


def is_quantized(hf_config: object) -> bool:
    """Whether the checkpoint of a Hugging Face config is."""
    configs = hf_config, getattr(hf_config, "text_config", None)
    keys = "quantization_config", "compression_config"
    return any(getattr(config, key, None) for config in configs for key in keys)


class Marks:
    """Overwrites the first bytes of each parameter, to see later which have been written since.

    That works for any loader, in any thread, whatever it calls them.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._places = {name: _first_bytes(each) for name, each in parameters.items()}
        devices = {place.device for place in self._places.values()}
        marks = {device: torch.tensor(_MARK, dtype=torch.uint8).to(device) for device in devices}
        for place in self._places.values():
            place.copy_(marks[place.device][: len(place)])

    def left(self) -> set[str]:
        """The names of those that still have their mark."""
        with dispatch.unwatched():  # To a recorder of the load, this would be a use of weights.
            return {
                name
                for name, place in self._places.items()
                if tuple(place.tolist()) == _MARK[: len(place)]
            }


def _first_bytes(parameter: torch.Tensor) -> torch.Tensor:
    """Of scales and other wide floats, only one element: a loader may leave the next as it is."""
    size = parameter.element_size()
    is_wide = parameter.is_floating_point() and size > 1
    length = size if is_wide else min(parameter.numel() * size, len(_MARK))
    place = torch.empty(0, dtype=torch.uint8, device=parameter.device)
    storage, start = parameter.untyped_storage(), int(parameter.storage_offset()) * size
    return place.set_(storage, start, (min(length, storage.nbytes() - start),), (1,))


def some_of(names: Collection[str]) -> str:
    """For a message."""
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, sorted(names)[:_MOST_NAMED])) + more
