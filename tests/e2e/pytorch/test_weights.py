"""What becomes of a version. test_state_dicts.py has what publish and fetch carry."""

import contextlib
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import commpool
from commpool.torch import fetch, publish, receive, send, unpublish
from commpool.torch._weights import memory
from forked import die
from harness import MiB, wait_until
from ranks import context
from state_dicts import REFUSED, describe, known_to_safetensors, tied


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--host-limit", "64MiB")


@pytest.fixture(autouse=True)
def unpublished_at_the_end(fork):
    yield
    with contextlib.suppress(commpool.NotFound):
        unpublish("policy")


def state_of(version, size=MiB):
    return {name: torch.full((size // 8,), version, dtype=torch.int32) for name in "ab"}


def put(version, size=MiB, **options):
    publish("policy", state_of(version, size), version=version, **options)


def is_of(version, tensors):
    return all(tensor.eq(version).all() for tensor in tensors)


def look(**options):
    """Returns the number of the latest version, which must be whole."""
    with fetch("policy", **options) as weights:
        assert len(weights) == 2
        assert is_of(weights.version, weights.values())
        return weights.version


@pytest.mark.parametrize("given_as", [list, iter])
def test_tied_tensors_are_stored_once(daemon, given_as):
    state = tied()
    publish("policy", given_as(state.items()), version=1)
    assert daemon.pool()["leased_bytes"] < 1.1 * state["large"].nbytes


@pytest.mark.parametrize("given_as", [list, iter])
def test_dtype_casts_floating_point_tensors_alone(given_as):
    state = {"w": torch.randn(3, 5).T, "wide": torch.randn(2).double(), "steps": torch.tensor(257)}
    publish("policy", given_as(state.items()), version=1, dtype=torch.bfloat16)
    expected = state | {name: state[name].bfloat16() for name in ("w", "wide")}
    assert describe(fetch("policy").items()) == describe(expected.items())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        *REFUSED,
        (lambda: ("fine", torch.ones(1)), "'fine': the name comes twice"),
        (lambda: ("__metadata__", torch.ones(1)), "that name is reserved for the header"),
    ],
)
def test_an_entry_that_cannot_be_published_is_named_and_the_version_before_stays(make, words):
    put(1)
    with pytest.raises(commpool.InvalidArgument, match=words):
        publish("policy", [("fine", torch.ones(1)), make()], version=2)
    assert look() == 1


def test_the_last_one_published_is_the_latest_and_newer_than_compares_numbers(daemon, fork):
    early = fork(look, newer_than=7)
    wait_until(daemon.waiters, 60)
    for version in 7, -3, 0:
        put(version)
        assert look() == look(newer_than=version - 1) == version
    with pytest.raises(commpool.Timeout, match="latest version is 0, which is not newer than 0"):
        look(newer_than=0, timeout=0.1)
    put(8)
    assert early.result() == 8


def test_weights_are_a_mapping_that_cannot_be_changed_and_ends_with_its_block():
    put(1)
    with fetch("policy") as weights:
        assert ("a" in weights, "c" in weights, weights.get("c")) == (True, False, None)
        with pytest.raises(TypeError):
            weights["a"] = torch.ones(1)
    assert weights.version == 1
    with pytest.raises(commpool.FailedPrecondition, match="version 1 is closed"):
        weights["a"]


def test_a_kept_tensor_stays_right_and_its_version_goes_with_it(daemon):
    put(1)
    with fetch("policy") as weights:
        kept = weights["b"][5:]
    for version in range(2, 6):
        put(version)
    unpublish("policy")
    assert is_of(1, [kept])
    assert [lease["version"]["number"] for lease in daemon.leases()] == [1]
    del kept
    wait_until(lambda: not daemon.leases())
    with pytest.raises(commpool.NotFound):
        look(timeout=0)


def test_a_version_goes_though_a_traceback_has_its_writer_and_an_iterator_its_names(daemon):
    put(1)
    with fetch("policy") as weights:
        names = iter(weights)
    with pytest.raises(commpool.OutOfMemory) as raised:
        put(2, 128 * MiB, timeout=0)
    unpublish("policy")
    wait_until(
        lambda: not daemon.leases() and "memfd:commpool" not in Path("/proc/self/maps").read_text()
    )
    assert (list(names), bool(raised.value.__traceback__)) == (["a", "b"], True)


def scribble():
    with fetch("policy") as weights:
        assert is_of(9, [weights["a"].fill_(9)])


def test_a_readers_write_harms_nobody_else(fork):
    put(1)
    before = fetch("policy")
    fork(scribble).result()
    scribble()
    assert is_of(1, before.values())
    assert look() == 1


def fetch_and_fork(go):
    weights = fetch("policy")
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        os.read(ours, 1)
        os._exit(0 if is_of(1, weights.values()) else 1)
    weights.close()
    go.wait()
    go.wait()
    os.write(theirs, b"!")
    return os.waitpid(child, 0)[1]


def test_a_readers_forked_child_keeps_the_weights(fork):
    go = context().Barrier(2)
    put(1)
    reader = fork(fetch_and_fork, go)
    go.wait(60)
    for version in range(2, 6):
        put(version)
    go.wait(60)
    assert reader.result() == 0


def resident_shared_bytes():
    return int(Path("/proc/self/statm").read_text().split()[2]) * os.sysconf("SC_PAGE_SIZE")


def fetch_without_reading():
    fetch("policy").close()
    before = resident_shared_bytes()
    with fetch("policy"):
        return resident_shared_bytes() - before


def test_a_fetch_touches_only_the_header(fork):
    put(1, 24 * MiB)
    assert fork(fetch_without_reading).result() < 3 * MiB


def test_the_memory_of_old_versions_is_used_again(daemon):
    for version in range(3):
        put(version)
    slabs = daemon.slab_fds()
    for version in range(20):
        put(version)
        assert look() == version
    assert len(slabs) == 2
    assert daemon.slab_fds() == slabs


def test_a_version_outlives_its_writer_until_its_ttl(daemon, fork):
    writer = fork(put, 1, ttl=3)
    writer.result()
    writer.kill()
    assert look() == look() == 1
    wait_until(lambda: not daemon.leases())


def test_a_version_never_expires_while_its_writer_lives(daemon):
    put(1, ttl=0.05)
    with commpool.connect() as session, session.create("clock", 1, ttl=0.3) as clock:
        clock.publish()
    wait_until(lambda: len(daemon.leases()) == 1)
    assert look() == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_a_new_run_waits_for_its_own_weights_unless_the_last_gave_a_ttl(daemon, fork, restarts):
    def last_run(**options):
        writer = fork(put, 500, **options)
        writer.result()
        writer.kill()
        return fetch("policy")  # This process ran beside it.

    with last_run(ttl=60):
        assert fork(look).result() == 500
    with last_run():
        wait_until(lambda: len(daemon.leases()) == 1)
        if restarts:
            daemon.restart()
        with pytest.raises(AssertionError, match="500, which belongs to an earlier run"):
            fork(look, timeout=0.3).result()
        assert look() == 500
    engine = fork(look)
    wait_until(daemon.waiters, 60)
    put(1)
    assert engine.result() == 1


def test_after_follows_a_trainer_that_goes_back_or_repeats_a_number():
    weights = None
    for version in 7, 3, 3:
        put(version)
        with fetch("policy", after=weights) as weights:
            assert weights.version == version
        with pytest.raises(commpool.Timeout, match="has had already"):
            fetch("policy", after=weights, timeout=0.05)
    with pytest.raises(commpool.InvalidArgument, match="after is what an earlier fetch returned"):
        fetch("policy", after=3)


def test_fetch_makes_only_the_tensors_that_are_asked_for():
    put(1)
    with mock.patch.object(memory, "tensor_in", wraps=memory.tensor_in) as made:
        weights = fetch("policy")
        assert ("a" in weights, list(weights), made.call_count) == (True, ["a", "b"], 2)  # Header.
        assert (weights["b"] is weights["b"], made.call_count) == (True, 3)
    made.reset_mock()  # It keeps its arguments, and so the version.


@pytest.mark.parametrize("keep", [{"bias"}, lambda name: name == "bias"])
@pytest.mark.parametrize("given_as", [list, iter])
def test_a_cast_leaves_fp8_and_exempt_tensors_alone(given_as, keep):
    shared = torch.randn(3000, 7).T
    state = {"w": shared, "bias": shared, "q": torch.randn(4).to(torch.float8_e4m3fn)}
    expected = describe((state | {"w": shared.bfloat16()}).items())
    cast = {"dtype": torch.bfloat16, "keep_dtype": keep}
    publish("policy", given_as(state.items()), version=1, **cast)
    assert describe(fetch("policy").items()) == expected
    with ThreadPoolExecutor() as threads:
        sent = threads.submit(send, "sent", given_as(state.items()), bucket_bytes=8192, **cast)
        assert describe(receive("sent")) == expected
        sent.result()
    with pytest.raises(commpool.InvalidArgument, match="keep_dtype is a collection"):
        publish("policy", state, version=2, keep_dtype="bias")


def from_one_buffer(values, size=MiB):
    buffer = torch.empty(size // 4, dtype=torch.int32)
    for index, value in enumerate(values):
        yield f"t{index}", buffer.fill_(value)


def test_an_iterator_is_stored_as_it_was_yielded_however_its_layout_changes():
    for values in [1, 2, 3], [4, 5, 6], [7, 7, 8], [7, 9, 9], [1, 2, 3, 4, 5], [6]:
        publish("policy", from_one_buffer(values), version=1)
        assert [each.unique().item() for each in fetch("policy").values()] == values


def test_an_iterator_needs_no_more_of_the_pool_than_two_versions(daemon):
    def values(first):
        yield from from_one_buffer(range(first, first + 7), 4 * MiB)
        leases.append(len(daemon.leases()))

    leases = []
    put(0, 28 * MiB)
    for version in 1, 2:
        publish("policy", values(version), version=version, timeout=5)
        assert [int(each[-1]) for each in fetch("policy").values()] == [
            *range(version, version + 7)
        ]
    assert leases[1] == 2, "the second went straight into its draft"


def die_half_way():
    with commpool.connect() as session:
        draft = session.draft("policy", MiB, version=2)
        memoryview(draft)[:4] = b"half"
        die()


def test_a_writer_that_dies_half_way_leaves_the_version_before(daemon, fork):
    put(1)
    waiting = fork(look, newer_than=1)
    wait_until(daemon.waiters, 60)
    assert fork(die_half_way).was_killed()
    assert look() == 1
    put(3)
    assert waiting.result() == 3


def fetch_and_die():
    with fetch("policy"):
        die()


def test_a_dead_reader_costs_nothing(daemon, fork):
    put(1)
    assert fork(fetch_and_die).was_killed()
    put(2)
    wait_until(lambda: len(daemon.leases()) == 1)


def look_until(last):
    seen = {look()}
    while last not in seen:
        seen.add(look())
    return len(seen)


def test_readers_that_race_a_writer_see_only_whole_versions(daemon, fork):
    readers = [fork(look_until, 300) for _ in range(2)]
    wait_until(lambda: len(daemon.waiters()) == 2, 60)
    for version in range(301):
        put(version)
    assert all(reader.result() > 1 for reader in readers)


def test_a_version_and_what_a_reader_keeps_survive_a_restart_of_the_daemon(daemon):
    put(1)
    kept = fetch("policy")
    put(2)
    daemon.restart()
    assert look() == 2
    for version in range(3, 7):
        put(version)
    assert look() == 6
    assert is_of(1, kept.values())


def test_two_versions_that_can_never_fit_are_refused_at_once():
    put(1, 40 * MiB)
    with pytest.raises(commpool.OutOfMemory, match=r"two versions do not fit.*Version 1 .* latest"):
        put(2, 40 * MiB, timeout=1000)
    assert look() == 1


def test_with_no_room_the_error_says_who_keeps_an_old_version():
    put(1, 24 * MiB)
    with fetch("policy"):
        put(2, 24 * MiB)
        with pytest.raises(commpool.Timeout, match=f"Version 1 .* kept by pid {os.getpid()}"):
            put(3, 24 * MiB, timeout=0.2)
        assert look() == 2
    put(3, 24 * MiB)


def test_commpoolctl_shows_a_names_version_size_age_job_and_readers(daemon, fork):
    writer = fork(put_as, "grpo", 7)
    writer.result()
    with fetch("policy"):
        head, row = daemon.ctl("status").split("Versions:\n")[1].splitlines()[:2]
        (shown,) = json.loads(daemon.ctl("status", "--json"))["versions"]
    assert head.split() == ["POOL", "VERSION", "SIZE", "AGE", "STATE", "JOB", "NAME", "READERS"]
    assert row.split()[:4] == ["host", "7", "1.0", "MiB"]
    assert {"grpo", "policy", str(os.getpid())} <= set(row.split())
    assert (shown["name"], shown["job"]) == ("policy", "grpo")
    assert shown["version"]["reader_pids"] == [os.getpid()]


def test_the_header_is_read_without_torch_and_by_safetensors(session):
    state = known_to_safetensors()
    publish("policy", state, version=4)
    with session.fetch("policy") as buffer:
        data = bytes(buffer)
        assert buffer.version == 4
    (length,) = struct.unpack_from("<Q", data)
    assert json.loads(data[8 : 8 + length])["__metadata__"] == {"format": "pt", "commpool": "1"}
    assert describe(sorted(safetensors.torch.load(data).items())) == describe(state.items())


@pytest.mark.parametrize(
    "header",
    [
        b"no JSON",
        b'{"__metadata__":{"commpool":"2"}}',
        b'{"__metadata__":{"commpool":"1"},"w":{"dtype":"U8","shape":[9],"data_offsets":[0,9]}}',
    ],
)
def test_a_version_of_another_format_is_refused(session, header):
    data = struct.pack("<Q", len(header)) + header
    with session.draft("policy", len(data), version=1) as draft:
        memoryview(draft)[:] = data
        draft.publish()
    with pytest.raises(commpool.Unsupported, match=r"not from commpool\.torch\.publish"):
        dict(fetch("policy"))


def put_as(job, version, namespace="", stay=None):
    os.environ.update(COMMPOOL_JOB=job, COMMPOOL_NAMESPACE=namespace)
    put(version)
    if stay:
        stay.wait(60)


def test_namespaces_keep_versions_apart(fork):
    put(1)
    fork(put_as, "a", 2, "run-a").result()
    put(3, namespace="run-b")
    assert [look(namespace=space) for space in (None, "run-a", "run-b")] == [1, 2, 3]
    with pytest.raises(commpool.NotFound, match='in namespace "run-c"'):
        look(namespace="run-c", timeout=0)
    for space in "run-a", "run-b":
        unpublish("policy", namespace=space)
    assert look() == 1


def send_as(job, namespace):
    os.environ["COMMPOOL_JOB"] = job
    send("policy", {job: torch.ones(1)}, namespace=namespace)


def test_namespaces_keep_hand_offs_apart_and_the_buckets_carry_the_job(daemon, fork):
    senders = [fork(send_as, job, f"run-{job}") for job in "ab"]
    wait_until(lambda: len(daemon.leases()) == 2, 60)
    shown = {(lease["job"], lease["namespace"]) for lease in daemon.leases()}
    assert shown == {("a", "run-a"), ("b", "run-b")}
    with pytest.raises(AssertionError, match=r"AlreadyExists.*of job a .* for job c"):
        fork(send_as, "c", "run-a").result()
    for job, sender in zip("ab", senders, strict=True):
        assert list(dict(receive("policy", namespace=f"run-{job}"))) == [job]
        sender.result()


@pytest.mark.filterwarnings("error")
def test_two_live_jobs_that_publish_one_name_are_both_named(daemon, fork, monkeypatch):
    stay = context().Event()
    other = fork(put_as, "first", 1, stay=stay)
    assert look() == 1
    monkeypatch.setenv("COMMPOOL_JOB", "second")
    with pytest.warns(Warning, match=rf"job second .*job first \(pid {other.pid}\)"):
        put(2)
    put(3)
    stay.set()
    other.result()
