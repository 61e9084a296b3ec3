"""GPU pools, on the simulated driver."""

import os

import pytest

from harness import SIM, GiB, MiB, refused, wait_until
from raw_session import Session


def gpus(daemon):
    return [pool["name"] for pool in daemon.pools()[1:]]


def test_each_gpu_has_a_pool_named_by_its_uuid(start_daemon):
    daemon = start_daemon(
        "--gpu-limit", "25%", sim=True, env={"COMMPOOL_SIM_GPU_BYTES": "8589934592"}
    )
    _, first, second = daemon.pools()
    assert first["name"].startswith("GPU-")
    assert first["name"] != second["name"]
    assert (first["limit_bytes"], first["granularity_bytes"]) == (2 * GiB, 2 * MiB)


def test_slab_is_exported_without_a_context_and_only_its_fd_is_kept(start_daemon, tmp_path):
    trace = tmp_path / "trace"
    daemon = start_daemon(sim=True, env={"COMMPOOL_SIM_TRACE": str(trace)})
    with Session(daemon.client_socket) as session:
        gpu = gpus(daemon)[1]
        session.open_gpu(gpu)
        slab = session.lease(3 * MiB, gpu)
        assert slab.size == daemon.pool(gpu)["leased_bytes"] == 4 * MiB
        assert daemon.slab_fds() == [os.readlink(f"/proc/self/fd/{slab.fd}")]
    wait_until(lambda: daemon.slab_fds() == [])
    calls = [line.split()[1] for line in trace.read_text().splitlines()]
    calls = [call for call in calls if not call.startswith("nvml")]
    assert calls[-3:] == ["cuMemCreate", "cuMemExportToShareableHandle", "cuMemRelease"]
    assert [call for call in calls if "Ctx" in call] == []


def test_lease_needs_a_read_write_fd_of_that_very_gpu(start_daemon, tmp_path):
    # With the order reversed, an ordinal is not a minor number.
    daemon = start_daemon(sim=True, env={"CUDA_VISIBLE_DEVICES": "1,0"})
    gpu, other_gpu = gpus(daemon)
    node = SIM / "dev" / "nvidia1"
    with Session(daemon.client_socket) as session:
        assert session.call(open_pool={"pool": gpu}).pool.device_node == str(node)
        for path, flags in [
            (SIM / "dev" / "nvidia0", os.O_RDWR),
            (tmp_path / "file", os.O_RDWR | os.O_CREAT),
            (node, os.O_RDONLY),
            (node, os.O_PATH | os.O_RDWR),
        ]:
            fd = os.open(path, flags)
            with refused("PERMISSION_DENIED", str(node)):
                session.call([fd], open_pool={"pool": gpu})
            os.close(fd)
        with refused("PERMISSION_DENIED", str(node)):
            session.lease(MiB, gpu)

        assert session.open_gpu(gpu).device_node == ""
        assert session.lease(MiB, gpu).size == 2 * MiB
        with refused("PERMISSION_DENIED"):
            session.lease(MiB, other_gpu)


def test_nobody_may_lease_on_a_gpu_whose_node_is_unknown(start_daemon):
    daemon = start_daemon(sim=True, env={"COMMPOOL_SIM_FAIL": "nvmlDeviceGetMinorNumber"})
    with Session(daemon.client_socket) as session:
        with refused("PERMISSION_DENIED", "NVML"):
            session.open_gpu(gpus(daemon)[0])
        assert session.lease(MiB).size == MiB


def test_nvml_is_asked_again_until_it_answers(start_daemon):
    failures = "nvmlDeviceGetMinorNumber:1,nvmlDeviceGetMinorNumber:3"
    daemon = start_daemon(sim=True, env={"COMMPOOL_SIM_FAIL": failures})
    with Session(daemon.client_socket) as session:
        with refused("PERMISSION_DENIED", "MIG"):
            session.open_gpu(gpus(daemon)[0])
        session.open_gpu(gpus(daemon)[0])


def test_a_daemon_whose_system_is_not_ready_exits_to_be_started_again(start_daemon):
    with pytest.raises(AssertionError, match=r"(?s)commpoold exited with 1.*cuInit"):
        start_daemon(sim=True, env={"COMMPOOL_SIM_FAIL": "cuInit:0:802"})


def test_granted_slab_is_deposited_once_and_held_until_its_release(start_daemon):
    daemon = start_daemon(sim=True)
    gpu = gpus(daemon)[0]
    with Session(daemon.client_socket) as session:
        session.open_gpu(gpu)
        made = session.lease(2 * MiB, gpu)  # Its fd stands for memory that this process created.
        session.call(release_slabs={"slabs": [{"lease_id": made.id}]})
        slab = session.lease(2 * MiB, gpu, origin="SLAB_ORIGIN_CLIENT")
        assert slab.fd is None
        wait_until(lambda: daemon.slab_fds() == [])

        session.call([made.fd], deposit_slab={"lease_id": slab.id})
        with refused("FAILED_PRECONDITION", "already has its slab"):
            session.call([made.fd], deposit_slab={"lease_id": slab.id})
        assert daemon.leases()[0]["origin"] == "SLAB_ORIGIN_CLIENT"
        wait_until(lambda: daemon.slab_fds() == [os.readlink(f"/proc/self/fd/{made.fd}")])

        session.release(slab)
        session.release(session.lease(2 * MiB, gpu, origin="SLAB_ORIGIN_CLIENT"))  # No deposit.
        wait_until(lambda: daemon.slab_fds() == [] and daemon.pool(gpu)["idle_bytes"] == 0)


def test_a_driver_that_is_out_of_memory_is_a_refusal_that_names_the_holders(start_daemon):
    # Error 2 is out of memory. A slab takes two calls, since the first asks for a fabric handle.
    daemon = start_daemon(sim=True, env={"COMMPOOL_SIM_FAIL": "cuMemCreate:3:2"})
    gpu = gpus(daemon)[0]
    with Session(daemon.client_socket) as session:
        session.open_gpu(gpu)
        session.lease(70 * MiB, gpu)
        with refused("OUT_OF_MEMORY", f"pid {os.getpid()}"):
            session.lease(20 * MiB, gpu)


@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemExportToShareableHandle"])
def test_driver_failure_is_reported_and_leaves_nothing(start_daemon, call):
    daemon = start_daemon(sim=True, env={"COMMPOOL_SIM_FAIL": f"{call}:1"})
    request = {"pool": gpus(daemon)[0], "size_bytes": MiB}
    before = daemon.pools()
    with refused("INTERNAL", call):
        daemon.grpcurl("AcquireLease", request)
    assert (daemon.pools(), daemon.slab_fds()) == (before, [])
    assert daemon.grpcurl("AcquireLease", request)["sizeBytes"] == str(2 * MiB)
