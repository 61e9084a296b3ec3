"""The benchmarks still run and fill their tables. Nothing here depends on how fast they are."""

import re
import subprocess
import sys
import textwrap

from harness import REPO

BENCH = REPO / "tests" / "bench"
PAGE = REPO / "docs" / "performance.md"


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


def test_the_benchmarks_that_use_no_clock_meet_their_targets_and_leave_the_docs_alone(tmp_path):
    """They count bytes and virtual time. The others run only in ./dev bench."""
    page, output = PAGE.read_text(), tmp_path / "page.md"
    expected = {"saving": 4, "captured": 1, "overlap": 6}
    printed = python(BENCH / "run.py", "--quick", "--only", *expected, "--output", output)

    written = sections(output.read_text())
    for name, rows in expected.items():
        assert written[name] in printed
        assert (written[name].count("| met |"), written[name].count("missed")) == (rows, 0)
    assert written["gpu"] == sections(page)["gpu"], "the page is not of tests/gpu/answers.json"
    assert PAGE.read_text() == page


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
