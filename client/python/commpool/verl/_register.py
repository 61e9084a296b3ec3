"""Puts commpool's classes in verl's registries. Importing this does that, or fails."""

import os

import verl

from commpool.torch._engines.release import Release

_release = Release("verl", verl.__version__, ("0.9.1",))
_release.require("verl.workers.rollout.base", "_ROLLOUT_REGISTRY")
_release.require(
    "verl.workers.engine.fsdp.transformer_impl.FSDPEngineWithValueHead",
    *("initialize", "to", "train_mode", "eval_mode", "get_per_tensor_param"),
    *("save_checkpoint", "load_checkpoint", "_build_module"),
)
_release.require("verl.workers.engine.fsdp.transformer_impl", "unfuse_moe_params")

# isort: split
from verl.workers.engine import EngineRegistry  # noqa: E402
from verl.workers.rollout import base  # noqa: E402

from commpool.verl._trainer import Critic, Policy  # noqa: E402

# A key with a vendor is free, and comes before verl's own.
os.environ["VERL_ENGINE_VENDOR"] = "commpool"
for _kind, _engine in ("language_model", Policy), ("value_model", Critic):
    EngineRegistry.register(_kind, ["fsdp", "fsdp2"], vendor="commpool")(_engine)
for _key in base._ROLLOUT_REGISTRY:
    base._ROLLOUT_REGISTRY[_key] = "commpool.verl._rollout.Adapter"
