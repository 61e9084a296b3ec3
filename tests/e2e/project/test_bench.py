"""The benchmarks still run and fill their tables. Nothing here depends on how fast they are."""

import re
import subprocess
import sys
import textwrap

from harness import REPO

BENCH = REPO / "tests" / "bench"
PAGE = REPO / "docs" / "performance.md"
TRACES = REPO / "tests" / "traces"


def python(*arguments, env=None):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(source, env=None):
    """Runs code that imports the benchmarks' modules."""
    prelude = f"import sys; sys.path.insert(0, {str(BENCH)!r})\n"
    return python("-c", prelude + textwrap.dedent(source), env=env)


def sections(page):
    return dict(re.findall(r"<!-- bench (\w+) -->\n(.*?)<!-- end \1 -->", page, re.DOTALL))


def rows(text):
    return [line for line in text.splitlines() if line.startswith("|")][2:]


def test_a_quick_run_yields_every_row_and_leaves_the_docs_alone(tmp_path):
    page = PAGE.read_text()
    expected = {
        "reserved": len(list(TRACES.glob("*.csv"))),
        "captured": 1,
        "overlap": 6,
        "packing": 2,
        "planning": 4,
        "acquire": 2,
        "empty": 1,
        "step": 2,
        "lease": 4,
        "warm": 3,
        "grant": 1,
        "handoff": 6,
        "weights": 7,
        "switch": 7,
        "reliability": 7,
    }
    output = tmp_path / "page.md"
    printed = python(BENCH / "run.py", "--quick", "--only", *expected, "--output", output)

    written = sections(output.read_text())
    assert {name: len(rows(written[name])) for name in expected} == expected
    for name in expected:
        assert written[name] in printed
        assert name == "packing" or re.search(r"\| (met|\*\*missed\*\*)", written[name])
    # No clock is in these: they are counted in bytes and in virtual time.
    assert "missed" not in written["captured"] + written["overlap"]
    assert written.keys() - expected.keys() == {"engine", "gpu"}
    assert written["gpu"] == sections(page)["gpu"]
    assert PAGE.read_text() == page


def test_a_result_follows_from_the_figures():
    printed = script("""
        from table import Row, at_most, faster, seconds
        for value, target in (2, at_most(2)), (2.1, at_most(2)), (0.25, faster(4)), (1, faster(4)):
            print(Row("it", seconds, value, "peer", 1, target).cells()[-1])
    """)
    assert printed.split() == ["met", "**missed**", "met", "**missed**"]


def test_the_idle_row_sees_a_slab_that_a_simulated_daemon_keeps(start_daemon):
    source = """
        import commpool, idle, layout, os
        machine = {"COMMPOOL_SIM_MACHINE": os.environ["COMMPOOL_SIM_MACHINE"]}
        for published in False, True:
            with layout.Daemon(sim=True, env=machine) as daemon:
                with commpool.connect(daemon.dir) as session:
                    buffer = session.create("kept", 4 << 20, "cuda:0")
                    if published:
                        buffer.publish()
                        daemon.leases = list  # So that the row takes it for idle.
                print(idle.idle_row(daemon).value)
    """
    assert script(source, env=start_daemon(sim=True).env).split() == ["0", str(4 << 20)]
