"""The example in which a trainer and a generator share a pool."""

import itertools
import os
import re
import sys

import pytest
import torch

import commpool.torch
import take_turns
from forked import die, forking
from harness import REPO, MiB, run, wait_until

LIMIT = 64 * MiB


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--host-limit", str(LIMIT), env={"CUDA_VISIBLE_DEVICES": ""})


def rounds_on_gpus_of(size):
    command = [sys.executable, REPO / "tests/sim/simulate.py", "--gpu-limit", size, "--"]
    example = [sys.executable, REPO / "client/examples/take_turns.py"]
    done = run(*command, *example, env=os.environ | {"COMMPOOL_SIM_GPU_BYTES": str(size)})
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    return re.findall(r"reward (\S+), loss (\S+)", done.stdout)


def test_twenty_rounds_on_a_gpu_that_fits_one_side_equal_those_with_room_for_both():
    rounds = rounds_on_gpus_of(LIMIT)
    assert len(rounds) == 20
    assert float(rounds[-1][0]) > float(rounds[0][0]) + 0.2
    assert rounds == rounds_on_gpus_of(16 * LIMIT)


def on_call(number, owner, name, act):
    """Has `act` take the place of a function for that one call. It is given the function."""
    function, calls = getattr(owner, name), itertools.count(1)

    def replacement(*arguments, **options):
        if next(calls) == number:
            return act(function, *arguments, **options)
        return function(*arguments, **options)

    setattr(owner, name, replacement)


def nothing():
    pass


def die_learning():
    on_call(2, take_turns, "learn", lambda *_: die())


def die_generating():
    on_call(2, take_turns, "generate", lambda *_: die())


def die_sending():
    def send_half(send, name, items, **options):
        send(name, itertools.chain(list(items)[:9], iter(die, None)), **options)

    on_call(2, commpool.torch, "send", send_half)


def die_receiving():
    def receive_half(receive, *arguments, **options):
        items = receive(*arguments, **options)
        yield from itertools.islice(items, 9)
        die()

    on_call(2, commpool.torch, "receive", receive_half)


def skip_the_weights():
    on_call(2, torch.nn.Module, "load_state_dict", lambda *_: None)


def hurry(number):
    """The wait for a side that died between hand-offs is a timeout, which need not be a minute."""
    on_call(
        number,
        commpool.torch,
        "receive",
        lambda receive, *a, **k: receive(*a, **k | {"timeout": 2}),
    )


def hurry_for_samples():
    hurry(2)


def hurry_for_weights():
    hurry(3)


def play(change, role, *arguments):
    change()
    try:
        take_turns.play(getattr(take_turns, role), *arguments)
    except SystemExit as stop:
        return stop.code


def start(fork, scratch, trainer, generator):
    ranks = [fork(play, trainer, "trainer", rank, scratch / "store", 5) for rank in range(2)]
    return ranks, fork(play, generator, "generator", 5)


@pytest.mark.parametrize(
    ("trainer", "generator", "words"),
    [
        (die_learning, hurry_for_weights, 'timed out waiting for "policy"'),
        (die_sending, nothing, 'the sender of "policy" .* died'),
    ],
)
def test_the_generator_is_told_when_the_trainer_is_killed(
    daemon, tmp_path, trainer, generator, words
):
    with forking(daemon) as fork:
        ranks, survivor = start(fork, tmp_path, trainer, generator)
        assert re.match(f"generator: {words}", survivor.result())
        assert ranks[0].was_killed()
        wait_until(lambda: not daemon.leases())


@pytest.mark.parametrize(
    ("trainer", "generator", "words"),
    [
        (hurry_for_samples, die_generating, 'timed out waiting for "samples"'),
        (nothing, die_receiving, 'a reader of "policy" .* died'),
    ],
)
def test_the_trainer_is_told_when_the_generator_is_killed(
    daemon, tmp_path, trainer, generator, words
):
    with forking(daemon) as fork:
        ranks, victim = start(fork, tmp_path, trainer, generator)
        assert re.match(f"trainer: {words}", ranks[0].result())
        assert victim.was_killed()
        wait_until(lambda: not daemon.leases())


def test_weights_that_are_one_round_old_do_not_match(daemon, tmp_path):
    with forking(daemon) as fork:
        ranks, _ = start(fork, tmp_path, nothing, skip_the_weights)
        assert ranks[0].result().startswith("the generator's loss is")
