"""vLLM's GPU worker, with its memory in regions. It sleeps and wakes by a turn."""

import contextlib
from collections.abc import Iterator
from typing import Any

import commpool
import commpool.vllm
from commpool.torch._engines.memory import EngineMemory, parameter_addresses
from commpool.torch._engines.versions import incomplete_weights
from commpool.torch._turns.region import Region
from commpool.vllm._release import IS_OLD, require
from commpool.vllm._transfer import Transfer, ranks_of

# isort: split
from vllm.v1.worker import gpu_worker

require(gpu_worker, "init_worker_distributed_environment")
require(gpu_worker.Worker, "_maybe_get_memory_pool_context", "sleep", "wake_up", "update_weights")
if not IS_OLD:
    require(gpu_worker.Worker, "_discardable_parameters", "extensible_kv_cache_unsupported_reason")


class Worker(gpu_worker.Worker):
    def __init__(self, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        _check(vllm_config)
        commpool.vllm.register()
        if not IS_OLD:
            vllm_config.cache_config.enable_extensible_kv_cache = False
        super().__init__(vllm_config, *arguments, **options)
        self._memory: EngineMemory
        self._serving = True
        self._dropped = False  # The weights, by a sleep at level 2.
        self._fault: str | None = None  # Why the weights must not be served.

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "commpool keeps the KV cache in a region"

    def init_device(self) -> None:
        """Take the turn once the ranks can ask together, and before the free memory is measured."""
        join = gpu_worker.init_worker_distributed_environment

        def join_and_take_the_turn(*arguments: Any, **options: Any) -> None:
            join(*arguments, **options)
            cache = self.cache_config
            fraction = (
                cache.gpu_memory_utilization if IS_OLD else cache.resolved_gpu_memory_utilization
            )
            self._memory = EngineMemory(
                "vllm", self.device, fraction, ranks_of(self.parallel_config)
            )

        gpu_worker.init_worker_distributed_environment = join_and_take_the_turn
        try:
            super().init_device()
        finally:
            gpu_worker.init_worker_distributed_environment = join
        require(self, "_memory")

    def _maybe_get_memory_pool_context(self, tag: str) -> Region:
        if tag in ("kv_cache", "workspace"):
            return self._memory.cache
        return self._memory.weights if tag == "weights" else self._memory.runtime

    # vLLM's own methods are replaced, not wrapped. They assert that the card's free memory does
    # not fall during a sleep, and the next process moves in while this one is still leaving.
    def sleep(self, level: int = 1) -> None:
        model, drop = self.model_runner.model, set()
        if level == 2 and IS_OLD:
            drop = parameter_addresses(model)
        elif level == 2:
            drop = self._discardable_parameters(model)
        self._dropped |= bool(drop) and self._memory.awake
        with self._one_answer():
            try:
                self._memory.sleep(drop)
            except commpool.Error as error:
                if not self._memory.awake:  # vLLM goes on as if it were, but the weights are gone.
                    self._fault = str(error)
                raise
            self._serving = False

    def wake_up(self, tags: list[str] | None = None) -> None:
        to_serve = tags is None or "kv_cache" in tags
        with self._one_answer():
            if to_serve:
                self._check_weights()
            self._memory.wake()
            if to_serve and IS_OLD:
                self.model_runner.post_kv_cache_wake_up()
            self._serving |= to_serve

    def discard(self, tags: tuple[str, ...]) -> None:
        """A part of a turn is of no use to another process, so the memory stays until a sleep."""
        self._serving = False

    def start_weight_update(self, *arguments: Any, **options: Any) -> None:
        with self._one_answer():
            self._memory.wake()
            super().start_weight_update(*arguments, **options)

    def update_weights(self, update_info: Any) -> None:
        transfer = self.weight_transfer_engine
        if not isinstance(transfer, Transfer):
            super().update_weights(update_info)
            return
        with self._one_answer():
            try:
                super().update_weights(update_info)
            except Exception as error:
                transfer.abandon_reload()  # Also if the request itself was refused.
                if transfer.loader.half_loaded or self._dropped:
                    self._fault = str(error)
                if not self._serving:  # The trainer needs the GPU to publish a better version.
                    self._memory.sleep()
                raise
            self._dropped, self._fault = False, None

    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        self._memory.wake()
        super().reload_weights(*arguments, **options)
        self._dropped, self._fault = False, None

    def execute_model(self, *arguments: Any, **options: Any) -> Any:
        self._check_weights()
        return super().execute_model(*arguments, **options)

    def weights_version(self) -> int | None:
        """The number of the version that was loaded last, for ``collective_rpc``."""
        transfer = self.weight_transfer_engine
        return transfer.loader.version if isinstance(transfer, Transfer) else None

    def _check_weights(self) -> None:
        if self._fault is not None:
            raise incomplete_weights(self._fault)

    @contextlib.contextmanager
    def _one_answer(self) -> Iterator[None]:
        """For an error that every rank has.

        The older executor reads the workers' answers in order, up to the first error. It would take
        those that are left for the answers to its next call, so only the last rank raises.
        """
        config = self.parallel_config
        try:
            yield
        except commpool.Error:
            in_order = IS_OLD and config.distributed_executor_backend == "mp"
            if not in_order or self.rank == config.world_size - 1:
                raise


def _check(config: Any) -> None:
    """Refuse what would keep its own hold on the memory that a sleep takes away."""
    model = config.model_config
    for setting, is_on in {
        "kv_transfer_config": config.kv_transfer_config is not None,
        "model_share_config": getattr(config, "model_share_config", None) is not None,
        "enable_nccl_comm_suspend": getattr(model, "enable_nccl_comm_suspend", False),
        "sleep_mode_offload_cudagraph": getattr(config, "use_cumem_cudagraph_pool", False),
    }.items():
        if is_on:
            raise commpool.Unsupported(f"commpool.vllm.Worker does not work with vLLM's {setting}")
