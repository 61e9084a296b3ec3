"""A record under DIR that is torn, damaged, deleted or unwritable."""

import resource

import pytest

import commpool
from client_process import Client
from harness import MiB, refused, stopped, wait_until


def tear(record, _):
    record.write_bytes(record.read_bytes()[:-5])


def flip_a_bit(record, offset):
    contents = bytearray(record.read_bytes())
    contents[offset + 12] ^= 1
    record.write_bytes(contents)


# How, and how much the record still knows of the first holder's 1 MiB and the second's 2 MiB.
SPOILERS = {
    "torn": (tear, MiB),
    "damaged": (flip_a_bit, MiB),
    "padded with zeros": (lambda path, _: path.write_bytes(path.read_bytes() + bytes(99)), 3 * MiB),
    "overwritten": (lambda path, _: path.write_text("not a record\n"), 0),
    "emptied": (lambda path, _: path.write_bytes(b""), 0),
    "deleted": (lambda path, _: path.unlink(), 0),
}


@pytest.mark.parametrize("how", SPOILERS)
def test_what_the_record_has_lost_is_counted_again_once_its_holder_reconnects(daemon, how):
    spoil, remembered = SPOILERS[how]
    record = daemon.dir / "record"
    with Client(daemon) as first, Client(daemon) as second:
        first.hold(MiB)
        second_begins = record.stat().st_size
        second.hold(2 * MiB)
        with stopped(first.pid), stopped(second.pid):
            with daemon.away():
                spoil(record, second_begins)
            assert daemon.pool()["leased_bytes"] == remembered
        wait_until(lambda: daemon.pool()["leased_bytes"] == 3 * MiB)
        if how not in ("emptied", "deleted"):
            wait_until(lambda: "cut short or damaged" in daemon.log())

        with stopped(first.pid), stopped(second.pid):
            daemon.restart()
            assert daemon.pool()["leased_bytes"] == 3 * MiB
        assert first.held() == second.held() == "kept"
        second("buffer.release(); del buffer")
        first.kill()
        wait_until(lambda: daemon.leases() == [])


def test_id_that_is_given_out_again_is_not_mistaken_for_the_old_lease(daemon):
    with Client(daemon) as holder:
        holder(f"old = session.claim({MiB})")
        (old,) = daemon.states()
        with stopped(holder.pid):
            with daemon.away():
                (daemon.dir / "record").unlink()
            newcomer = commpool.connect(daemon.dir)
            newcomer.claim(2 * MiB)
            assert list(daemon.states()) == [old]
            daemon.grpcurl("RevokeLease", {"id": old})
        with newcomer:
            wait_until(lambda: daemon.pool()["leased_bytes"] == 3 * MiB)
            assert not holder("old.revoked")
            holder("old.release()")
            wait_until(lambda: daemon.states() == {old: "REVOKED"})


def test_lost_lease_whose_room_has_been_given_away_is_counted_once_there_is_room(start_daemon):
    daemon = start_daemon("--host-limit", "1M", "--lease-ttl", "1s")
    with Client(daemon) as holder:
        holder.hold(MiB)
        with stopped(holder.pid):
            with daemon.away():
                (daemon.dir / "record").unlink()
            newcomer = commpool.connect(daemon.dir)
            newcomer.claim(MiB)
        with newcomer, refused("OutOfMemory"):
            holder("session.claim(1)")
        wait_until(lambda: [each["holders"] for each in daemon.leases()] == [[{"pid": holder.pid}]])
        assert holder.held() == "kept"


def test_draft_that_the_record_has_lost_cannot_be_published(daemon):
    with commpool.connect(daemon.dir) as session, session.create("weights", MiB) as draft:
        with daemon.away():
            (daemon.dir / "record").unlink()
        with pytest.raises(commpool.Unavailable, match="without its record"):
            draft.publish()
        session.create("weights", MiB).publish()


def test_nothing_is_granted_while_the_record_cannot_be_written(daemon):
    daemon.end()
    daemon.start(prefix=["sh", "-c", "trap '' XFSZ; exec \"$@\"", "sh"])
    unlimited = resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE)
    with commpool.connect(daemon.dir) as session:
        _, spare = session.claim(MiB), session.claim(2 * MiB)
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (1, unlimited[1]))
        for _ in range(2):
            with pytest.raises(commpool.Error, match="cannot record the lease"):
                session.claim(4 * MiB)
        spare.release()
        assert daemon.pool()["leased_bytes"] == MiB

        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, unlimited)
        session.claim(8 * MiB)
        daemon.restart()
        assert daemon.pool()["leased_bytes"] == 9 * MiB


def test_daemon_that_cannot_write_the_record_does_not_start_and_leaves_it_whole(daemon):
    with Client(daemon) as holder:
        holder.hold(MiB)
        with stopped(holder.pid):
            with daemon.away():
                (daemon.dir / "record.new").mkdir()
                with pytest.raises(AssertionError, match=r"(?s)exited with 1.*record\.new"):
                    daemon.start()
                (daemon.dir / "record.new").rmdir()
            assert daemon.pool()["leased_bytes"] == MiB


def test_record_of_a_later_version_is_refused_and_left_alone(daemon):
    record = daemon.dir / "record"
    with daemon.away():
        record.write_text("commpool record 999\nanything")
        with pytest.raises(AssertionError, match=r"(?s)exited with 1.*format version 999"):
            daemon.start()
        assert record.read_text() == "commpool record 999\nanything"
        record.unlink()
