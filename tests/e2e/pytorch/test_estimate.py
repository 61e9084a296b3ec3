"""commpool.torch.estimate, against real runs on gloo."""

import functools
import mmap
import random
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import commpool
import commpool.torch
import models
from commpool._stats import format_bytes
from commpool.torch import estimate
from commpool.torch._core import baselines
from commpool.torch._estimate.recording import Recorder
from commpool.trace import Event, Trace
from harness import REPO, GiB, KiB, MiB
from llama import Block, Llama, Shape, shard
from ranks import run_ranks
from training import batches, new_model, outcome, plain_steps

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
SHAPE = Shape(vocabulary=301, width=48, hidden=113, layers=3, heads=3, key_heads=1)
TOKENS = torch.zeros(2, 9, dtype=torch.long)


def meta(make, *arguments):
    with torch.device("meta"):
        return make(*arguments)


def train(directories=None):
    model = shard(Llama(SHAPE), mesh=init_device_mesh("cpu", (2,)), mp_policy=BF16)
    pool = commpool.torch.install(model, dir=directories and directories[dist.get_rank()])
    try:
        list(plain_steps(model))
    except commpool.OutOfMemory:
        return None
    return pool.stats(), pool.report(details=True)


def test_a_run_succeeds_at_exactly_the_limit_and_reports_the_same_figures(start_daemon):
    expected = estimate(meta(Llama, SHAPE), TOKENS, world_size=2, mp_policy=BF16, device="cpu")
    assert expected.limit_bytes == 2 * expected.rank_limit_bytes
    daemon = start_daemon("--host-limit", expected.limit_bytes)
    for stats, report in run_ranks(daemon, 2, train):
        assert (stats.steps, stats.plans) == (4, 1)
        assert stats.peak_live_bytes == expected.peak_live_bytes
        assert stats.reserved_bytes == expected.commpool_bytes
        assert stats.peak_reserved_bytes == expected.rank_limit_bytes
        assert f"stock FSDP2 {format_bytes(expected.stock_bytes)}," in report
        assert f"MemPool {format_bytes(expected.mem_pool_bytes)} (for the pool's" in report


# With a daemon for each rank, the outcome does not depend on whether their peaks coincide.
def test_a_run_fails_one_page_below_the_limit(start_daemon):
    options = {"world_size": 2, "mp_policy": BF16, "device": "cpu", "ranks_per_node": 1}
    limit = estimate(meta(Llama, SHAPE), **options).limit_bytes
    daemons = [start_daemon("--host-limit", limit - mmap.PAGESIZE) for _ in range(2)]
    assert run_ranks(daemons[0], 2, train, [daemon.dir for daemon in daemons]) == [None, None]


def report_after_evaluations():
    model = new_model()
    pool = commpool.torch.install(model)
    with torch.no_grad():
        for _ in range(5):
            model(TOKENS)
    evaluating = pool.report(details=True)
    list(plain_steps(model))
    return (
        evaluating,
        pool.report(details=True),
        list(plain_steps(model)) and pool._core.account.journal.wanted,
    )


def test_the_report_takes_in_training_that_starts_late_and_then_stops_watching(daemon):
    evaluating, training, watching = run_ranks(daemon, 2, report_after_evaluations)[0]
    assert "MemPool 2.0 MiB" in evaluating
    assert "MemPool 4.0 MiB" in training
    assert not watching


def test_llama_saves_against_stock_and_against_a_mem_pool():
    model = meta(models.Decoder, models.LLAMA3_8B)
    result = estimate(model, world_size=8, shard=models.shard)
    recorded = Trace.read(REPO / "tests" / "traces" / "llama3_8b_default.csv")
    flat = estimate(model, world_size=8, shard=models.shard, split_reductions=False)
    assert flat.peak_live_bytes == recorded.peak_live_bytes
    figures = result.stock_bytes, result.mem_pool_bytes, result.commpool_bytes, result.limit_bytes
    assert [round(size / GiB, 1) for size in figures] == [2.4, 4.3, 1.4, 1.4]
    assert result.helps
    assert str(result).startswith("commpool saves about 4.8 GiB on each GPU, against stock FSDP2.")
    assert f"--gpu-limit {result.limit_bytes} for each GPU" in str(result)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (nn.Linear(8, 8), {"world_size": 1}, "a single rank"),
        (nn.Linear(8, 8), {"world_size": 2, "device": "cpu"}, "gloo registers nothing"),
        (nn.ReLU(), {"world_size": 2}, "no sharded parameters"),
        (nn.Linear(8, 8).requires_grad_(False), {"world_size": 2}, "in as little memory"),
    ],
)
def test_it_says_when_it_will_not_help(model, options, reason):
    result = estimate(model, **options)
    assert not result.helps
    assert reason in result.verdict
    assert "This will not help you" in str(result)


