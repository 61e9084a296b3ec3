"""pip install, from the wheel and from a git URL, and training through what it installed."""

import json
import zipfile

from harness import REPO, run
from node import UID, USER


def train(node, stage, venv, launcher=""):
    torchrun = f"{venv}/bin/torchrun --nproc-per-node 2 --master-addr 127.0.0.1"
    node.sh(f"GLOO_SOCKET_IFNAME=lo {launcher} {torchrun} {stage}/train.py report.json", USER)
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
        assert {name.split("/")[0] for name in archive.namelist()} == {"commpool", info}
        assert "commpool/py.typed" in archive.namelist()


def test_a_user_trains_with_the_wheel_and_a_private_daemon_without_root(node, stage, venv):
    node.sh("systemctl stop commpoold")
    train(node, stage, venv, "commpoolctl run --")


def test_an_install_from_a_git_url_trains_through_the_service(node, stage, pip_install):
    train(node, stage, pip_install("from-git", f"git+{REPO.as_uri()}"))


def test_a_build_without_protobuf_c_says_what_to_install(tmp_path):
    nowhere = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_LIBRARY=ONLY"]
    done = run("cmake", "-G", "Ninja", "-S", REPO, "-B", tmp_path, *nowhere)
    assert done.returncode != 0
    assert "apt-get install protobuf-c-compiler libprotobuf-c-dev" in done.stderr
