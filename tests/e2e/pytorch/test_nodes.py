"""torchrun as two nodes on loopback, each with a daemon of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import torch.distributed as dist

from harness import REPO, wait_until

RANKS_ON_NODE = [2, 1]


@contextlib.contextmanager
def torchrun(daemon, ranks, port, folder, log):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={ranks}"),
        *("--max-restarts=1", "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-id=test"),
        *(f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-conf=is_host=0"),
        *(REPO / "tests/e2e/support/elastic_trainer.py", folder),
    ]
    path = filter(None, [str(REPO / "client/examples"), daemon.env.get("PYTHONPATH")])
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(path)}
    with log.open("w") as output:
        agent = subprocess.Popen(command, env=daemon.env | env, stdout=output, stderr=output)
    try:
        yield agent
    finally:
        agent.terminate()  # On which it stops its ranks.
        agent.wait(60)
        print(log.read_text())


def reports(folder, stage, agents):
    def all_in():
        assert [agent.poll() for agent in agents] == [None, None]
        return len(list(folder.glob(f"{stage}-*.json"))) == sum(RANKS_ON_NODE)

    wait_until(all_in, 130)
    return [json.loads(path.read_text()) for path in folder.glob(f"{stage}-*.json")]


def assert_each_daemon_has_only_its_own(daemons, ranks):
    for daemon, count in zip(daemons, RANKS_ON_NODE, strict=True):
        own = [rank for rank in ranks if rank["dir"] == str(daemon.dir)]
        assert [rank["local_ranks"] for rank in own] == [count] * count
        holders = [holder["pid"] for lease in daemon.leases() for holder in lease["holders"]]
        assert sorted(holders) == sorted(rank["pid"] for rank in own)


def test_two_nodes_resume_after_a_rank_is_killed_and_leak_nothing(start_daemon, tmp_path):
    daemons = [start_daemon(), start_daemon()]
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    rendezvous = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    with contextlib.ExitStack() as stack:
        agents = [
            stack.enter_context(
                torchrun(daemon, ranks, rendezvous.port, tmp_path, tmp_path / f"node{node}.log")
            )
            for node, (daemon, ranks) in enumerate(zip(daemons, RANKS_ON_NODE, strict=True))
        ]
        before = reports(tmp_path, "before", agents)
        assert_each_daemon_has_only_its_own(daemons, before)
        (victim,) = [rank["pid"] for rank in before if rank["victim"]]
        os.kill(victim, signal.SIGKILL)

        # A rank reports once it has finished with the losses and parameters of stock FSDP2.
        after = reports(tmp_path, "after", agents)
        assert not {rank["pid"] for rank in before} & {rank["pid"] for rank in after}
        assert all(rank["stale_keys"] and rank["steps"] == 3 for rank in after)
        assert_each_daemon_has_only_its_own(daemons, after)
        (tmp_path / "seen").touch()
        assert [agent.wait(60) for agent in agents] == [0, 0]
    for daemon in daemons:
        assert (daemon.pool()["leased_bytes"], daemon.leases()) == (0, [])
