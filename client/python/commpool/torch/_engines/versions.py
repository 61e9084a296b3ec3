"""Loads the same version on all ranks of an engine, and checks that it is complete."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

import commpool
from commpool.torch._weights.fetch import Weights, fetch
from commpool.torch._weights.team import Team

_MOST_NAMED = 5
_OF_ONE_EXPERT = re.compile(r"(.*\.experts\.)\d+(\..*weight)")


class Loader:
    """Loads versions into one model. Make it before any reload has begun.

    Args:
        fused: For each fused module, the modules of a checkpoint that it is made of.
        ranks: The engine's. All of them make each call.
    """

    def __init__(
        self,
        engine: str,
        model: torch.nn.Module,
        fused: Mapping[str, Sequence[str]],
        ranks: dist.ProcessGroup,
    ) -> None:
        self.version: int | None = None
        """Of the last load that went well."""
        self.half_loaded = False
        self.needs = Needs(model, fused)
        self._engine = engine
        self._ranks = ranks

    def load(
        self,
        into_model: Callable[[Weights], None],
        name: str,
        version: int | None,
        **where: Any,
    ) -> None:
        """Every rank loads the same version, or every rank raises. ``where`` is for ``fetch``."""
        team = Team(self._ranks)
        with _fetch_together(team, name, version, where) as weights:
            with team.attempt():
                self.needs.check_before_loading(weights)
            team.gather(None)
            self.half_loaded = True
            with team.attempt():
                try:
                    into_model(weights)
                    torch.accelerator.synchronize()
                except commpool.Error:
                    raise
                except Exception as error:
                    raise commpool.InvalidArgument(
                        f"{self._engine} cannot load version {weights.version}: {error!r}"
                    ) from error
            team.gather(None)
        self.half_loaded, self.version = False, weights.version


def incomplete_weights(cause: str) -> commpool.Error:
    return commpool.FailedPrecondition(
        f"the engine's weights are incomplete until an update succeeds. The cause: {cause}"
    )


def _fetch_together(team: Team, name: str, version: int | None, where: dict[str, Any]) -> Weights:
    """That version, or with None the latest. It is the same one on every rank."""
    while True:
        number = None
        with team.attempt():
            if not isinstance(name, str) or not isinstance(version, int | None):
                raise commpool.InvalidArgument(
                    f"an update needs a name and an integer version, "
                    f"not {name!r:.80} and {version!r:.80}"
                )
            older = None if version is None else version - 1
            weights = fetch(name, newer_than=older, **where)
            if version not in (None, number := weights.version):
                raise commpool.NotFound(
                    f"version {version} of {name!r} has been replaced by {number}. Ask for that, "
                    "or for no version, which means the latest."
                )
        if len(set(team.gather(number).values())) == 1:  # Or a new one came between two fetches.
            return weights


class Needs:
    """The tensors that a version must have for a model."""

    def __init__(self, model: torch.nn.Module, fused: Mapping[str, Sequence[str]]) -> None:
        self._fused = fused
        # A trainer has these too, unlike the scales that quantization adds.
        self.parameters = {
            key for key, _ in model.named_parameters() if key.endswith(("weight", "bias"))
        }
        self._needed_unfused = self._unfused(self.parameters)
        self._known = self._unfused({*model.state_dict(), *dict(model.named_buffers())})
        self._experts = _count_experts(model)

    def check_before_loading(self, weights: Weights) -> None:
        """Refuse what can be told from the names alone, while the old weights are still whole."""
        given = set(weights)
        if given <= self._known:  # The model and the version name things alike.
            _refuse(weights, self._needed_unfused - given)
        # A loader counts a fused parameter as loaded once it has any part.
        siblings = {
            name.replace(f".{part}.", f".{other}.")
            for parts in self._fused.values()
            for part in parts
            for name in given
            if f".{part}." in name and name.endswith(".weight")
            for other in parts
        }
        _refuse(weights, (siblings & self._known) - given)
        # All of a layer's experts are one fused parameter too.
        kinds = {found.groups() for found in map(_OF_ONE_EXPERT.fullmatch, given) if found}
        experts = {f"{layer}{n}{part}" for layer, part in kinds for n in range(self._experts)}
        _refuse(weights, experts - given)

    def check_loaded(self, weights: Weights, loaded: Collection[str] | None) -> None:
        if loaded is not None:  # Some models do not say.
            _refuse(weights, self._unfused(self.parameters.difference(loaded)))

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


def _count_experts(model: torch.nn.Module) -> int:
    """Of each layer, by the model's Hugging Face config. It is 0 if that gives no one number."""
    config = getattr(model, "config", None)
    config = getattr(config, "text_config", config)
    for key in "n_routed_experts", "num_local_experts", "num_experts":
        if isinstance(count := getattr(config, key, None), int):
            return count
    return 0


def _refuse(weights: Weights, missing: set[str]) -> None:
    if missing:
        names = ", ".join(map(repr, sorted(missing)[:_MOST_NAMED]))
        more = f", and {len(missing) - _MOST_NAMED} more" if len(missing) > _MOST_NAMED else ""
        raise commpool.InvalidArgument(f"version {weights.version} lacks {names}{more}")
