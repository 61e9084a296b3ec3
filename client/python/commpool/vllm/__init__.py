"""commpool for vLLM: see docs/vllm.md.

vllm serve MODEL --worker-cls commpool.vllm.Worker --weight-transfer-config '{"backend":"commpool"}'

vLLM imports this in every process once commpool is installed, so it imports nothing heavy.
"""

import contextlib
import importlib


def register() -> None:
    """Add the weight-transfer back end and the engine core's hook. vLLM calls this."""
    with contextlib.suppress(ImportError):  # It is not this that should fail an old vLLM.
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        with contextlib.suppress(ValueError):  # It is known already.
            WeightTransferEngineFactory.register_engine(
                "commpool", "commpool.vllm._transfer", "Transfer"
            )
        importlib.import_module("commpool.vllm._core")


def __getattr__(name: str) -> object:
    if name != "Worker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("commpool.vllm._worker").Worker
