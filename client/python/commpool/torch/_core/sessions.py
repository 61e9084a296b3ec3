"""The sessions that commpool.torch opens for its callers, and uses for more than one call."""

import os
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import commpool

Directory = str | os.PathLike[str] | None


class Key(NamedTuple):
    pid: int
    directory: str
    namespace: str
    purpose: Hashable  # What a session keeps goes only with it, so each use has its own.


cache: weakref.WeakValueDictionary[Key, commpool.Session] = weakref.WeakValueDictionary()


def key_of(dir: Directory, purpose: Hashable, namespace: str | None = None) -> Key:
    if namespace is None:
        namespace = os.environ.get("COMMPOOL_NAMESPACE", "")
    directory = dir or os.environ.get("COMMPOOL_DIR") or "/run/commpool"
    return Key(os.getpid(), os.path.abspath(directory), namespace, purpose)


def get(key: Key, timeout: float = 0.0) -> commpool.Session:
    """It lasts for as long as a caller keeps it."""
    return cache.get(key) or cache.setdefault(
        key, commpool.connect(key.directory, timeout=timeout, namespace=key.namespace)
    )
