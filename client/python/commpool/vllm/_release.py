"""Which vLLM this is. Importing this fails if it is not one that the plug-in is tested with."""

import vllm

import commpool

_SUPPORTED = ("0.24", "0.36")
_found = ".".join(vllm.__version__.split(".")[:2])
if _found not in _SUPPORTED:
    raise commpool.Unsupported(
        f"commpool supports vLLM {' and '.join(_SUPPORTED)}, and this is {vllm.__version__}. "
        "Its hooks move between releases."
    )

IS_OLD = _found == "0.24"


def require(owner: object, *hooks: str) -> None:
    """A hook that has moved would be overridden in vain, and nothing would say so."""
    for hook in hooks:
        if not hasattr(owner, hook):
            raise commpool.Unsupported(
                f"this build of vLLM {vllm.__version__} has no {hook} in {owner!r}, which commpool "
                "needs"
            )
