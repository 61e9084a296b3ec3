import contextlib
import zlib

import pytest

import commpool
from forked import forking
from harness import Daemon, wait_until


@pytest.fixture
def start_daemon():
    """Starts daemons, with the arguments of `Daemon`, that are stopped when the test ends."""
    with contextlib.ExitStack() as daemons:
        yield lambda *flags, **options: daemons.enter_context(Daemon(*flags, **options))


@pytest.fixture
def daemon(start_daemon):
    """A daemon with the default flags."""
    return start_daemon()


@pytest.fixture
def start_gpus(start_daemon, request):
    """Starts a daemon whose ranks run on simulated GPUs. Keywords are environment variables.

    Each test has a seed of its own for the order in which streams run.
    """
    seed = zlib.crc32(request.node.name.encode()) % 1000 + 1

    def start(*flags, **env):
        env = {name: str(value) for name, value in ({"COMMPOOL_SIM_SEED": seed} | env).items()}
        return start_daemon(*flags, sim=True, env=env)

    return start


@pytest.fixture
def gpus(start_gpus):
    """Such a daemon, with the default flags."""
    return start_gpus()


@pytest.fixture
def session(daemon):
    with commpool.connect(daemon.dir) as session:
        yield session


@pytest.fixture
def fork(daemon, monkeypatch):
    """Starts a `Forked`. It and this process both find the daemon, and must leave no lease."""
    monkeypatch.setenv("COMMPOOL_DIR", str(daemon.dir))
    with forking(daemon) as fork:
        yield fork
        wait_until(lambda: not daemon.leases())
