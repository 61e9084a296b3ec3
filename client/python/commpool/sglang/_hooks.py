"""Puts commpool into SGLang. Importing this sets the hooks, or fails.

An exception in a scheduler stops the engine, so a failure goes back to the caller in the reply.
"""

from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

import commpool
import commpool.sglang
from commpool._switch import is_on
from commpool.sglang._rank import Rank
from commpool.torch._engines.release import Release, find

Call = Callable[..., Any]

_release = Release("SGLang", sglang.__version__, ("0.5.12", "1.0"))
_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
if find(f"sglang.srt.{_UPDATER}") is None:
    _UPDATER = "managers.scheduler_update_weights_mixin.SchedulerUpdateWeightsMixin"
_HAS_SESSIONS = hasattr(find(f"sglang.srt.{_UPDATER}"), "begin_weight_update")
_FAILED = "commpool: "

from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.managers import io_struct  # noqa: E402

rank = Rank()


def _around(owner: str, name: str) -> Callable[[Call], Call]:
    def register(hook: Call) -> Call:
        _release.require(f"sglang.srt.{owner}", name)
        HookRegistry.register(f"sglang.srt.{owner}.{name}", hook, HookType.AROUND)
        return hook

    return register


def _settings() -> tuple[float, bool]:
    """Returns mem_fraction_static and enable_memory_saver, as they are in effect."""
    if find("sglang.srt.runtime_context.get_schedule") is None:
        from sglang.srt.server_args import get_global_server_args

        given = get_global_server_args()
        return given.mem_fraction_static, given.enable_memory_saver
    from sglang.srt.runtime_context import get_exec, get_schedule

    return get_schedule().mem_fraction_static, get_exec().features.enable_memory_saver


@_around("distributed.parallel_state", "initialize_model_parallel")
def _start(join: Call, *arguments: Any, **options: Any) -> None:
    """Take the turn once the ranks can ask together, and before the free memory is measured."""
    fraction, has_saver = _settings()
    if not has_saver:
        raise commpool.InvalidArgument("COMMPOOL_SGLANG needs SGLang's --enable-memory-saver")
    if is_on("SGLANG_MEMORY_SAVER_CUDA_GRAPH"):
        raise commpool.Unsupported("commpool does not work with SGLANG_MEMORY_SAVER_CUDA_GRAPH")
    join(*arguments, **options)
    rank.start(fraction, parallel_state.get_tp_group().cpu_group)


@_around("utils.torch_memory_saver_adapter.TorchMemorySaverAdapter", "create")
def _saver(create: Call, enable: bool) -> object:
    return rank if enable else create(enable)


@_around(_UPDATER, "release_memory_occupation")
def _release_turn(release: Call, updater: Any, request: Any) -> Any:
    reply = release(updater, request)
    if {"weights", "kv_cache"} <= updater.offload_tags:
        rank.follow(updater.tp_worker.model_runner)
        has_no_backup = rank.memory.weights.nbytes > 0
        try:
            rank.memory.sleep(rank.parameters() if has_no_backup else None)
        except commpool.Error as error:
            reply.rid = f"{_FAILED}{error}"
    return reply


@_around(_UPDATER, "resume_memory_occupation")
def _take_turn(resume: Call, updater: Any, request: Any) -> Any:
    try:
        if not request.tags or "kv_cache" in request.tags:
            rank.memory.integrity.check_together()
        rank.memory.wake()
    except commpool.Error as error:
        return io_struct.ResumeMemoryOccupationReqOutput(rid=f"{_FAILED}{error}")
    return resume(updater, request)


@_around("managers.communicator.FanOutCommunicator", "__call__")
async def _raise_in_the_caller(call: Call, *arguments: Any) -> Any:
    """The replies to a release and a resume have no field for an error, so it is in their id."""
    replies = await call(*arguments)
    for reply in replies:
        if str(getattr(reply, "rid", None)).startswith(_FAILED):
            raise commpool.Unavailable(reply.rid.removeprefix(_FAILED))
    return replies


def _while_asleep(reply: type) -> Any:
    return reply(success=False, message=f"{_FAILED}the engine is asleep: resume its weights first")


@_around(_UPDATER, "update_weights_from_tensor")
def _update(update: Call, updater: Any, request: Any) -> Any:
    if not rank.memory.awake:
        return _while_asleep(io_struct.UpdateWeightsFromTensorReqOutput)
    if request.load_format != commpool.sglang._LOADER:
        return update(updater, request)
    rank.follow(updater.tp_worker.model_runner)
    assert rank.loader is not None
    request.flush_cache = True
    if hasattr(request, "selector"):
        request.selector = "target"
    try:
        # SGLang would load the weights, and only then find that it cannot flush its cache.
        if not updater.flush_cache():
            raise commpool.FailedPrecondition(
                "requests are running, whose cache the new weights would share. Let them finish, "
                'or pause generation with mode="retract".'
            )
        reply = update(updater, request)
    except commpool.Error as error:
        changed, rank.loader.half_loaded = rank.loader.half_loaded, False
        rank.memory.integrity.fail(rank.parameters() if changed else {}, str(error))
        if "kv_cache" in updater.offload_tags:  # The trainer needs the GPU to publish again.
            if _HAS_SESSIONS:
                updater.end_weight_update(io_struct.EndWeightUpdateReqInput())
            updater.release_memory_occupation(
                io_struct.ReleaseMemoryOccupationReqInput(tags=["weights"])
            )
        return io_struct.UpdateWeightsFromTensorReqOutput(
            success=False, message=f"{_FAILED}{error}"
        )
    if reply.success:
        rank.memory.integrity.restore()
        reply.message = f"Loaded version {rank.loader.version}"
    return reply


if _HAS_SESSIONS:

    @_around(_UPDATER, "begin_weight_update")
    def _begin_update(begin: Call, updater: Any, request: Any) -> Any:
        if not rank.memory.awake:
            return _while_asleep(io_struct.BeginWeightUpdateReqOutput)
        return begin(updater, request)


@_around("managers.scheduler.Scheduler", "run_batch")
def _run_batch(run: Call, *arguments: Any, **options: Any) -> Any:
    rank.memory.integrity.check()
    return run(*arguments, **options)
