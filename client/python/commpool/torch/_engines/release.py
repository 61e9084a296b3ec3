"""Checks that an engine is one that its plug-in is tested with."""

import pkgutil
from collections.abc import Sequence

import commpool


class Release:
    """Making one fails unless the version is in one of the ``supported`` series."""

    def __init__(self, engine: str, version: str, supported: Sequence[str]) -> None:
        self._name = f"{engine} {version}"
        series = [each for each in supported if f"{version}.".startswith(f"{each}.")]
        if not series:
            raise commpool.Unsupported(
                f"commpool supports {engine} {' and '.join(supported)}, and this is {version}. "
                "Its hooks move between releases."
            )
        self.series = series[0]

    def require(self, owner: object, *hooks: str) -> None:
        """A hook that has moved would be overridden in vain, and nothing would say so.

        ``owner`` is an object, or the full name of one.
        """
        try:
            found = pkgutil.resolve_name(owner) if isinstance(owner, str) else owner
        except AttributeError:
            found = None
        for hook in hooks:
            if not hasattr(found, hook):
                raise commpool.Unsupported(
                    f"this build of {self._name} has no {hook} in {owner!r}, which commpool needs"
                )
