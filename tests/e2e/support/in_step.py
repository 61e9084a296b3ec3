"""Makes sure that jobs overlap, however unevenly a busy machine runs them."""

import os
import time
from pathlib import Path

END = 1000


def settings(folder, processes):
    folder.mkdir()
    return {"IN_STEP_FOLDER": str(folder), "IN_STEP_PROCESSES": str(processes)}


def meet(point):
    """Waits until every process has come this far. Without the settings it does nothing."""
    if "IN_STEP_FOLDER" not in os.environ:
        return
    folder = Path(os.environ["IN_STEP_FOLDER"])
    (folder / f"{os.getpid()}-{point}").touch()
    while True:
        marks = [name.split("-") for name in os.listdir(folder)]
        there = {pid for pid, reached in marks if int(reached) >= point}
        if len(there) == int(os.environ["IN_STEP_PROCESSES"]):
            return
        time.sleep(0.02)
