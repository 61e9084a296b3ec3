"""Checks that an engine's release has what its plug-in needs."""

import pkgutil
import re
import warnings
from collections.abc import Sequence

import commpool


class Release:
    """Making one fails below the first of the ``tested`` series, and warns outside all of them."""

    def __init__(self, engine: str, version: str, tested: Sequence[str]) -> None:
        self._name = f"{engine} {version}"
        numbers = _numbers(version)
        # A build from source with no tags calls itself 0.0.0 or 0.1.dev1.
        if (0, 2) <= numbers < _numbers(tested[0]):
            raise commpool.Unsupported(
                f"commpool needs {engine} {tested[0]} or later, and this is {version}"
            )
        if not any(numbers[: len(each)] == each for each in map(_numbers, tested)):
            warnings.warn(
                f"commpool is tested with {engine} {' and '.join(tested)}, and this is {version}. "
                "It will stop with an error if a hook that it needs is missing.",
                RuntimeWarning,
                stacklevel=2,
            )

    def require(self, owner: object, *hooks: str) -> None:
        """A hook that has moved would be overridden in vain, and nothing would say so.

        ``owner`` is an object, or the full name of one.
        """
        found = find(owner) if isinstance(owner, str) else owner
        for hook in hooks:
            if not hasattr(found, hook):
                raise commpool.Unsupported(
                    f"this build of {self._name} has no {hook} in {owner!r}, which commpool needs"
                )


def find(name: str) -> object:
    """The object with that full name, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


def _numbers(version: str) -> tuple[int, ...]:
    leading = re.match(r"[\d.]*", version)
    assert leading is not None
    return tuple(int(part) for part in leading[0].split(".") if part)
