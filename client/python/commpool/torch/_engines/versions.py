"""Loads the same version on all ranks of an engine, and checks that it is complete."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

import commpool
from commpool.torch._engines.needs import Needs, refuse_if_missing
from commpool.torch._engines.replay import Replays
from commpool.torch._weights.fetch import Weights, fetch, index_of
from commpool.torch._weights.team import Team

Tensors = Iterator[tuple[str, torch.Tensor]]


class Loader:
    """Loads versions into one model.

    Args:
        ranks: The engine's. All of them make each call.
        replays: If the loader does the same for every version of one layout.
    """

    def __init__(
        self, engine: str, needs: Needs, ranks: dist.ProcessGroup, replays: Replays | None = None
    ) -> None:
        self.version: int | None = None
        """Of the last load that went well."""
        self.half_loaded = False
        """A load has failed after it began to change weights. Whoever deals with that clears it."""
        self._needs = needs
        self._engine = engine
        self._ranks = ranks
        self._replays = replays

    def load(
        self,
        into_model: Callable[[Tensors], Collection[str]],
        name: str,
        version: int | None,
        **where: Any,
    ) -> None:
        """Every rank loads the same version, or every rank raises.

        ``into_model`` returns the parameters that it has not filled. ``where`` is for ``fetch``.
        """
        team = Team(self._ranks)
        with fetch_together(team, name, version, where) as weights:
            replays = self._replays if index_of(weights).storage.is_cuda else None
            replay = replays.find(index_of(weights)) if replays else None
            with team.attempt():
                names = {} if replay else self._needs.check(weights)
            # A loader may make collective calls, so every rank replays or none does.
            if not all(team.gather(replay is not None).values()):
                names = self._needs.check(weights) if replay else names
                replay = None
            self.half_loaded, self.version = True, None
            with team.attempt():
                try:
                    if replay:
                        replay.run(index_of(weights))
                    else:
                        with replays.recording(index_of(weights)) if replays else nullcontext():
                            missing = into_model((x, weights[key]) for x, key in names.items())
                            refuse_if_missing(weights, missing)
                    torch.accelerator.synchronize()
                except commpool.Error:
                    raise
                except Exception as error:
                    raise commpool.InvalidArgument(
                        f"{self._engine} cannot load version {weights.version}: {error!r}"
                    ) from error
            team.gather(None)
        self.half_loaded, self.version = False, weights.version


def fetch_together(team: Team, name: str, version: int | None, where: Mapping[str, Any]) -> Weights:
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
