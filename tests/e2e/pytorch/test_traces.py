"""The trace format, the recorded traces, and what the placement code makes of them."""

import mmap
import re

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import commpool
import models
from commpool.torch._estimate.recording import Recorder, rehearse
from commpool.trace import Event, Trace
from harness import REPO, MiB
from ranks import run_ranks

TRACES = REPO / "tests" / "traces"
FULL_SIZE = sorted(path.stem for path in TRACES.glob("*.csv") if path.stem != "small_uneven")

CLEAN = """\
op,id,bytes,kind,group,stream
alloc,0,4096,ag_out,dp8,all_gather_copy_in
alloc,1,1000,rs_out,dp8,reduce_scatter
free,0,4096,ag_out,dp8,default
step,0,0,,,
"""


def read(tmp_path, text):
    path = tmp_path / "trace.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Trace.read(path)


def steps(name, granularity):
    """The trace's peak of live bytes, and a dry run's stats after each step."""
    trace = Trace.read(TRACES / f"{name}.csv")
    group = commpool.dry_run(granularity)
    return trace.peak_live_bytes, [group.stats() for _ in trace.replay_steps(group)]


@pytest.mark.parametrize("name", FULL_SIZE)
def test_a_full_size_model_reserves_what_is_live_and_settles_after_one_step(name):
    live, (first, second, third) = steps(name, 2 * MiB)
    assert third.peak_live_bytes == live
    assert live <= third.planned_bytes < live + 4 * 512
    assert second.reserved_bytes == third.reserved_bytes <= 1.01 * live
    assert third.peak_reserved_bytes <= 1.10 * live
    assert third.daemon_calls == first.daemon_calls
    assert (third.plans, third.departures) == (1, 0)


def test_a_tiny_model_wastes_only_what_rounding_to_pages_does():
    live, (first, _, third) = steps("small_uneven", mmap.PAGESIZE)
    assert third.planned_bytes <= 1.01 * live
    assert third.reserved_bytes < third.planned_bytes + mmap.PAGESIZE
    # While it learns, each of the three buffers that are live at once has a slab of its own.
    assert third.peak_reserved_bytes < live + 3 * mmap.PAGESIZE
    assert third.daemon_calls == first.daemon_calls


def record_for_real(prefetch):
    model = models.Decoder(models.SMALL_UNEVEN)
    models.shard(model, init_device_mesh("cpu", (4,), mesh_dim_names=("dp",)), prefetch=prefetch)
    journal = Recorder(model).journal
    for _ in range(3):
        model(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
        model.zero_grad()
        journal.mark_step()
    return journal.trace()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_recording_with_fake_tensors_equals_a_real_run(daemon, prefetch):
    fake = rehearse(
        models.Decoder(models.SMALL_UNEVEN),
        torch.zeros(1, 4, dtype=torch.long),
        world_size=4,
        shard=lambda model, mesh: models.shard(model, mesh, prefetch=prefetch),
    ).journal.trace()
    assert {event.kind for event in fake.events} == {"ag_out", "rs_in", "rs_out", ""}
    assert run_ranks(daemon, 4, record_for_real, prefetch)[0].events == fake.events


def test_a_trace_is_written_as_it_was_read(tmp_path):
    trace = read(tmp_path, CLEAN)
    assert trace.events[0] == Event("alloc", 0, 4096, "ag_out", "dp8", "all_gather_copy_in")
    trace.write(tmp_path / "copy.csv")
    assert (tmp_path / "copy.csv").read_text() == CLEAN


def rearranged(text):
    return "".join(",".join(["x", *line.split(",")[::-1]]) + "\n" for line in text.splitlines())


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
        rearranged(CLEAN),
        CLEAN.replace(",", " , ").replace("op ,", "Op,").rstrip(),
        re.sub(r"\w+", r'"\g<0>"', CLEAN),
        CLEAN.replace("step,0,0,,,", "step").replace("free,0,4096,ag_out,dp8", "free,0,,,"),
    ],
    ids=["bom-and-crlf", "blank-lines", "other-columns", "spaces", "quotes", "short-rows"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", ":1: the header lacks op, id, bytes"),
        ("op,id,size\n", ":1: the header lacks bytes"),
        (CLEAN + "\nmalloc,2,8", ":7: op is 'malloc'"),
        (CLEAN + "alloc,2,1e9", ":6: bytes is '1e9'"),
        (CLEAN + "alloc,2,-8", ":6: bytes is '-8'"),
        (CLEAN + "alloc,2,8,gradient", ":6: kind is 'gradient'"),
        (CLEAN + "alloc,1,8", ":6: buffer 1 is already live"),
        (CLEAN + "free,0,4096", ":6: buffer 0 is freed but is not live"),
        (CLEAN + "free,1,8", ":6: buffer 1 has 1000 bytes, not 8"),
        (CLEAN.encode("utf-16"), ": not UTF-8 text"),
    ],
    ids=lambda value: value.partition(": ")[2] if value[:1] == ":" else "",
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, text, complaint):
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path}/trace.csv{complaint}")):
        read(tmp_path, text)


def test_a_replay_through_a_real_group_leaves_out_gradients_and_holds_nothing(daemon, tmp_path):
    trace = read(tmp_path, CLEAN + "alloc,2,0\nalloc,3,512\n")
    with commpool.connect(daemon.dir) as session:
        group = session.group("replay", device="cpu")
        trace.replay(group)
        stats = group.stats()
    assert (stats.acquires, stats.steps, stats.live_buffers) == (2, 1, 0)
    assert stats.peak_live_bytes == trace.peak_live_bytes == 4096
