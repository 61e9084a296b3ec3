"""The weight-transfer back end named "commpool", which loads a published version."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import commpool
from commpool.torch._engines.versions import Loader
from commpool.torch._weights.fetch import Weights
from commpool.vllm._release import IS_OLD, require

# isort: split
from vllm.distributed import get_tp_group, get_world_group
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise

require(layerwise, "get_layerwise_info", "_place_kernel_tensors", "LOADING_LAYERS")
if not IS_OLD:
    require(reload, "start_reload", "finish_reload")

Load = Callable[[Iterable[tuple[str, torch.Tensor]]], Collection[str] | None]


def ranks_of(parallel_config: Any) -> dist.ProcessGroup:
    """The workers of one engine. With data parallelism, vLLM's world may hold several engines."""
    world = get_world_group()
    alone = world.world_size == parallel_config.world_size
    group: dist.ProcessGroup = (world if alone else get_tp_group()).cpu_group
    return group


@dataclass
class Setup(base.WeightTransferInitInfo):
    device: str = "cpu"
    timeout: float = 60.0
    namespace: str | None = None


@dataclass
class Update(base.WeightTransferUpdateInfo):
    name: str
    version: int | None = None


class Transfer(base.WeightTransferEngine):
    init_info_cls = Setup
    update_info_cls = Update
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        fused = getattr(self.model, "packed_modules_mapping", {})
        self.loader = Loader("vLLM", self.model, fused, ranks_of(self.parallel_config))
        self._setup = Setup()

    def init_transfer_engine(self, init_info: Setup) -> None:
        self._setup = init_info

    def receive_weights(self, update_info: Update, load_weights: Load | None = None) -> None:
        def load(weights: Weights) -> None:
            if not IS_OLD:  # There the worker starts and finishes it.
                reload.start_reload(self.model)
            loaded = (load_weights or self.model.load_weights)(weights.items())
            self.loader.needs.check_loaded(weights, loaded)
            if not IS_OLD:
                reload.finish_reload(self.model, self.model_config, self.device)

        try:
            self.loader.load(load, update_info.name, update_info.version, **vars(self._setup))
        except BaseException:
            self.abandon_reload()
            raise

    def abandon_reload(self) -> None:
        """A layer keeps what it has been given until it is whole, and would mix it into a retry."""
        for layer in self.model.modules():
            info = layerwise.get_layerwise_info(layer)
            if info.can_load() and info.kernel_tensors is not None:
                layerwise._place_kernel_tensors(layer, info)
                info.reset()
        layerwise.LOADING_LAYERS.clear()

    def start_weight_update(self) -> None:
        """The reload begins only once a version has been found and checked."""

    def finish_weight_update(self) -> None:
        """A version is whole, so its reload has ended with it."""

    def shutdown(self) -> None:
        """Nothing is kept between updates."""

    @staticmethod
    def trainer_send_weights(*_: object) -> None:
        raise commpool.Unsupported("a trainer calls commpool.torch.publish instead")
