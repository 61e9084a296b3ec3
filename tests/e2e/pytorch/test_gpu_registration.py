"""What `report()` says of each collective, against what the simulated NCCL did with it."""

import re
import warnings

import pytest
import torch
import torch.distributed as dist
from simulated_gpu import count
from torch.distributed.device_mesh import init_device_mesh

import commpool.torch
from ranks import device, join, run_ranks
from training import TINY, ddp_model, new_model, plain_steps

GATHERS, REDUCTIONS = 2 * TINY.layers + 1, TINY.layers + 1


def verdicts(pool):
    return dict(re.findall(r"\] ([a-z-]+)(?: \(\w+\))?: (.*)", pool.report()))


def a_steady_step(registration, op):
    model = new_model()
    for unit in (model, *model.blocks):
        unit.set_force_sum_reduction_for_comms(op == "SUM")
        if op == "PREMUL_SUM":
            unit.set_gradient_divide_factor(3.0)
    pool = commpool.torch.install(model, registration=registration)
    with warnings.catch_warnings(record=True, action="always") as warned:
        totals = [[loss.item(), count("registered_collectives")][1] for loss in plain_steps(model)]
    assert f"reduce-scatter ({op})" in pool.report()
    ours = [str(w.message) for w in warned if "commpool" in str(w.message)]
    return totals[-1] - totals[-2], verdicts(pool), ours


FORCE_SUM = r"no: NCCL copies for \w+.*set_force_sum_reduction_for_comms"
WINDOW = "yes, as a window"
NULL_WINDOWS = {"COMMPOOL_SIM_WINDOWS": "null", "COMMPOOL_SIM_NCCL_VERSION": 22902}
ONE_CARD = {"NCCL_HOSTID": "posing", "NCCL_NET": "Socket", "COMMPOOL_SIM_NCCL_VERSION": 22902}


@pytest.mark.parametrize(
    ("registration", "op", "env", "gather", "reduce", "warning"),
    [
        ("local", "AVG", {}, "yes$", FORCE_SUM, None),
        ("local", "SUM", {}, "yes$", "only where .* NVLS.*set NCCL_CTA_POLICY=1", None),
        ("local", "SUM", {"NCCL_CTA_POLICY": 1}, "yes$", "only where .* SHARP$", None),
        ("local", "SUM", {"NCCL_CUMEM_ENABLE": 0}, *["no: NCCL_CUMEM_ENABLE=0"] * 2, "CUMEM"),
        ("local", "SUM", {"NCCL_LOCAL_REGISTER": 0}, *["no: NCCL_LOCAL_REGISTER"] * 2, "skip"),
        ("symmetric", "AVG", {"COMMPOOL_SIM_NCCL_VERSION": 23003}, WINDOW, WINDOW, None),
        ("symmetric", "AVG", {"COMMPOOL_SIM_NCCL_VERSION": 22907}, WINDOW, FORCE_SUM, "window"),
        ("symmetric", "SUM", {"COMMPOOL_SIM_NCCL_VERSION": 22907}, WINDOW, WINDOW, None),
        ("symmetric", "PREMUL_SUM", {}, WINDOW, FORCE_SUM, "does not use the window"),
        ("symmetric", "AVG", NULL_WINDOWS, "yes$", FORCE_SUM, "registered locally instead"),
        ("symmetric", "SUM", ONE_CARD, *["no: NCCL_HOSTID"] * 2, "registered locally instead"),
    ],
)
def test_the_report_says_what_nccl_does_with_each_of_fsdp2s_collectives(
    start_gpus, registration, op, env, gather, reduce, warning
):
    registered, said, warned = run_ranks(start_gpus(**env), 2, a_steady_step, registration, op)[0]
    assert re.match(gather, said["all-gather"])
    assert re.match(reduce, said["reduce-scatter"])
    can = [not said[name].startswith("no") for name in ("all-gather", "reduce-scatter")]
    assert registered == can[0] * GATHERS + can[1] * REDUCTIONS
    assert any(warning in text for text in warned) if warning else not warned