@pytest.mark.oldest
def test_every_way_to_describe_one_job_gives_one_answer():
    model = Llama(SHAPE)
    plain = estimate(model, world_size=4).trace
    assert estimate(meta(Llama, SHAPE), (TOKENS,), world_size=4, units=Block).trace == plain
    assert estimate(model, {"tokens": TOKENS}, world_size=4, units=model.blocks).trace == plain
    assert estimate(model, world_size=4, shard=lambda m, mesh: shard(m, mesh=mesh)).trace == plain
    assert estimate(model, world_size=4, units=[]).trace != plain


def test_compiled_and_checkpointed_layers_change_nothing():
    model = Llama(SHAPE)
    model.head.weight = model.embedding.weight
    plain = estimate(model, world_size=2).trace
    model.blocks[0] = torch.compile(model.blocks[0])
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    model.blocks[2].compile()
    assert estimate(torch.compile(model), TOKENS, world_size=2).trace == plain


def test_each_pass_of_a_custom_step_is_a_step_as_in_a_pool():
    def step(forward):
        forward().backward()
        forward().backward()
        with torch.no_grad():
            forward()

    events = estimate(Llama(SHAPE), TOKENS, world_size=2, step=step).trace.events
    assert sum(event.op == "step" for event in events) == 3 * 3


class Moody(nn.Module):
    """Changes itself, draws random numbers, holds what cannot be copied, and reads its data."""

    def __init__(self, reads_data):
        super().__init__()
        self.reads_data = reads_data
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.scale = torch.ones(8)
        self.lock = threading.Lock()
        self.calls = []

    def forward(self, x):
        with self.lock:
            self.calls.append(random.random())
        if self.reads_data and x.sum() > 0:
            x = -x
        return {"logits": self.layers(x * self.scale), "count": 1}


def test_the_model_and_the_process_stay_as_they_were():
    model = Moody(reads_data=False)

    def state():
        tensors = [
            (name, t.tolist(), t.grad) for name, t in model.state_dict(keep_vars=True).items()
        ]
        classes = [type(module) for module in model.modules()]
        rngs = torch.get_rng_state().tolist(), random.getstate()
        return tensors, classes, list(model.calls), rngs, dist.is_initialized(), sys.excepthook

    before = state()
    with torch.inference_mode():
        result = estimate(model, torch.ones(4, 8), world_size=2)
    assert state() == before
    assert "rs_in" in {event.kind for event in result.trace.events}


def test_a_forward_pass_that_needs_data_is_told_what_to_do():
    model = Moody(reads_data=True)
    with pytest.raises(Exception, match="leave out the inputs"):
        estimate(model, torch.ones(4, 8), world_size=2)
    assert not dist.is_initialized()
    assert estimate(model, world_size=2).peak_live_bytes > 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "world_size must be a number of ranks, not None"),
        ({"world_size": 2, "ranks_per_node": 0}, "ranks_per_node must be"),
        ({"world_size": 2, "device": "mps"}, "no pool for device 'mps'"),
        ({"world_size": 2, "units": nn.Conv1d}, "which is not in the model"),
        ({"world_size": 2, "shard": shard, "mp_policy": BF16}, "shard takes the place"),
        ({"world_size": 2, "shard": lambda model, mesh: None}, "must call fully_shard"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(options, complaint):
    with pytest.raises(commpool.InvalidArgument, match=complaint):
        estimate(nn.Linear(8, 8), **options)


def estimate_between_steps():
    def interrupted(model):
        for done, loss in enumerate(plain_steps(model)):
            yield loss
            if done == 1:
                figures.append(estimate(model, next(batches())))
                estimate(nn.Linear(8, 8), world_size=2)

    figures = []
    undisturbed = outcome(new_model(), plain_steps)
    model = new_model()
    pool = commpool.torch.install(model)
    # Only one rank asks.
    assert outcome(model, interrupted if dist.get_rank() == 1 else plain_steps) == undisturbed
    assert outcome(new_model(), plain_steps) == undisturbed
    with pytest.raises(commpool.InvalidArgument, match="already sharded over 2 ranks"):
        estimate(model, world_size=8)
    return figures, pool.stats()


@pytest.mark.oldest
def test_a_live_job_can_ask_about_its_own_model_and_train_on(daemon):
    figures, stats = run_ranks(daemon, 2, estimate_between_steps)[1]
    assert {(f.world_size, f.device) for f in figures} == {(2, "cpu")}
    assert {f.rank_limit_bytes for f in figures} == {stats.peak_reserved_bytes}
    assert (stats.steps, stats.departures) == (4, 0)


def hybrid():
    return new_model(mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "dp")))


