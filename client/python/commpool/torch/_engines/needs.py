"""What can be told of a version from its names and dtypes, while the old weights are whole."""

import re
from collections.abc import Collection, Mapping, Sequence

import torch

import commpool
from commpool.torch._engines.parameters import Parameters, some_of
from commpool.torch._weights.fetch import Weights

_OF_ONE_EXPERT = re.compile(r"(.*\.experts\.)\d+(\..+)")
_BEFORE_THE_LAYER = re.compile(r"^.*?\.(?=\d+\.)")
# What torch.compile, FSDP1, activation checkpointing and PEFT put into the middle of a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)


class Needs:
    """The tensors that a version must have for a model.

    Args:
        parameters: Those that a version must fill.
        fused: For each fused module, the modules of a checkpoint that it is made of.
        quantized: Whether the engine's checkpoint is.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        parameters: Parameters,
        fused: Mapping[str, Sequence[str]],
        quantized: bool,
    ) -> None:
        self._fused = fused
        names: dict[int, list[str]] = {}
        for name, parameter in parameters.items():
            names.setdefault(id(parameter), []).append(name)
        # For each parameter, the sets of tensors of which any one would fill it.
        self._needed = [[self._unfused([name]) for name in tied] for tied in names.values()]
        self._known = self._unfused({*model.state_dict(), *dict(model.named_buffers())})
        self._known_tails = set(map(_tail, self._known))
        narrow = [name for name, x in parameters.items() if quantized and _is_narrow(name, x)]
        self._narrow = self._unfused(narrow)
        self._experts = _count_experts(model)

    def check(self, weights: Weights) -> dict[str, str]:
        """Refuse it, or return the version's name for each tensor by the name to load it under."""
        names = self._plain_names(weights)
        given = set(names)
        if any(".lora_A." in name for name in given - self._known):
            raise commpool.InvalidArgument(
                f"version {weights.version} has a LoRA adapter's tensors. Merge them into the "
                "weights, or load them by themselves as an adapter."
            )
        self._check_dtypes(weights, names)
        if given <= self._known:  # The model and the version name things alike.
            refuse_if_missing(weights, self._missing(given))
        # A fused parameter looks loaded once it has any part.
        siblings = {
            name.replace(f".{part}.", f".{other}.")
            for parts in self._fused.values()
            for part in parts
            for name in given
            if f".{part}." in name and (name in self._known or not name.endswith(".bias"))
            for other in parts
        }
        refuse_if_missing(weights, {x for x in siblings - given if _tail(x) in self._known_tails})
        # All of a layer's experts are one fused parameter too.
        kinds = {found.groups() for found in map(_OF_ONE_EXPERT.fullmatch, given) if found}
        experts = {f"{layer}{n}{part}" for layer, part in kinds for n in range(self._experts)}
        refuse_if_missing(weights, experts - given)
        return names

    def _plain_names(self, weights: Weights) -> dict[str, str]:
        """Without what a trainer's wrappers have added."""
        names = {_WRAPPERS.sub("", name): name for name in weights}
        shorter = names
        while not shorter.keys() <= self._known:
            heads = {name.partition(".")[0] for name in shorter}
            if len(heads) > 1 or any("." not in name for name in shorter):
                return names
            shorter = {name.partition(".")[2]: key for name, key in shorter.items()}
            if heads == {"module"}:  # DDP's. Any other prefix may be one that the loader expects.
                names = shorter
        return shorter

    def _check_dtypes(self, weights: Weights, names: dict[str, str]) -> None:
        """A loader would cast floats to a quantized parameter's dtype, with no scaling."""
        narrow = self._narrow.intersection(names)
        if self._narrow:
            narrow |= {
                name
                for name in names.keys() - self._known
                if name.endswith("weight")
                and (f"{name}_scale" in names or f"{name}_scale_inv" in names)
            }
        wide = [name for name in narrow if _is_wide(weights[names[name]])]
        if wide:
            raise commpool.InvalidArgument(
                f"the engine's checkpoint is quantized, and version {weights.version} has plain "
                f"floats for {some_of(wide)}. Publish them quantized, with their scales, as the "
                "checkpoint has them."
            )

    def _missing(self, given: set[str]) -> set[str]:
        lacking = (ways for ways in self._needed if not any(way <= given for way in ways))
        return {name for ways in lacking for name in ways[0] - given}

    def _unfused(self, names: Collection[str]) -> set[str]:
        found = set()
        for name in names:
            parts = [
                name.replace(f".{module}.", f".{part}.")
                for module, parts in self._fused.items()
                if f".{module}." in name
                for part in parts
            ]
            found.update(parts or [name])
        return found


def _tail(name: str) -> str:
    """From the layer's number on. Engines often rename only what comes before."""
    return _BEFORE_THE_LAYER.sub("", name)


def _is_wide(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def _is_narrow(name: str, parameter: torch.Tensor) -> bool:
    return name.endswith("weight") and not _is_wide(parameter)


def _count_experts(model: torch.nn.Module) -> int:
    """Of each layer, by the model's Hugging Face config. It is 0 if that gives no one number."""
    config = getattr(model, "config", None)
    config = getattr(config, "text_config", config)
    for key in "n_routed_experts", "num_local_experts", "num_experts":
        if isinstance(count := getattr(config, key, None), int):
            return count
    return 0


def refuse_if_missing(weights: Weights, missing: Collection[str]) -> None:
    if missing:
        raise commpool.InvalidArgument(f"version {weights.version} lacks {some_of(missing)}")
