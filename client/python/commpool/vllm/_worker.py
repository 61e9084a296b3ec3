"""vLLM's GPU worker, with its memory in regions. It sleeps and wakes by a turn."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import commpool
import commpool.vllm
from commpool._switch import is_on
from commpool.torch._engines.memory import EngineMemory
from commpool.torch._engines.parameters import Parameters
from commpool.torch._turns.region import Region
from commpool.vllm import _reload
from commpool.vllm._release import require
from commpool.vllm._transfer import Transfer, all_ranks, replaced_by_updates

# isort: split
from vllm.config import set_current_vllm_config
from vllm.v1.worker import gpu_worker

require(gpu_worker, "init_worker_distributed_environment")
require(gpu_worker.Worker, "_maybe_get_memory_pool_context", "sleep", "wake_up", "update_weights")


class Worker(gpu_worker.Worker):
    def __init__(self, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        _check(vllm_config)
        commpool.vllm.register()
        if hasattr(vllm_config.cache_config, "enable_extensible_kv_cache"):
            vllm_config.cache_config.enable_extensible_kv_cache = False
        super().__init__(vllm_config, *arguments, **options)
        self._memory: EngineMemory
        self._serving = True

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "commpool keeps the KV cache in a region"

    def init_device(self) -> None:
        """Take the turn once the ranks can ask together, and before the free memory is measured."""
        join = gpu_worker.init_worker_distributed_environment

        def join_and_take_the_turn(*arguments: Any, **options: Any) -> None:
            join(*arguments, **options)
            cache = self.cache_config
            given = cache.gpu_memory_utilization
            self._memory = EngineMemory(
                "vllm",
                self.device,
                given or cache.resolved_gpu_memory_utilization,
                all_ranks(),
                may_shrink=given == type(cache)().gpu_memory_utilization,
                lazy=is_on("COMMPOOL_VERL"),
            )
            cache.gpu_memory_utilization = self._memory.fraction

        gpu_worker.init_worker_distributed_environment = join_and_take_the_turn
        try:
            super().init_device()
        finally:
            gpu_worker.init_worker_distributed_environment = join
        require(self, "_memory")

    def load_model(self, *arguments: Any, **options: Any) -> None:
        with set_current_vllm_config(self.vllm_config):  # Not every vLLM gives it to the back end.
            super().load_model(*arguments, **options)
        if transfer := self._transfer():
            transfer.worker = self

    def _maybe_get_memory_pool_context(self, tag: str) -> Region:
        if tag in ("kv_cache", "workspace"):
            return self._memory.cache
        return self._memory.weights if tag == "weights" else self._memory.runtime

    # vLLM's own methods are replaced, not wrapped. They assert that the card's free memory does
    # not fall during a sleep, and the next process moves in while this one is still leaving.
    def sleep(self, level: int = 1) -> None:
        if loader := self._model_loader():
            loader.on_sleep(level)
        drops = level == 2 and self._memory.awake
        if drops:
            self._forget_the_version()
        with self._one_answer():
            self._memory.sleep(self._parameters() if drops else None)
            self._serving = False

    def wake_up(self, tags: list[str] | None = None) -> None:
        to_serve = tags is None or "kv_cache" in tags
        with self._one_answer():
            if to_serve:
                self._memory.integrity.check_together()
            self._memory.wake()
            if to_serve and hasattr(self.model_runner, "post_kv_cache_wake_up"):
                self.model_runner.post_kv_cache_wake_up()
            if loader := self._model_loader():
                loader.on_wake_up(tags)
            self._serving |= to_serve

    def discard(self, tags: tuple[str, ...]) -> None:
        """A part of a turn is of no use to another process, so the memory stays until a sleep."""
        self._serving = False

    def wake_to_load(self, timeout: float) -> None:
        """For ``collective_rpc``, before an update from the GPU's pool. It takes room only for the
        weights, so that the version fits where the KV cache will be."""
        largest = max(parameter.nbytes for parameter in self.get_model().parameters())
        with self._one_answer():
            self._memory.wake_the_weights(2 * largest, timeout)

    def publish_dtypes(self, name: str, namespace: str) -> None:
        """For ``collective_rpc``, from a framework that passes on no results."""
        assert isinstance(self.weight_transfer_engine, Transfer)
        self.weight_transfer_engine.publish_dtypes(name, namespace)

    def start_weight_update(self, *arguments: Any, **options: Any) -> None:
        start = super().start_weight_update
        if self._transfer() and "is_checkpoint_format" in inspect.signature(start).parameters:
            arguments, options = (), {"is_checkpoint_format": False}  # The back end reloads.
        with self._one_answer():
            if not self._memory.awake:
                self._memory.wake()
            start(*arguments, **options)

    def update_weights(self, update_info: Any) -> None:
        transfer, integrity = self._transfer(), self._memory.integrity
        if transfer is None:
            super().update_weights(update_info)
            return
        with self._one_answer():
            try:
                super().update_weights(update_info)
            except Exception as error:
                _reload.abandon(transfer.model)  # Also if the request itself was refused.
                if self._memory.awake:
                    changed, transfer.loader.half_loaded = transfer.loader.half_loaded, False
                    integrity.fail(self._parameters() if changed else {}, str(error))
                if integrity.whole:  # Or vLLM's readiness probe would fail until the next update.
                    getattr(self, "_incomplete_weight_updates", set()).clear()
                if not self._serving:  # The trainer needs the GPU to publish a better version.
                    self._memory.sleep()
                raise
            if transfer.loader.version is not None:
                integrity.restore()

    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        self._memory.wake()
        self._forget_the_version()
        super().reload_weights(*arguments, **options)

    def execute_model(self, *arguments: Any, **options: Any) -> Any:
        self._memory.integrity.check()
        return super().execute_model(*arguments, **options)

    def weights_version(self) -> int | None:
        """The number of the version that it has, for ``collective_rpc``."""
        transfer = self._transfer()
        return transfer.loader.version if transfer else None

    def _forget_the_version(self) -> None:
        if transfer := self._transfer():
            transfer.loader.version = None

    def _transfer(self) -> Transfer | None:
        transfer = self.weight_transfer_engine
        return transfer if isinstance(transfer, Transfer) else None

    def _parameters(self) -> Parameters:
        replaced, _ = replaced_by_updates(self.get_model(), self.model_config)
        return {name: parameter for name, parameter in replaced.items() if not parameter.is_meta}

    def _model_loader(self) -> Any:
        """The one that vLLM tells of each sleep, if it does."""
        find = getattr(gpu_worker, "_bound_model_loader", None)
        return find and find(self.model_runner)

    @contextlib.contextmanager
    def _one_answer(self) -> Iterator[None]:
        """For an error that every rank has.

        Older executors read the workers' answers in order, up to the first error. They would take
        those that are left for the answers to their next call, so only the last rank raises.
        """
        config = self.parallel_config
        try:
            yield
        except commpool.Error:
            if config.distributed_executor_backend != "mp" or self.rank == config.world_size - 1:
                raise


def _check(config: Any) -> None:
    """Refuse what would keep its own hold on the memory that a sleep takes away."""
    model = config.model_config
    for setting, is_set in {
        "kv_transfer_config": config.kv_transfer_config is not None,
        "model_share_config": getattr(config, "model_share_config", None) is not None,
        "enable_nccl_comm_suspend": getattr(model, "enable_nccl_comm_suspend", False),
        "sleep_mode_offload_cudagraph": getattr(config, "use_cumem_cudagraph_pool", False),
    }.items():
        if is_set:
            raise commpool.Unsupported(f"commpool.vllm.Worker does not work with vLLM's {setting}")