def copies_in_a_step(force_sum, registration=None):
    model = new_model()
    for unit in (model, *model.blocks):
        unit.set_force_sum_reduction_for_comms(force_sum)
    commpool.torch.install(model, registration=registration)
    steps, stock, in_place = (
        plain_steps(model),
        commpool.torch._internals.fsdp.stock_reduce_scatter,
        [],
    )
    next(steps)

    def watched(output, whole, *arguments):
        in_place.append(0 <= output.data_ptr() - whole.data_ptr() < whole.nbytes)
        stock(output, whole, *arguments)

    commpool.torch._internals.fsdp.stock_reduce_scatter = watched
    next(steps)
    return in_place


@pytest.mark.parametrize("force_sum", [False, True])
@pytest.mark.oldest
def test_a_reduction_pays_for_a_copy_only_if_it_can_use_the_registration(gpus, force_sum):
    assert run_ranks(gpus, 2, copies_in_a_step, force_sum) == [[force_sum] * REDUCTIONS] * 2


@pytest.mark.parametrize(("version", "copies"), [(22809, True), (22902, False)])
def test_a_window_needs_no_copy_of_the_output_in_a_recent_nccl(start_gpus, version, copies):
    gpus = start_gpus(COMMPOOL_SIM_NCCL_VERSION=version)
    assert run_ranks(gpus, 2, copies_in_a_step, True, "symmetric") == [[copies] * REDUCTIONS] * 2


def hsdp_model():
    return new_model(mesh=init_device_mesh("cuda", (2, 2), mesh_dim_names=("copies", "shards")))


def after_training(make, registration):
    model = make()
    with commpool.torch.install(model, registration=registration) as pool:
        list(plain_steps(model, 2))
        return verdicts(pool)


@pytest.mark.parametrize(
    ("size", "make", "registration", "verdict"),
    [
        (2, ddp_model, "local", "only where NCCL picks NVLS"),
        (2, ddp_model, "symmetric", WINDOW),
        (4, hsdp_model, "local", "no: gradients are not in the pool"),
    ],
)
def test_the_report_covers_all_reduces(gpus, size, make, registration, verdict):
    said = run_ranks(gpus, size, after_training, make, registration)[0]
    assert said["all-reduce"].startswith(verdict)


def under(backend, options):
    if options.pop("detail", False):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
    if not options.get("set_device", True):
        options["device_id"] = device()
    join(backend, **options)
    with commpool.torch.Pool() as pool:
        assert pool.device == device()
        for _ in range(2):
            dist.all_reduce(pool.empty(1024).fill_(1))
            pool.mark_step()
        torch.cuda.synchronize()
        report = pool.report()
    dist.destroy_process_group()
    return count("registered_collectives"), report


SEVERAL_BACKENDS = pytest.mark.skipif(torch.__version__ < "2.16", reason="not in this torch")


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("cpu:gloo,cuda:nccl", {}),
        ("nccl", {"detail": True}),
        ("nccl", {"set_device": False}),
        pytest.param("nccl-lazy", {}, marks=SEVERAL_BACKENDS),
    ],
    ids=["beside_gloo", "debug_detail", "bound_device", "lazy"],
)
@pytest.mark.oldest
def test_slabs_are_registered_however_the_group_was_made(gpus, backend, options):
    for registered, report in run_ranks(gpus, 2, under, backend, options, joined=False):
        assert registered == 1
        assert "all-gather: yes" in report


def on_a_gpu_under_gloo():
    join("gloo")
    with commpool.torch.Pool(device=device()) as pool:
        pool.reserve(4096)
        return pool.report()


def test_a_backend_with_no_communicator_is_named_as_the_cause(gpus):
    for report in run_ranks(gpus, 2, on_a_gpu_under_gloo, joined=False):
        assert "no: its backend shows no NCCL communicator" in report
