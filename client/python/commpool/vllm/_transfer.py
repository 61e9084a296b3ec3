"""The weight-transfer back end named "commpool", which loads a published version."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import commpool
from commpool.torch._engines import versions
from commpool.torch._handoff.team import Team
from commpool.vllm._release import IS_OLD

# isort: split
from vllm.distributed import get_tp_group, get_world_group
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload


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


@dataclass
class Update(base.WeightTransferUpdateInfo):
    name: str
    version: int | None = None


class Transfer(base.WeightTransferEngine):
    init_info_cls = Setup
    update_info_cls = Update
    supports_draft_weight_update = False

    _setup = Setup()
    version: int | None = None
    """Of the last update that went well."""
    half_loaded = False

    def init_transfer_engine(self, init_info: Setup) -> None:
        self._setup = init_info

    def receive_weights(self, update_info: Update, load_weights: Callable[..., Any] | None = None) -> None:
        """Every rank loads the same version, or every rank raises."""
        team, setup = Team(ranks_of(self.parallel_config)), self._setup
        fused = getattr(self.model, "packed_modules_mapping", {})
        self.half_loaded |= IS_OLD  # There the worker has already taken the parameters away.
        with versions.fetch_together(
            team, update_info.name, update_info.version, setup.device, setup.timeout
        ) as weights:
            with team.attempt():
                versions.check_before_loading(self.model, fused, weights)
            team.share(None)
            self.half_loaded = True
            with team.attempt():
                wanted = versions.needed(self.model)
                if not IS_OLD:
                    reload.start_reload(self.model)
                loaded = (load_weights or self.model.load_weights)(weights.items())
                versions.check_loaded(wanted, loaded, fused, weights)
                if not IS_OLD:
                    reload.finish_reload(self.model, self.model_config, self.device)
                torch.accelerator.synchronize()
            team.share(None)
            self.half_loaded, self.version = False, weights.version

    def start_weight_update(self) -> None:
        """The reload begins only once a version has been found and checked."""

    def finish_weight_update(self) -> None:
        """A version is whole, so its reload has ended with it."""

    def shutdown(self) -> None:
        """Nothing is kept between updates."""

    @staticmethod
    def trainer_send_weights(*_: object) -> None:
        raise commpool.Unsupported("a trainer calls commpool.torch.publish instead")
