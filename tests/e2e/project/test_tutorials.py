"""Runs each tutorial's commands as they stand, with and without a GPU. Checks generated pages."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

import python_reference
import switch_picture
from harness import BUILD, SIM, run, simulate, wait_until
from tutorials import blocks, save_files


@pytest.fixture
def follow(request, tmp_path):
    """Returns what each of a page's blocks of commands prints."""
    machine = tmp_path / "machine"
    machine.mkdir()
    path = os.pathsep.join(
        [str(BUILD / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    env = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
    run_flags = "commpoolctl run"
    if request.param == "gpus":
        env |= simulate.driver_environment(machine) | simulate.torch_environment()
        run_flags += f" --device-nodes {SIM / 'dev'}"

    def follow(page, **settings):
        save_files(page, tmp_path)
        for block in blocks(page, "sh"):
            block = block.replace("commpoolctl run", run_flags)
            done = run("bash", "-ec", block, env=env | settings, cwd=tmp_path)
            assert done.returncode == 0, block + done.stdout + done.stderr
            yield done.stdout + done.stderr

    yield follow
    assert not simulate.violations(machine)


@pytest.mark.parametrize("follow", ["gpus"], indirect=True)  # tests/deploy runs it on the host.
def test_the_fsdp2_tutorial(follow):
    stock, ours, estimate = follow("tutorial-fsdp2.md")
    losses = re.findall(r"step \d: loss .*", stock)
    assert len(losses) == 5
    assert re.findall(r"step \d: loss .*", ours) == losses
    assert blocks("tutorial-fsdp2.md", "text")[0].strip() in ours
    assert estimate.strip() in blocks("tutorial-fsdp2.md", "text")[1]


@pytest.mark.parametrize("follow", ["gpus"], indirect=True)
def test_the_tutorial_of_two_jobs(follow):
    with tempfile.TemporaryDirectory(dir="/tmp") as own:  # Or it might meet another test's daemon.
        settings = {"COMMPOOL_SIM_GPU_BYTES": "250MiB", "COMMPOOL_DIR": own}
        alone, together = follow("tutorial-turns.md", **settings)
        wait_until(lambda: not Path(own, "control.sock").exists())
    assert re.findall("loss .*", together) == [alone.strip()] * 2
    assert "this job paused" in together


@pytest.mark.parametrize("follow", ["host", "gpus"], indirect=True)
def test_the_tutorial_of_a_trainer_and_an_engine(follow, tmp_path):
    (output,) = follow("tutorial-sharing.md", COMMPOOL_SIM_GPU_BYTES="250MiB")
    (shown,) = blocks("tutorial-sharing.md", "text")[:1]
    assert re.findall(r"(?m)^(?:trainer|engine): .*", output) == shown.splitlines()
    events = json.loads((tmp_path / "turns.json").read_text())["traceEvents"]
    assert sum(event["name"] == "resume" for event in events) >= 6


def test_the_python_reference_is_what_the_docstrings_say():
    assert python_reference.PAGE.read_text() == python_reference.text(), "run ./dev docs"


def test_the_picture_of_a_switch_is_drawn_from_a_history_like_todays():
    saved = json.loads(switch_picture.HISTORY.read_text())
    assert switch_picture.PICTURE.read_text() == switch_picture.draw(saved)
    assert (
        switch_picture.spans(switch_picture.record(8, 0)).keys()
        == switch_picture.spans(saved).keys()
    )
