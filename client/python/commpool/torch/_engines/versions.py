"""Finds the version that all ranks of an engine will load, and checks that it is complete."""

from collections.abc import Collection, Mapping, Sequence

import torch

import commpool
from commpool.torch._handoff.fetch import Weights, fetch
from commpool.torch._handoff.team import Team

_MOST_NAMED = 5

# For each fused module, the modules of a checkpoint that it is made of.
Fused = Mapping[str, Sequence[str]]


def fetch_together(
    team: Team, name: str, version: int | None, device: str, timeout: float
) -> Weights:
    """That version, or with None the latest. It is the same one on every rank."""
    while True:
        number = None
        with team.attempt():
            if not isinstance(name, str) or not isinstance(version, int | None):
                raise commpool.InvalidArgument(
                    f"an update has a name and a whole number, not {name!r:.80} and {version!r:.80}"
                )
            older = None if version is None else version - 1
            weights = fetch(name, newer_than=older, device=device, timeout=timeout)
            if version not in (None, number := weights.version):
                raise commpool.NotFound(
                    f"version {version} of {name!r} has been replaced by {number}. Ask for that, "
                    "or for no version, which means the latest."
                )
        if len(set(team.share(number).values())) == 1:  # Or a new one came between two fetches.
            return weights


def check_before_loading(model: torch.nn.Module, fused: Fused, weights: Weights) -> None:
    """Refuse what can be told from the names alone, while the old weights are still whole."""
    given = set(weights)
    known = _unfused(model.state_dict().keys() | dict(model.named_buffers()).keys(), fused)
    if given <= known:  # The model and the version name things alike.
        _refuse(weights, _unfused(needed(model), fused) - given)
    # A loader counts a fused parameter as loaded once it has any part.
    wanted = {
        name.replace(f".{part}.", f".{other}.")
        for parts in fused.values()
        for part in parts
        for name in given
        if f".{part}." in name and name.endswith(".weight")
        for other in parts
    }
    _refuse(weights, (wanted & known) - given)


def needed(model: torch.nn.Module) -> set[str]:
    """The parameters that a trainer has too, unlike those that quantization adds."""
    return {name for name, _ in model.named_parameters() if name.endswith(("weight", "bias"))}


def check_loaded(
    wanted: set[str], loaded: Collection[str] | None, fused: Fused, weights: Weights
) -> None:
    if loaded is not None:  # Some models do not say.
        _refuse(weights, _unfused(wanted.difference(loaded), fused))


def _unfused(names: Collection[str], fused: Fused) -> set[str]:
    found = set()
    for name in names:
        module = next((module for module in fused if f".{module}." in name), None)
        parts = [name.replace(f".{module}.", f".{part}.") for part in fused.get(module or "", ())]
        found.update(parts or [name])
    return found


def _refuse(weights: Weights, missing: set[str]) -> None:
    if missing:
        names = ", ".join(map(repr, sorted(missing)[:_MOST_NAMED]))
        more = f", and {len(missing) - _MOST_NAMED} more" if len(missing) > _MOST_NAMED else ""
        raise commpool.InvalidArgument(f"version {weights.version} lacks {names}{more}")
