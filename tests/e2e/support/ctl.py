"""What the tests of commpoolctl share."""

import json
import re
import shlex
import subprocess
import tempfile
import unicodedata
from pathlib import Path

from harness import COMMPOOLCTL, run, wait_until

# A line break, a screen wipe, quotes, a C1 escape, a direction override, a format and a command.
HOSTILE = "a\n\x1b[2J\"'\\\x9b\u202e%n$(id)\x7f"
HOSTILE_SHOWN = r"""a\n\x1b[2J"'\\u009b\u202e%n$(id)\x7f"""

LONG_WAIT = 600_000


def ctl(daemon, *words, **options):
    """Runs commpoolctl, which may fail."""
    return run(COMMPOOLCTL, "--dir", daemon.dir, *words, **options)


def ask(daemon, *words):
    return json.loads(daemon.ctl(*words, "--json"))


def cells(line):
    """Of a table whose columns are two spaces apart."""
    return re.split(r"  +", line.strip())


def is_only_text(output):
    return all(c == "\n" or unicodedata.category(c) not in ("Cc", "Cf") for c in output)


def claim(session, size, job="", pool="host"):
    """Returns the lease's id."""
    request = {"pool": pool, "size_bytes": size, "group": {"job": job.encode()}}
    return session.call(claim_room=request).grant.lease_id


def wait_for_waiters(daemon, count):
    wait_until(lambda: len(daemon.waiters()) == count)


def help_of(*command):
    done = run(*command, "--help")
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def options_in(help):
    return set(re.findall(r"^  (?:-\w,)?(--[\w-]+)", help, re.MULTILINE))


def defaults_in(help):
    """By option. There must be some, so that a change in the help's format cannot go unseen."""
    defaults = dict(re.findall(r"^  (--[\w-]+) \S*=(\S+)", help, re.MULTILINE))
    assert defaults, help
    return defaults


def every_help(*path):
    """The --help of commpoolctl and of all its commands, by their words."""
    helps = {path: help_of(COMMPOOLCTL, *path)}
    listed = helps[path].partition("Subcommands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\w+)", listed, re.MULTILINE):
        helps |= every_help(*path, name)
    return helps


class Terminal:
    """A command in a tmux server of its own, which shows "exit N" when the command has ended."""

    def __init__(self, *command, env, columns=80, rows=24):
        self._scratch = tempfile.TemporaryDirectory(prefix="commpool-", dir="/tmp")
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", Path(self._scratch.name) / "tmux"]
        script = f'trap : INT; {shlex.join(map(str, command))}; echo "exit $?"; read _'
        size = ["-x", columns, "-y", rows]
        # These two would overrule the terminal's own size.
        env = {k: v for k, v in env.items() if k not in ("COLUMNS", "LINES")}
        env["LC_ALL"] = "C.UTF-8"
        self.tmux("new-session", "-d", *size, "sh", "-c", script, env=env, stdin=subprocess.DEVNULL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._scratch:
            self.tmux("kill-server")

    def tmux(self, *words, **options):
        done = run(*self._tmux, *words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def type(self, text):
        self.tmux("send-keys", "-l", "--", text)

    def resize(self, columns, rows):
        self.tmux("resize-window", "-x", columns, "-y", rows)

    def screen(self, *flags):
        return self.tmux("capture-pane", "-p", *flags)

    def wait_for(self, *patterns):
        """Returns the first screen on which each regular expression is found."""
        screens = []

        def shown():
            screens[:] = [self.screen()]
            return all(re.search(pattern, screens[0], re.MULTILINE) for pattern in patterns)

        try:
            wait_until(shown, timeout=30)
        except AssertionError:
            raise AssertionError(f"never saw {patterns}:\n{screens[0]}") from None
        return screens[0]
