"""The weight-transfer back end named "commpool", which loads a published version."""

import fnmatch
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import commpool
from commpool.torch._engines import dtypes
from commpool.torch._engines.needs import Needs
from commpool.torch._engines.parameters import checkpoint_parameters, is_quantized
from commpool.torch._engines.replay import Replays
from commpool.torch._engines.versions import Loader, Tensors, fetch_together
from commpool.torch._weights.publish import publish
from commpool.torch._weights.team import Team
from commpool.vllm import _adapters, _reload

# isort: split
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import base


def all_ranks() -> dist.ProcessGroup:
    """The workers of one engine, or of all the engines that share experts and run in lockstep."""
    group: dist.ProcessGroup = get_world_group().cpu_group
    return group


def replaced_by_updates(
    model: torch.nn.Module, config: Any
) -> tuple[dict[str, torch.Tensor], set[str]]:
    """The parameters that a version fills, and the names of those that vLLM is told to keep."""
    patterns = getattr(config, "sleep_preserve_parameter_names", ())
    named = dict(model.named_parameters(remove_duplicate=False))
    kept = {_storage(named[name]) for each in patterns for name in fnmatch.filter(named, each)}
    with _reload.without_lora(model):
        found = checkpoint_parameters(model, is_quantized(config.hf_config))
    replaced = {name: x for name, x in found.items() if _storage(x) not in kept}
    return replaced, found.keys() - replaced.keys()


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@dataclass
class Setup(base.WeightTransferInitInfo):
    device: str = "cpu"
    timeout: float = 60.0
    namespace: str | None = None


@dataclass
class Update(base.WeightTransferUpdateInfo):
    name: str
    version: int | None = None
    lora: dict[str, Any] | None = None


class Transfer(base.WeightTransferEngine):
    init_info_cls = Setup
    update_info_cls = Update
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if envs.VLLM_PLUGINS is not None and "commpool" not in envs.VLLM_PLUGINS:
            raise commpool.InvalidArgument(
                "add commpool to VLLM_PLUGINS, or an update would leave the prefix cache stale"
            )
        self._config = getattr(self, "model_config", None) or get_current_vllm_config().model_config
        self._quantized = is_quantized(self._config.hf_config)
        self._ranks = all_ranks()
        parameters, self._kept = replaced_by_updates(self.model, self._config)
        fused = getattr(self.model, "packed_modules_mapping", {})
        with _reload.without_lora(self.model):
            needs = Needs(self.model, parameters, fused, self._quantized)
        # Quantizing is more than copying, and a load balancer moves experts between two loads.
        varies = self._config.quantization or self.parallel_config.enable_eplb
        replays = None if varies else Replays(self.model, parameters)
        self.loader = Loader("vLLM", needs, self._ranks, replays)
        self._dtypes = dtypes.describe(parameters, self._config.dtype)
        self._device = torch.device("cuda", torch.cuda.current_device())
        self.worker: Any = None
        """Set by commpool's worker."""
        self._setup = Setup()

    def init_transfer_engine(self, init_info: Setup) -> None:
        self._setup = init_info

    def receive_weights(self, update_info: Update, load_weights: object = None) -> None:
        """vLLM's own worker, if it passes ``load_weights``, starts and finishes the reload."""
        reloads = load_weights is None or self.worker is not None

        def into_model(tensors: Tensors) -> set[str]:
            if reloads:
                _reload.start(self.model)
            missing = _reload.load(self.model, tensors, self._quantized, self._kept)
            if reloads and not missing:
                _reload.finish(self.model, self._config, self._device)
            return missing

        if update_info.lora is not None:
            _reload.abandon(self.model)
            self._load_adapter(update_info)
            return
        try:
            self.loader.load(into_model, update_info.name, update_info.version, **vars(self._setup))
        except BaseException:
            _reload.abandon(self.model)
            raise

    def publish_dtypes(self, name: str, namespace: str) -> None:
        described = Team(self._ranks).gather(self._dtypes)  # Pipeline stages differ.
        if self._ranks.rank() == 0:
            merged = {key: kind for each in described.values() for key, kind in each.items()}
            tensors = {key: torch.empty(0, dtype=kind) for key, kind in merged.items()}
            publish(name, tensors, version=0, namespace=namespace)

    def _load_adapter(self, update: Update) -> None:
        if self.worker is None:
            raise commpool.Unsupported("to load an adapter, use worker_cls=commpool.vllm.Worker")
        team = Team(self._ranks)
        with fetch_together(team, update.name, update.version, vars(self._setup)) as weights:
            for step in _adapters.check, _adapters.load:
                with team.attempt():
                    step(self.worker, weights, update.lora)
                team.gather(None)

    def start_weight_update(self) -> None:
        """The reload begins only once a version has been found and checked."""

    def finish_weight_update(self) -> None:
        """A version is whole, so its reload has ended with it."""

    def shutdown(self) -> None:
        """Nothing is kept between updates."""

    @staticmethod
    def trainer_send_weights(*_: object) -> None:
        raise commpool.Unsupported("a trainer calls commpool.torch.publish instead")
