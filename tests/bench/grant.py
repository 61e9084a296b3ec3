"""How soon room that one process releases reaches another that is waiting for it."""

from layout import Daemon
from programs import _one_core, _times
from table import Row, Table, at_most, seconds


def grant(quick):
    with _one_core(), Daemon("--host-limit", "2MiB") as daemon:
        times = _times("grant_bench", daemon.dir, turns=1 if quick else 300)
    measure, peer = "From a release to a waiter's grant", "a lease call with no wait"
    return Table.of([Row(measure, seconds, times["grant"], peer, times["no_wait"], at_most(3))])
