import contextlib

import pytest

from harness import Daemon


@pytest.fixture
def start_daemon():
    """Starts daemons, with the arguments of `Daemon`, that are stopped when the test ends."""
    with contextlib.ExitStack() as daemons:
        yield lambda *flags, **options: daemons.enter_context(Daemon(*flags, **options))


@pytest.fixture
def daemon(start_daemon):
    """A daemon with the default flags."""
    return start_daemon()
