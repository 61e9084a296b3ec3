"""The plan as SVG."""

import sys
import xml.etree.ElementTree as ET

import pytest

import commpool
from commpool.picture import svg
from commpool.trace import Trace
from harness import REPO, MiB, run

LLAMA = REPO / "tests" / "traces" / "llama3_8b_default.csv"


def boxes(picture):
    """Left, bottom, right and top of each buffer, with y upwards."""
    found = []
    for rect in ET.fromstring(picture).iterfind("{*}rect[{*}title]"):
        x, y, width, height = (float(rect.get(name)) for name in ("x", "y", "width", "height"))
        found.append((x, -y - height, x + width, -y))
    return found


def texts(picture):
    return [text.text for text in ET.fromstring(picture).iterfind("{*}text")]


def stats_of(*steps):
    group = commpool.dry_run()
    for sizes in steps:
        for buffer in [group.acquire(size) for size in sizes]:
            buffer.release()
        group.mark_step()
    return group.stats()


def test_each_buffer_is_a_box_at_its_time_and_offset():
    stats = stats_of([MiB, 3 * MiB, 2 * MiB])
    drawn = boxes(svg(stats))
    left, bottom, _, _ = map(min, zip(*drawn, strict=True))
    _, _, right, top = map(max, zip(*drawn, strict=True))
    for entry, (x0, y0, x1, y1) in zip(stats.plan, drawn, strict=True):
        times = [(x - left) / (right - left) * 5 for x in (x0, x1)]
        offsets = [(y - bottom) / (top - bottom) * 6 * MiB for y in (y0, y1)]
        assert times == pytest.approx([entry.acquired_at, entry.released_at], abs=0.02)
        assert offsets == pytest.approx([entry.offset, entry.offset + entry.size], abs=MiB / 20)


def test_each_kind_of_step_has_a_panel_of_its_own():
    picture = svg(stats_of([MiB, MiB], [2 * MiB]))
    first, second, other = boxes(picture)
    assert other[3] < min(first[1], second[1])
    assert "acquires and releases in kind of step 2 of 2" in texts(picture)


def test_the_legend_stays_short_however_many_sizes_there_are():
    assert "92 of other sizes" in texts(svg(stats_of(range(MiB, 101 * MiB, MiB))))


def test_a_title_is_only_ever_text():
    title = "</text><b>R&D</b> \N{GREEK SMALL LETTER ALPHA}"
    assert texts(svg(stats_of([512]), title=title + "\0"))[0] == title + "\ufffd"


def test_a_group_with_no_plan_is_refused():
    with pytest.raises(ValueError, match="no plan"):
        svg(stats_of())


def test_a_trace_names_its_buffers():
    assert "32 \N{MULTIPLICATION SIGN} 832.0 MiB reduce-scatter input" in texts(
        svg(Trace.read(LLAMA))
    )


def test_the_command_draws_the_picture_in_the_docs(tmp_path):
    options = ["--title", "Llama-3-8B, one rank of 8", "-o", tmp_path / "plan.svg"]
    done = run(sys.executable, "-m", "commpool.picture", LLAMA, *options)
    assert (done.returncode, done.stderr) == (0, "")
    committed = REPO / "docs" / "images" / "llama3-8b-plan.svg"
    assert (tmp_path / "plan.svg").read_bytes() == committed.read_bytes()


def test_the_command_says_in_one_line_what_is_wrong(tmp_path):
    (tmp_path / "bad.csv").write_text("op,id,bytes\nalloc,0,many\n")
    for name, complaint in [("bad.csv", "bad.csv:2: bytes is 'many'"), ("none.csv", "No such")]:
        done = run(sys.executable, "-m", "commpool.picture", tmp_path / name)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert complaint in done.stderr
