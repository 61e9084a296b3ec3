"""No stream touches a buffer's memory before its earlier users are done, under any of FSDP2's
schedules. mirror.py has the method. The driver is the simulated one."""

import functools
from dataclasses import dataclass

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import commpool.torch
from mirror import Mirror
from ranks import run_ranks
from settling import prefetch
from training import batches, new_model, outcome


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(sim=True)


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

    @property
    def ranks(self):
        return torch.Size(self.mesh).numel()

    def make(self):
        return torch.nn.ModuleList(self._model(seed) for seed in range(self.models))

    def _model(self, seed):
        names = ("replicate", "shard")[-len(self.mesh) :]
        model = new_model(
            seed,
            mesh=init_device_mesh("cpu", self.mesh, mesh_dim_names=names),
            mp_policy=MixedPrecisionPolicy(*self.dtypes),
            reshard_after_forward=self.reshard_after_forward,
        )
        model._set_unshard_async_op(self.async_op)
        return prefetch(model, self.prefetch)

    def train(self, models, mode):
        optimizer, data = torch.optim.SGD(models.parameters(), lr=0.1), batches()

        def forward():
            return sum(model(next(data)) for model in models)

        for _ in range(3):
            with mode:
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
                with mode, torch.no_grad():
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


def mirrored_training(schedule, rule=None):
    stock = outcome(schedule.make(), functools.partial(schedule.train, mode=torch.enable_grad()))
    mirror = Mirror(rule)
    model = schedule.make()
    with commpool.torch.install(model, poison=True) as pool:
        assert outcome(model, functools.partial(schedule.train, mode=mirror)) == stock
        findings, stats = mirror.finish()
        assert stats.acquires == pool.stats().acquires
        assert stats.planned_acquires > 0
    return findings


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_use_of_a_buffer_precedes_the_reuse_of_its_memory(daemon, name):
    schedule = SCHEDULES[name]
    for findings in run_ranks(daemon, schedule.ranks, mirrored_training, schedule):
        assert findings.races == []
        assert len(findings.streams) >= 3
        assert findings.handovers > 0
        assert findings.unmaps > 0


# In most schedules FSDP2's own waits happen to cover a pool that holds no gradients. In these two,
# a backward pass starts to gather into memory that another pass has used since.
@pytest.mark.parametrize("name", ["forwards_first", "two_models"])
def test_reuse_with_no_wait_is_a_race(daemon, name):
    for findings in run_ranks(daemon, 2, mirrored_training, SCHEDULES[name], "no_wait"):
        assert "fsdp.all_gather_copy_in.default" in findings.races


def test_giving_a_slab_back_with_no_wait_is_a_race(daemon):
    for findings in run_ranks(daemon, 2, mirrored_training, SCHEDULES["plain"], "no_finish"):
        assert set(findings.races) == {"cuMemUnmap"}


def handing_over(rule, dies_on_a_reader):
    """FSDP2 joins its streams before it drops a buffer, so either one would do. Other code drops a
    tensor on the stream that read it last, or on one that has nothing to do with it."""
    mirror = Mirror(rule)
    writer, other, next_user = (torch.cpu.Stream() for _ in range(3))
    with commpool.torch.Pool() as pool, mirror:
        with torch.cpu.stream(writer):
            tensor = pool.empty(64).fill_(1)
        with torch.cpu.stream(other):
            if dies_on_a_reader:
                other.wait_stream(writer)
                tensor.sum()
            del tensor
        with torch.cpu.stream(next_user):
            pool.empty(64).fill_(2)
    return "aten.fill_.Scalar" in mirror.finish()[0].races


@pytest.mark.parametrize(
    ("rule", "races"),
    [(None, [False, False]), ("acquiring", [True, False]), ("releasing", [False, True])],
)
def test_neither_the_acquiring_nor_the_releasing_stream_is_enough_alone(daemon, rule, races):
    assert [run_ranks(daemon, 1, handing_over, rule, on)[0] for on in (True, False)] == races
