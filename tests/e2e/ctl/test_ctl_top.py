"""commpoolctl top, in tmux."""

import os
import pty
import re
import signal
import subprocess
import unicodedata

import pytest

import commpool
from ctl import HOSTILE, LONG_WAIT, Terminal, claim, is_only_text
from harness import COMMPOOLCTL, MiB
from raw_session import Holder, Session, group


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--host-limit", "100M", "--lease-ttl", "10m", sim=True)


def top(daemon, **options):
    return Terminal(COMMPOOLCTL, "top", "--interval", "100ms", env=daemon.env, **options)


def width(text):
    return sum(2 if unicodedata.east_asian_width(c) == "W" else 1 for c in text)


def test_top_fits_pools_waiters_holders_and_leases_in_80_columns_and_follows_them(daemon):
    with Session(daemon.client_socket) as session, top(daemon) as terminal:
        terminal.wait_for(r"^host +\[ +\] +0B +100M +0% +open$", "0 waiting")
        slab = session.lease(50 * MiB, group=group("fsdp", job="llama", rank=3, size=8))
        session.register(slab)
        session.call(heartbeat={"groups": [{"group_id": 1, "rank": 3, "live_bytes": 20 * MiB}]})
        claim(session, 25 * MiB, job="engine")
        session.ask(40 * MiB, group=group(id=2, job="eval"), timeout_ms=LONG_WAIT)
        pid = os.getpid()
        screen = terminal.wait_for(
            r"^host +\[\|+=+ +\] +75.0M +100M +75% +open$",
            r"^GPU-51300001 \[ +\]",
            rf"^eval +{pid} +host +40.0M +room .*\n  \w",
            rf"^llama +fsdp +3/8 +{pid} +host +20.0M +50.0M +uid:",
            rf"^{slab.id} +host +50.0M +active +group +daemon +local +{pid} +fsdp$",
            r"^\d+ +host +25.0M +active +claim +- ",
        )
        bar = re.search(r"^host +\[(.*)\]", screen, re.MULTILINE)[1]
        assert bar.count("|") == pytest.approx(len(bar) / 2, abs=1)
        assert bar.count("=") == pytest.approx(len(bar) / 4, abs=1)
        assert "\x1b[32m|" in terminal.screen("-e")

        daemon.ctl("drain", "host", "--revoke")
        terminal.wait_for("75% +closed$", rf"^{slab.id} .* revoked ", "0 waiting")


def test_top_shows_the_live_bytes_that_a_real_client_reports(start_daemon):
    daemon = start_daemon("--lease-ttl", "1s")
    with commpool.connect(daemon.dir) as session, top(daemon) as terminal:
        trainer = session.group("dp", job="real")
        trainer.reserve(8 * MiB)
        with trainer.acquire(3 * MiB):
            terminal.wait_for(r"^real +dp .* 3.0M +8.0M ")
        terminal.wait_for(r"^real +dp .* 0B +8.0M ")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_top_marks_trouble_in_words_and_in_colour_unless_told_not_to(daemon, no_color):
    daemon.env["NO_COLOR"] = no_color
    with Session(daemon.client_socket) as peer, top(daemon) as terminal:
        peer.register(peer.lease(10 * MiB, group=group(rank=0, size=2)))
        with Holder(daemon.client_socket) as dying:
            dying.register(dying.lease(10 * MiB, group=group(rank=1, size=2)))
        peer.socket.close()
        terminal.wait_for(r"^host +\[\|+!+ ", " expired +group", " draining +group")
        colours = set(re.findall(r"\x1b\[(3[0-7])m\S*\d+ +host", terminal.screen("-e")))
    assert colours == (set() if no_color else {"31", "33"})


def test_top_counts_the_other_holders_of_a_buffer(daemon):
    with commpool.connect(daemon.dir) as session, Holder(daemon.client_socket) as reader:
        buffer = session.create("weights", MiB, device="cpu", ttl=600)
        buffer.publish()
        reader.send(open_buffer={"pool": "host", "name": b"weights"})
        reader.grant()
        with top(daemon) as terminal:
            terminal.wait_for(rf" buffer .* ({os.getpid()}|{reader.pid})\+1 +weights$")


def test_top_of_an_unknown_pool_gives_the_screen_back_and_says_so(daemon):
    with Terminal(COMMPOOLCTL, "top", "--pool", "x", env=daemon.env) as terminal:
        terminal.wait_for(r'\Acommpoolctl: no pool "x"', "^exit 3")


