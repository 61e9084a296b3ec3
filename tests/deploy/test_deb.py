"""The .deb: what it holds, and its install, reinstall, removal and purge."""

import pytest

from harness import GiB, run
from node import USER, Client

CONFIG = "/etc/commpool/commpool.toml"


def test_lintian_finds_no_error(deb):
    # These are about whoever built it, which is root in CI.
    packager = "bogus-mail-host,bogus-mail-host-in-debian-changelog,root-in-contact"
    done = run("lintian", "--fail-on", "error", "--suppress-tags", packager, deb)
    assert done.returncode == 0, done.stdout


def test_installing_starts_the_service_and_brings_manuals_and_completions(node):
    assert (node.unit("ActiveState"), node.unit("UnitFileState")) == ("active", "enabled")
    assert node.pool()["leased_bytes"] == 0
    assert "commpoold" in node.sh("man commpoold")
    assert "commpoolctl" in node.sh("man commpoolctl")
    assert node.exists("/usr/share/bash-completion/completions/commpoolctl")
    assert node.exists("/usr/share/doc/commpool/docs/installing.md")


def test_reinstalling_restarts_the_daemon_under_a_client_and_keeps_the_config(node, deb, python):
    """dpkg takes it for an upgrade, but the program is the same: see test_upgrade.py."""
    node.sh(f"""dpkg-deb --raw-extract {deb} newer
                sed -i '/^Version:/s/$/+1/' newer/DEBIAN/control
                dpkg-deb -Znone --build newer""")
    node.write(CONFIG, 'host_limit = "1GiB"\n')
    client = Client(node, python)
    client.hold()
    client("out = session.create('weights', 4096, device='cpu', ttl=600)")
    client("memoryview(out)[0] = 7; out.publish()")
    before, pid = node.leases().keys(), node.unit("MainPID")

    node.sh("dpkg --install newer.deb")

    assert node.unit("MainPID") != pid
    assert node.sh(f"readlink /proc/{node.unit('MainPID')}/exe") == "/usr/bin/commpoold"
    assert node.pool()["limit_bytes"] == GiB
    assert node.leases().keys() == before
    client.carries_on()
    assert Client(node, python)("memoryview(session.open('weights', device='cpu'))[0]") == 7


def test_removal_keeps_the_config_and_a_purge_leaves_nothing(node, python):
    client = Client(node, python)
    client.hold()

    node.sh("dpkg --remove commpool")
    assert node.attempt("pgrep --exact commpoold").returncode == 1
    assert node.exists(CONFIG)
    assert client("bytes(memoryview(held)[:4]).decode()") == "mine"

    node.sh("dpkg --purge commpool")
    # The upper layers hold all that has changed since the node booted.
    changed = "/run /.layers/*/upper"
    assert node.sh(f"find {changed} -iname '*commpool*' ! -type c") == ""
    assert node.attempt("getent passwd commpool || getent group commpool").returncode != 0
    assert node.unit("LoadState") == "not-found"


@pytest.mark.parametrize(
    "build",
    [
        "cmake -G Ninja -S {source} -B . && cmake --build .",
        "cc -std=c99 -Werror {source}/steps.c -o steps $(pkg-config --cflags --libs commpool)",
    ],
    ids=["find_package", "pkg-config"],
)
def test_a_users_program_builds_against_it_and_runs(node, stage, build):
    node.sh(build.format(source=stage / "consumer"), USER)
    assert "libcommpool.so.0 => /lib/libcommpool.so.0" in node.sh("ldd steps", USER)
    assert node.sh("./steps", USER) == "2"
