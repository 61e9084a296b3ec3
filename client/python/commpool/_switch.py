"""The environment variables that turn a plug-in on."""

import importlib
from types import ModuleType

from _commpool_auto import is_on

__all__ = ["import_if_on", "is_on"]


def import_if_on(variable: str, module: str) -> ModuleType | None:
    """A failure ends the process. The framework would log it, and start without the plug-in."""
    try:
        return importlib.import_module(module) if is_on(variable) else None
    except Exception as error:
        raise SystemExit(f"commpool: {error}") from error
