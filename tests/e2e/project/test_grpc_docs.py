"""Runs every grpcurl command in README.md, docs/ and the man pages against a real daemon."""

import os
import re
import shlex
import signal
import subprocess

import pytest

from harness import REPO, find_grpcurl, run, wait_until

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]
PAGES += sorted((REPO / "daemon" / "man").iterdir())
COMMAND = re.compile(r"\bgrpcurl +(-|unix:|\$)")


def scripts_in(text):
    """Of each block or span of code, the lines that run grpcurl or set a variable."""
    text = text.replace("\\-", "-").replace("\\\n", " ")
    code = r"^ *```\w*\n(.*?)^ *```|^\.EX\n(.*?)^\.EE|`([^`]+)`"
    for block, example, span in re.findall(code, text, re.MULTILINE | re.DOTALL):
        lines = (block + example + span.replace("\n", " ")).splitlines()
        lines = [line.strip().removeprefix("$ ") for line in lines]
        if any(map(COMMAND.search, lines)):
            yield [line for line in lines if COMMAND.search(line) or re.match(r"\w+=\S+$", line)]


SCRIPTS = {
    f"{page.name}-{number}": script
    for page in PAGES
    for number, script in enumerate(scripts_in(page.read_text()), start=1)
}


def shell(daemon, lines):
    """Runs `lines` with this daemon in place of the usual one. They can reach no other."""
    grpcurl = shlex.quote(find_grpcurl())
    prelude = [
        f'grpcurl() {{ [[ " $* " == *" {daemon.address} "* ]] && {grpcurl} "$@"; }}',
        'sudo() { "$@"; }',
    ]
    script = "\n".join([*prelude, *lines]).replace("/run/commpool", str(daemon.dir))
    return ["bash", "-euo", "pipefail", "-c", script]


def test_no_command_escapes_the_search():
    written = sum(len(COMMAND.findall(page.read_text().replace("\\-", "-"))) for page in PAGES)
    found = sum(len(COMMAND.findall(line)) for lines in SCRIPTS.values() for line in lines)
    assert found == written > 0


@pytest.mark.parametrize("name", SCRIPTS)
def test_documented_grpcurl_commands_work(daemon, tmp_path, name):
    lines = SCRIPTS[name]
    streams = [line for line in lines if "/WatchEvents" in line]
    done = run(*shell(daemon, [line for line in lines if line not in streams]), env=daemon.env)
    assert done.returncode == 0, done.stderr

    def sees_a_new_lease():
        daemon.grpcurl("AcquireLease", {"pool": "host", "size_bytes": 1})
        return "EVENT_CAUSE_GRANTED" in events.read_text()

    events = tmp_path / "events"
    settings = [line for line in lines if not COMMAND.search(line)]
    for stream in streams:
        command = shell(daemon, [*settings, stream])
        with (
            events.open("w") as file,
            subprocess.Popen(command, env=daemon.env, stdout=file, start_new_session=True) as watch,
        ):
            try:
                wait_until(sees_a_new_lease)
            finally:
                os.killpg(watch.pid, signal.SIGKILL)


@pytest.mark.parametrize("ending", ["Allocator/ListNothing", "Allocator/GetLease"])
def test_wrong_command_in_a_page_would_fail(daemon, ending):
    page = f"Try `grpcurl -plaintext\nunix:///run/commpool/control.sock commpool.v1.{ending}`."
    [lines] = scripts_in(page)
    done = run(*shell(daemon, lines))
    assert done.returncode != 0
    assert "ListNothing" in done.stderr or "id is required" in done.stderr