def test_top_scrolls_through_more_rows_than_fit_and_keeps_their_titles_in_sight(daemon):
    with Session(daemon.client_socket) as session, top(daemon) as terminal:
        ids = [session.lease(1).id for _ in range(100)]
        terminal.wait_for("lines 1-22 of 109", r"\A.*\nPOOL")
        terminal.press("Down", "Down", "Up")
        terminal.wait_for("lines 2-23 ", r"\A.*\nPOOL")
        terminal.press("Tab")
        terminal.wait_for(r"\A.*\nHOLDER")
        terminal.press("Tab", "NPage")
        terminal.wait_for("lines 30-51 ", rf"\A.*\nLEASE.*\n{ids[21]} ")
        terminal.press("End", "Down")
        terminal.wait_for("lines 88-109 ", rf"^{ids[-1]} .*\nq quit")
        session.call(release_slabs={"slabs": [{"lease_id": id} for id in ids[1:]]})
        terminal.wait_for(r"\A.*\nPOOL", "^q quit$")


def test_top_follows_a_resize_down_to_almost_nothing_and_back(daemon):
    with Session(daemon.client_socket) as session, top(daemon) as terminal:
        session.lease(MiB, group=group(job="j" * 60))
        terminal.wait_for("^j+… ")
        terminal.resize(160, 40)
        screen = terminal.wait_for("^j{60} ", r"^host .{150,}open$")
        assert screen.splitlines()[39] == "q quit"
        terminal.resize(12, 3)
        terminal.wait_for(r"\Acommpoold 0…\nPOOL.*\nq quit")
        terminal.resize(80, 24)
        terminal.wait_for("^j+… ", r"^host .{70,75}open$")


def test_top_keeps_hostile_and_wide_names_in_their_cells(daemon):
    with Session(daemon.client_socket) as session, top(daemon) as terminal:
        for id, name in enumerate([HOSTILE * 8, "训练" * 40, "plain"], start=1):
            session.lease(MiB, group=group(name, id=id, job=name))
        session.ask(100 * MiB, group=group(id=9, job=HOSTILE * 8), timeout_ms=LONG_WAIT)
        terminal.resize(80, 50)
        whole_rows = r"^HOLDER.* POOL .*\n(.* host .*\n){3}\n"  # Not a screen that is half drawn.
        screen = terminal.wait_for("1 waiting", whole_rows, r"\Acommpoold", r"\nq quit\n\Z")
    assert is_only_text(screen)
    titles, *holders = screen[screen.index("HOLDER") :].split("\n\n")[0].splitlines()
    assert [line[:4] for line in holders] == [r"a\n" + "\\", "训练训练", "plai"]
    assert {width(line[: line.index(" host ") + 1]) for line in holders} == {titles.index("POOL")}


def test_top_outlasts_its_daemon_and_finds_the_next(daemon, start_daemon):
    with top(daemon) as terminal:
        terminal.wait_for("^host .* 100M ")
        daemon.process.kill()
        assert "100M" not in terminal.wait_for("No answer", "no daemon is listening", "^q quit")
        start_daemon("--host-limit", "200M", dir=daemon.dir)
        terminal.wait_for("^host .* 200M ")


@pytest.mark.parametrize("key", ["q", "C-c"])
def test_top_quits_and_gives_the_screen_back_even_while_the_daemon_is_silent(daemon, key):
    with top(daemon) as terminal:
        terminal.wait_for("^host ")
        daemon.process.send_signal(signal.SIGSTOP)
        if key == "q":
            terminal.wait_for("did not answer")
        terminal.press(key)
        assert terminal.wait_for("exit").strip() == "exit 0"


def test_top_ends_when_its_terminal_goes_without_a_signal(daemon):
    ours, theirs = pty.openpty()
    env = daemon.env | {"TERM": "xterm"}
    with subprocess.Popen([COMMPOOLCTL, "top"], stdin=theirs, stdout=theirs, env=env) as process:
        try:
            os.close(theirs)
            os.read(ours, 1)
            os.close(ours)
            assert process.wait(20) in (0, 1)
        finally:
            process.kill()


@pytest.mark.parametrize("term", ["dumb", "no-such-terminal"])
def test_top_prints_once_on_a_terminal_that_cannot_do_more(daemon, term):
    with Terminal(
        "env", f"TERM={term}", COMMPOOLCTL, "top", env=daemon.env, columns=120
    ) as terminal:
        terminal.wait_for(r"^host +\[ +\]", "^exit 0")


def test_top_prints_once_without_a_terminal(daemon):
    text = daemon.ctl("top", "--pool", "host")
    assert is_only_text(text)
    assert [line.split()[0] for line in text.splitlines()] == ["commpoold", "POOL", "host"]
