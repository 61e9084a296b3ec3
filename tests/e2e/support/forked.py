"""Runs a function in a process of its own, forked from the server of ranks.py."""

import contextlib
import os
import signal
import traceback

from ranks import context, settings_for

PATIENCE = 120


def _main(pipe, settings, function, arguments, options):
    os.environ.update(settings)
    try:
        pipe.send((function(*arguments, **options), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


class Forked:
    def __init__(self, daemon, function, *arguments, **options):
        self._pipe, theirs = context().Pipe()
        self._process = context().Process(
            target=_main, args=(theirs, settings_for(daemon), function, arguments, options)
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def result(self):
        """Waits for what the function returned, or fails with its traceback."""
        assert self._pipe.poll(PATIENCE), "the process is still running"
        result, failure = self._pipe.recv()
        assert not failure, failure
        return result

    def was_killed(self):
        self._process.join(PATIENCE)
        return self._process.exitcode == -signal.SIGKILL

    def kill(self):
        self._process.kill()
        self._process.join()


@contextlib.contextmanager
def forking(daemon):
    """Gives a function that starts a `Forked`. None outlives the block."""
    with contextlib.ExitStack() as processes:

        def fork(function, *arguments, **options):
            forked = Forked(daemon, function, *arguments, **options)
            processes.callback(forked.kill)
            return forked

        yield fork


def die():
    os.kill(os.getpid(), signal.SIGKILL)
