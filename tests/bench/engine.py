"""A weight update and a whole switch in verl, beside stock verl's, on simulated GPUs."""

import collections
import json
import os
import pkgutil
import statistics
import subprocess
import sys
import tempfile
from unittest import mock

from layout import Daemon, harness
from table import Row, Table, at_most, seconds, size

ENGINES = harness.REPO / "tests/engines"
MiB = harness.MiB
STRATEGIES = {"fsdp": "FSDP1", "fsdp2": "FSDP2"}
TURN = 256 * MiB  # Of each side.

# The job that is modelled, and the simulation's speeds in bytes a second.
PARAMETERS, GPUS, MEASURED_GPUS = 8e9, 8, 2
SPEEDS = {"host": 55e9, "gathered": 450e9, "within": 2e12}
LINKS = {"host": "to and from the host", "gathered": "all-gathered", "within": "within the GPU"}


def _model(layers, width, experts=0):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "vocab_size": 512}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
    if not experts:
        return sizes | {"model_type": "llama", "intermediate_size": 4 * width}
    mixture = {"num_experts": experts, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    return sizes | mixture | {"model_type": "qwen3_moe"}


def _tensors(model):
    """As the engine's loader gets them."""
    of_a_layer = 9 + 3 * model.get("num_experts", 0)
    return 3 + model["num_hidden_layers"] * of_a_layer


def _run(model, rounds, count_bytes=False):
    """The steady steps of each side, and the model's number of parameters."""
    sys.path.append(str(ENGINES))
    settings = pkgutil.resolve_name("engine_setup:SETTINGS") | {
        "VLLM_USE_V2_MODEL_RUNNER": "0",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "COMMPOOL_VERL": "0",  # The job picks each side's classes by itself.
        "COMMPOOL_TRAINER_BYTES": str(TURN),
        "COMMPOOL_SIM_SLOWDOWN": "0",
    }
    folders = (
        harness.BUILD / "engines/vllm-old",
        ENGINES / "simulated",
        harness.REPO / "tests/bench",
    )
    with (
        Daemon("--gpu-limit", 4 * TURN, "--host-limit", "4GiB", sim=True) as daemon,
        tempfile.NamedTemporaryFile("r") as result,
    ):
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, folders))):
            env = daemon.env | settings | harness.simulate.torch_environment()
        script = harness.BUILD / "oldest/bin/python", folders[-1] / "verl_job.py"
        job = json.dumps([model, rounds, count_bytes])
        subprocess.run([*script, job, result.name], env=env, check=True, stdout=sys.stderr)
        found = json.load(result)
    digests = [
        [step["digest"] for step in steps]
        for side, steps in found["steps"].items()
        if "crowded" not in side  # It goes on from where commpool's steps have ended.
    ]
    if any(each != digests[0] for each in digests) or digests[0][-1] == digests[0][-2]:
        raise RuntimeError("the sides have not all left the same new weights in the engine")
    steady = {side: steps[found["warm_up"] :] for side, steps in found["steps"].items()}
    return steady, found["parameters"]


def _of_a_gpu(step, *parts):
    total = sum((collections.Counter(step[part]) for part in parts), collections.Counter())
    return {link: total[link] / MEASURED_GPUS for link in LINKS}


def _modelled(moved, parameters):
    """Seconds, with one link after the other. A GPU's own state shrinks as GPUs are added."""
    share = {"host": MEASURED_GPUS / GPUS, "gathered": (GPUS - 1) / GPUS, "within": 1}
    return PARAMETERS / parameters * sum(moved[x] * share[x] / SPEEDS[x] for x in LINKS)


def _link_rows(model):
    steps, parameters = _run(model, 1, count_bytes=True)
    for strategy, name in STRATEGIES.items():
        ours, stock = (steps[f"{strategy} {kind}"][-1] for kind in ("commpool", "stock"))
        offloading = steps[f"{strategy} offloading"][-1]
        update = _of_a_gpu(ours, "update")
        switch = _of_a_gpu(steps[f"{strategy} crowded"][-1], "update", "rest")
        for what, mine, peer, theirs in (
            ("An update", update, "stock verl", _of_a_gpu(stock, "update")),
            ("A switch", switch, "with offloading", _of_a_gpu(offloading, "update", "rest")),
        ):
            for link, words in LINKS.items():
                beside = (peer, theirs[link]) if theirs[link] else ()
                yield Row(f"{what}, {name}: bytes {words}", size, mine[link], *beside)
            yield Row(
                f"**{what}, {name}: time on the links, in the model of 8B**",
                seconds,
                _modelled(mine, parameters),
                peer,
                _modelled(theirs, parameters),
                at_most(0.5),
            )


def _cpu_rows(model, rounds):
    steps, _ = _run(model, rounds)
    for strategy, name in STRATEGIES.items():
        ours, stock = (
            statistics.median(step["update"]["cpu"] for step in steps[f"{strategy} {kind}"])
            for kind in ("commpool", "stock")
        )
        measure = f"**An update of {_tensors(model):,} tensors, {name}: the host's CPU time**"
        yield Row(measure, seconds, ours, "stock verl", stock, at_most(0.5))


def engine(quick):
    if quick:
        rows = [*_link_rows(_model(4, 256))]
    else:
        rows = [
            *_link_rows(_model(33, 256)),
            *_cpu_rows(_model(33, 16), 7),
            *_cpu_rows(_model(40, 16, experts=248), 3),
        ]
    return Table.of(rows, device="simulated GPUs, verl on vLLM 0.24 and torch 2.11")
