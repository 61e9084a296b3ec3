"""pip install, from the wheel and from a git URL, and training through what it installed."""

import json
import re
import shutil
import sys
import zipfile

import pytest

from harness import REPO, run
from node import UID, USER
from tutorials import save_files


def train(node, stage, venv):
    torchrun = f"{venv}/bin/torchrun --nproc-per-node 2 --master-addr 127.0.0.1"
    node.sh(f"GLOO_SOCKET_IFNAME=lo {torchrun} {stage}/train.py report.json", USER)
    report = json.loads(node.sh("cat report.json", USER))
    (package,) = venv.glob("lib/*/site-packages/commpool")
    assert report.pop("planned_acquires") > 0
    # Not the .deb's library either, which is on the loader's path.
    assert report == {
        "uid": UID,
        "package": f"{package}/__init__.py",
        "libraries": [f"{package}/libcommpool.so.0"],
    }


def test_the_wheel_serves_every_python_from_3_11_and_holds_its_licence(wheel, deb, python):
    version = run(python, "-c", "import commpool; print(commpool.__version__)").stdout.strip()
    assert wheel.name.startswith(f"commpool-{version}-cp311-abi3-manylinux_")
    assert deb.name.startswith(f"commpool_{version}_")
    with zipfile.ZipFile(wheel) as archive:
        info = f"commpool-{version}.dist-info"
        assert b"License-Expression: Apache-2.0" in archive.read(f"{info}/METADATA")
        assert archive.read(f"{info}/licenses/LICENSE") == (REPO / "LICENSE").read_bytes()
        assert {name.split("/")[0] for name in archive.namelist()} == {
            "commpool",
            "commpool.libs",
            "_commpool_auto",
            info,
        }
        assert {"commpool/py.typed", "commpool/libcommpool_turns.so"} <= set(archive.namelist())
        assert any(name.startswith("commpool/bin/licenses/libgrpc") for name in archive.namelist())


def train_unchanged(node, stage, venv):
    """The tutorial's script, on a machine that has nothing of commpool but this environment."""
    save_files("tutorial-fsdp2.md", stage / "tutorial")
    assert "commpool" not in (stage / "tutorial/train.py").read_text()
    prefix = f"cd {stage}/tutorial; PATH={venv}/bin:$PATH GLOO_SOCKET_IFNAME=lo"
    command = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 train.py"
    stock = node.sh(f"{prefix} {command}", USER)
    ours = node.sh(f"{prefix} commpoolctl run --auto -- {command} 2>&1", USER)
    assert re.findall(r"step \d.*", ours) == stock.splitlines() != []
    assert re.search(r"pool +default_pg\[2\] holds [1-9]", ours), ours
    assert node.sh(f"{prefix} commpoold --version", USER).startswith("commpoold ")


def test_the_wheel_alone_trains_an_unchanged_script_where_there_is_no_grpc(bare_node, stage, venv):
    bare_node.sh("rm /usr/lib/*/lib{grpc,gpr,protobuf,absl,spdlog,prometheus,tomlplusplus}*")
    train_unchanged(bare_node, stage, venv)


@pytest.mark.timeout(1500)  # It compiles the daemon.
def test_an_install_from_a_git_url_does_too_and_can_use_the_service(
    bare_node, deb, stage, pip_install
):
    venv = pip_install("from-git", f"git+{REPO.as_uri()}", timeout=1200)
    train_unchanged(bare_node, stage, venv)
    bare_node.sh(f"dpkg --install {deb}")
    train(bare_node, stage, venv)


def test_a_build_without_grpc_has_the_client_and_commands_that_say_what_is_missing(venv, tmp_path):
    build, hidden = tmp_path / "build", {"PKG_CONFIG_LIBDIR": "/nonexistent", "PATH": "/usr/bin"}
    options = ["-DCOMMPOOL_TESTS=OFF", f"-DPython_EXECUTABLE={sys.executable}"]
    configure = ["cmake", "-G", "Ninja", "-S", REPO, "-B", build, *options]
    assert "libgrpc++-dev" in run(*configure, env=hidden).stderr
    assert run(*configure, "-DCOMMPOOL_DAEMON=AUTO", env=hidden).returncode == 0
    targets = run("ninja", "-C", build, "-t", "targets", "all").stdout
    assert ("commpool_python:" in targets, "commpoold:" in targets) == (True, False)

    (package,) = venv.glob("lib/*/site-packages/commpool")
    shutil.copytree(package, tmp_path / "commpool", ignore=shutil.ignore_patterns("bin"))
    (tmp_path / "commpool/bin").mkdir()
    shutil.copy(build / "install/missing.txt", tmp_path / "commpool/bin")
    for command in "commpoold", "commpoolctl":
        done = run(venv / "bin" / command, env={"PYTHONPATH": str(tmp_path)})
        assert done.returncode == 1
        assert re.search(
            r"only the client library.*\n.*apt-get install.* libgrpc\+\+-dev", done.stderr
        )


def test_a_build_without_protobuf_c_says_what_to_install(tmp_path):
    nowhere = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_LIBRARY=ONLY"]
    done = run(
        "cmake", "-G", "Ninja", "-S", REPO, "-B", tmp_path, "-DCOMMPOOL_DAEMON=AUTO", *nowhere
    )
    assert done.returncode != 0
    assert "apt-get install protobuf-c-compiler libprotobuf-c-dev" in done.stderr
