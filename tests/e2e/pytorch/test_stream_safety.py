"""No stream touches a buffer's memory before its earlier users are done, under any of FSDP2's
schedules. On the simulated GPU work runs late and in a seeded order, and freed memory is poisoned,
so a missing wait makes the result differ from stock's."""

from dataclasses import dataclass

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import commpool.torch
from commpool.torch import _internals
from ranks import run_ranks
from settling import prefetch
from training import batches, compare_with_stock, new_model, outcome


@dataclass(frozen=True)
class Schedule:
    passes: int = 1
    withheld: tuple = ()  # FSDPModule's setters that are false for all but a step's last pass.
    dtypes: tuple = (None, None)
    prefetch: int = 0
    async_op: bool = False
    reshard_after_forward: bool | int | None = None
    evaluate: bool = False
    forwards_first: bool = False  # As a pipeline stage runs its passes.
    models: int = 1
    mesh: tuple = (2,)
    divide_by: float | None = None
    by_hand: bool = False  # Gathers the root and a block ahead of the pass.
    side_stream: bool = False
    registration: str = "local"

    @property
    def ranks(self):
        return torch.Size(self.mesh).numel()

    def make(self):
        return torch.nn.ModuleList(self._model(seed) for seed in range(self.models))

    def _model(self, seed):
        names = ("replicate", "shard")[-len(self.mesh) :]
        model = new_model(
            seed,
            mesh=init_device_mesh("cuda", self.mesh, mesh_dim_names=names),
            mp_policy=MixedPrecisionPolicy(*self.dtypes),
            reshard_after_forward=self.reshard_after_forward,
        )
        model._set_unshard_async_op(self.async_op)
        for unit in (model, *model.blocks) if self.divide_by else ():
            unit.set_gradient_divide_factor(self.divide_by)
        return prefetch(model, self.prefetch)

    def train(self, models):
        stream = torch.cuda.Stream() if self.side_stream else torch.cuda.current_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            losses = list(self._steps(models))
        torch.cuda.current_stream().wait_stream(stream)
        return losses

    def _steps(self, models):
        optimizer, data = torch.optim.SGD(models.parameters(), lr=0.1), batches()
        # Copying a batch to the GPU waits for the stream, which would leave less to go wrong.
        data = iter([next(data) for _ in range(3 * (self.passes + 1) * self.models)])

        def forward():
            if self.by_hand:
                models[0].unshard(async_op=True).wait()
                models[0].blocks[0].unshard(async_op=True)
            return sum(model(next(data)) for model in models)

        for _ in range(3):
            ahead = [forward() for _ in range(self.passes if self.forwards_first else 0)]
            for remaining in reversed(range(self.passes)):
                for setter in self.withheld:
                    getattr(models[0], setter)(remaining == 0)
                loss = ahead.pop(0) if ahead else forward()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss
            if self.evaluate:
                with torch.no_grad():
                    loss = forward()
                yield loss


BF16 = torch.bfloat16
SCHEDULES = {
    "plain": Schedule(),
    "accumulation": Schedule(passes=2),
    "accumulation_without_a_last_wait": Schedule(passes=2, withheld=("set_is_last_backward",)),
    "no_sync": Schedule(passes=2, withheld=("set_requires_gradient_sync",)),
    "mixed_precision": Schedule(dtypes=(BF16, torch.float32)),
    "bf16_reduction": Schedule(dtypes=(BF16, BF16)),
    "fp16": Schedule(dtypes=(torch.float16, None)),
    "custom_factor": Schedule(divide_by=3.0),
    "windows": Schedule(registration="symmetric"),
    "unregistered": Schedule(registration="none"),
    "unshard_by_hand": Schedule(by_hand=True),
    "side_stream": Schedule(side_stream=True),
    "resharding_the_root": Schedule(reshard_after_forward=True),
    "explicit_prefetch": Schedule(prefetch=2),
    "async_unshard": Schedule(async_op=True),
    "async_unshard_with_prefetch": Schedule(async_op=True, prefetch=2, passes=2),
    "no_resharding": Schedule(reshard_after_forward=False),
    "evaluation": Schedule(evaluate=True),
    "forwards_first": Schedule(passes=2, forwards_first=True),
    "two_models": Schedule(models=2),
    "resharding_to_pairs": Schedule(mesh=(4,), reshard_after_forward=2),
    "hsdp": Schedule(mesh=(2, 2)),
    "hsdp_accumulation": Schedule(
        mesh=(2, 2), passes=2, withheld=("set_requires_all_reduce",), dtypes=(BF16, torch.float32)
    ),
}


def stock_outcome(schedule):
    return outcome(schedule.make(), schedule.train)


def pooled_outcome(schedule):
    model = schedule.make()
    with commpool.torch.install(model, registration=schedule.registration, poison=True) as pool:
        result, stats = outcome(model, schedule.train), pool.stats()
    assert stats.planned_acquires > 0
    assert stats.registered_bytes == (schedule.registration != "none") * stats.reserved_bytes
    return result


ALSO_ON_THE_OLDEST = {"plain", "async_unshard_with_prefetch", "custom_factor"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.oldest] * (n in ALSO_ON_THE_OLDEST)) for n in SCHEDULES],
)
def test_training_equals_stock_bit_for_bit(start_gpus, name):
    """With seed 0 the least work runs that a wait needs. The others run more, in any order."""
    schedule = SCHEDULES[name]
    stock = run_ranks(start_gpus(), schedule.ranks, stock_outcome, schedule)
    for seed in range(3):
        gpus = start_gpus(COMMPOOL_SIM_SEED=seed)
        is_equal = run_ranks(gpus, schedule.ranks, pooled_outcome, schedule) == stock
        assert is_equal, f"with seed {seed}"


def blind_to_streams():
    _internals.groups.current_stream_getter = lambda device: lambda: 0
    with pytest.raises(AssertionError):
        compare_with_stock()


def test_the_comparison_catches_a_pool_that_knows_nothing_of_streams(gpus):
    run_ranks(gpus, 2, blind_to_streams)


def shards_after_training(registration):
    model = new_model()
    with commpool.torch.install(model, registration=registration):
        list(Schedule().train(torch.nn.ModuleList([model])))
    return torch.cat([p.detach().to_local().flatten() for p in model.parameters()]).cpu().tolist()


def test_symmetric_kernels_on_three_ranks_round_differently_and_no_more(gpus):
    local, windows = (run_ranks(gpus, 3, shards_after_training, r) for r in ("local", "symmetric"))
    assert local != windows
    for ours, theirs in zip(windows, local, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)