def prefetching_experts():
    shape = models.Shape(67, 18, 3, 3, 1, 41, local_experts=3, expert_hidden=7, shared_hidden=5)
    model = models.Decoder(shape)
    models.shard(model, init_device_mesh("cpu", (4,)), prefetch=2)
    return model


def grouped_frozen_and_ignored():
    model, mesh = Llama(SHAPE), init_device_mesh("cpu", (4,))
    model.blocks[0].requires_grad_(False)
    fully_shard([model.norm, model.head], mesh=mesh, reshard_after_forward=False)
    fully_shard(model.embedding, mesh=mesh, shard_placement_fn=lambda _: Shard(1))
    return shard(model, mesh=mesh, ignored_params={model.blocks[1].down.weight})


def experts_with_a_mesh_for_each_parameter():
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    pairs = FSDPMeshInfo(init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))["a"], 0)

    def place(parameter):
        return ShardPlacementResult(Shard(0), pairs) if parameter.shape[0] == 41 else None

    return new_model(shard_placement_fn=place)


def tensor_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = Llama(SHAPE)
    for block in model.blocks:
        parallelize_module(block.down, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    return shard(model, mesh=mesh["dp"])


def estimated_and_real():
    makers = [hybrid, prefetching_experts, grouped_frozen_and_ignored, tensor_parallel]
    makers.append(functools.partial(new_model, reshard_after_forward=2, mp_policy=BF16))
    if torch.__version__ >= "2.12":
        makers.append(experts_with_a_mesh_for_each_parameter)
    for make in makers:
        model = make()
        # A tensor-parallel forward pass needs the job's own meshes.
        inputs = None if make is tensor_parallel else TOKENS
        estimated = estimate(model, inputs).trace if dist.get_rank() == 0 else None
        journal = Recorder(model).journal
        model(TOKENS).sum().backward()
        journal.mark_step()
        real = list(journal.trace().pooled())
        assert not estimated or list(estimated.pooled())[: len(real)] == real, make


def test_a_sharded_model_is_estimated_as_it_is_sharded(daemon):
    run_ranks(daemon, 4, estimated_and_real)


def calls(*script):
    """Each (size, stream) is an alloc, and each number frees the alloc of that index."""
    return Trace(
        tuple(
            Event("free", call)
            if isinstance(call, int)
            else Event("alloc", i, call[0], stream=call[1])
            for i, call in enumerate(script)
        )
    )


@pytest.mark.parametrize(
    ("trace", "mebibytes"),
    [
        pytest.param(calls((1, ""), (MiB, ""), (1000 * KiB, "")), 2, id="small ones share 2 MiB"),
        pytest.param(calls((9 * MiB, ""), (2 * MiB, "")), 20, id="medium ones share 20 MiB"),
        pytest.param(calls((2 * MiB, ""), (1, "")), 22, id="small and large do not mix"),
        pytest.param(calls((10 * MiB + 1, "")), 12, id="large ones round up to 2 MiB"),
        pytest.param(calls((30 * MiB, "a"), 0, (30 * MiB, "b")), 60, id="streams do not share"),
        pytest.param(
            calls((10 * MiB, ""), (10 * MiB, ""), 0, 1, (20 * MiB, "")), 40, id="no merging"
        ),
        pytest.param(
            calls(*[(6 * MiB, "")] * 3, 0, 2, 1, (20 * MiB, "")), 20, id="pieces join up again"
        ),
        pytest.param(
            calls((40 * MiB, ""), (12 * MiB, ""), 0, 1, (11 * MiB, ""), (40 * MiB, "")),
            52,
            id="best fit",
        ),
    ],
)
def test_the_model_keeps_to_the_rules_of_torchs_allocator(trace, mebibytes):
    assert baselines.mem_pool_bytes(trace) == mebibytes * MiB


def test_a_hugging_face_model_is_sharded_as_accelerate_would():
    import transformers

    def llama(tied):
        shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
        config = transformers.LlamaConfig(
            vocab_size=128256, num_hidden_layers=4, tie_word_embeddings=tied, **shape
        )
        with torch.device("meta"):
            return transformers.LlamaForCausalLM(config)

    def gib(model, **options):
        policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        size = estimate(model, world_size=8, mp_policy=policy, **options).commpool_bytes
        return round(size / 2**30, 1)

    assert gib(llama(False)) == 1.4
    assert gib(llama(False), units=["LlamaDecoderLayer"]) == 2.4
    assert gib(llama(True)) == gib(llama(True), units="LlamaDecoderLayer")
    with pytest.raises(commpool.InvalidArgument, match="'LlamaLayer', which is not in the model"):
        gib(llama(False), units=["LlamaLayer"])
