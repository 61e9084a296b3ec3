"""Things that people type as they first try commpool."""

import json
import re
import urllib.request

import torch

import commpool
import commpool.torch
from harness import COMMPOOLCTL, MiB, run, wait_until


def test_host_and_cpu_are_one_pool_everywhere(start_daemon, tmp_path, monkeypatch):
    config = tmp_path / "commpool.toml"
    config.write_text('[[quota]]\ntenant = "uid:7"\npool = "cpu"\nlimit = "1MiB"\n')
    daemon = start_daemon("--config", config)
    monkeypatch.setenv("COMMPOOL_DIR", str(daemon.dir))
    daemon.grpcurl("SetQuota", {"pool": "cpu", "tenant": "uid:8", "limit_bytes": MiB})
    assert len(daemon.grpcurl("ListQuotas", {"pool": "cpu"})["quotas"]) == 2
    quotas = json.loads(run(COMMPOOLCTL, "quota", "--pool", "cpu", "--json").stdout)["quotas"]
    assert [quota["pool"] for quota in quotas] == ["host", "host"]

    with commpool.connect() as session, session.group("dp", "host").acquire("1KiB") as buffer:
        assert torch.from_dlpack(buffer).device.type == "cpu"
    commpool.torch.publish("policy", {"x": torch.ones(2)}, version=1, device="host")
    assert commpool.torch.fetch("policy", device="cpu")["x"].tolist() == [1, 1]
    commpool.torch.unpublish("policy", device="host")
    assert commpool.torch.Region("state", "host").empty(2).device.type == "cpu"
    assert (
        commpool.torch.estimate(torch.nn.Linear(2, 2), world_size=2, device="host").device == "cpu"
    )


def test_a_granularity_can_be_text():
    group = commpool.dry_run("4KiB")
    with group.acquire("1 KiB"):
        assert group.stats().reserved_bytes == 4096


def test_a_port_alone_listens_on_every_address(start_daemon, tmp_path):
    config = tmp_path / "commpool.toml"
    config.write_text('[metrics]\nlisten = ":0"\n')
    daemon = start_daemon("--config", config)
    port = wait_until(lambda: re.search(r"http://0\.0\.0\.0:(\d+)", daemon.log()))[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as page:
        assert b"commpool_ledger_up 1" in page.read()
