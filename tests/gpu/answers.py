"""answers.json: all that a run of the GPU bundle found, as sections of names and values.

A program adds a result by printing it, so what it had found survives a crash or a time-out.
"""

import json
import re
from pathlib import Path

# A real card's, which the simulated GPU is held to.
RECORDED = Path(__file__).with_name("answers.json")

# The answers in which the simulation may differ from a card, and why.
DIFFERENT_ON_PURPOSE = {
    "calls that wait for an unrelated kernel": "it runs no device code",
    "copy, unpin with that in flight, wait": "it refuses to unpin memory that queued work uses",
    "calls that wait for an unrelated copy": "an unpin that waited would hide a missing wait",
    "unmap what is not mapped": "it refuses that mistake",
    "a one-rank window over imported memory": "it refuses what fails among several ranks",
    "exported fds share an inode": "its memory is in memfds",
    "fstat gives an exported fd a size": "the same",
}

Answers = dict[str, dict[str, object]]

# In the order of the report: each section's title, and the unit of its numbers.
SECTIONS = {
    "machine": ("The machine", ""),
    "steps": ("Steps", ""),
    "checks": ("Checks", ""),
    "tables": ("Benchmarks", ""),
    "answers": ("What the driver and NCCL answered", ""),
    "attributes": ("Device attributes", ""),
    "speeds": ("Speeds", "GB/s"),
    "times": ("Times", "ms"),
    "calls": ("The driver's calls", "us"),
    "sizes": ("Sizes", "MiB"),
}
_UNITS = {"GB/s": 1e9, "ms": 1e-3, "us": 1e-6, "MiB": 1 << 20}


def record(section: str, name: str, value: object) -> None:
    print(f"result: {json.dumps([section, name, value])}", flush=True)


def add_results(answers: Answers, output: str) -> None:
    """Adds what `record`, or the probe's `Record`, has printed. A line must be whole."""
    for line in re.findall(r"(?m)^(?:\[\d+\] )?result: (\[.*\])\n", output):
        section, name, value = json.loads(line)
        answers.setdefault(section, {})[name] = value


def read(path: Path = RECORDED) -> Answers:
    return json.loads(path.read_text())


def write(answers: Answers, directory: Path) -> None:
    """Replaces answers.json and report.md, each in one step."""
    ordered = {section: answers[section] for section in SECTIONS if section in answers}
    texts = {"answers.json": json.dumps(ordered, indent=1) + "\n", "report.md": report(ordered)}
    for name, text in texts.items():
        (draft := directory / f"{name}.part").write_text(text)
        draft.replace(directory / name)


def differences(simulated: Answers, card: Answers) -> dict[str, tuple[object, object]]:
    """The two answers to each question on which they differ, unless that is on purpose."""
    ours, theirs = simulated["answers"], card["answers"]
    pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
    return {
        n: pair for n, pair in pairs.items() if pair[0] != pair[1] and n not in DIFFERENT_ON_PURPOSE
    }


def costs(card: Answers) -> str:
    """What a card measured, as a value for COMMPOOL_SIM_COSTS."""
    speeds, found = card["speeds"], {}
    for way, words, other in ("to_gpu", "to the GPU", "out"), ("to_host", "to the host", "in"):
        alone = found[f"{way}_speed"] = speeds[f"{words}, pinned"]
        busy = speeds[f"{words}, while another process copies {other}"]
        found[f"both_ways_{way}_share"] = busy / alone
        found[f"pageable_{way}_share"] = speeds[f"{words}, pageable"] / alone
    found["first_pin_speed"] = speeds["a first pin"]
    found["later_pin_speed"] = speeds["another process's pin of the same pages"]
    found["within_gpu_speed"] = speeds["within the GPU"]

    def median(call: str, mib: int) -> float:
        return card["calls"][f"{call}, {mib} MiB"]["median"]

    found["refused_create_seconds"] = median("create with a fabric handle", 256)
    for call in "create", "map", "set access", "unmap", "release":
        name, least = call.replace(" ", "_"), median(call, 2)
        found[f"{name}_seconds"] = least
        found[f"{name}_seconds_per_gib"] = max(median(call, 256) - least, 0) * 4
    return ",".join(f"{name}={value:g}" for name, value in found.items())


def _shown(value: object, unit: str) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {_shown(each, unit)}" for name, each in value.items())
    if isinstance(value, list):
        return ", ".join(value) or "none"
    return f"{value / _UNITS[unit]:,.2f} {unit}" if unit else str(value)


def report(answers: Answers) -> str:
    lines = ["# commpool GPU report", ""]
    if answers["machine"]["simulated"]:
        lines += ["**The driver and NCCL were SIMULATED. Nothing here is a GPU result.**", ""]
    for section, results in answers.items():
        title, unit = SECTIONS[section]
        lines += [f"## {title}", ""]
        for name, value in results.items():
            if section == "tables":
                lines += [f"### {name}", "", *value, ""]
            else:
                lines.append(f"- {name}: {_shown(value, unit)}")
        lines.append("")
    return "\n".join([*lines, "Every step's output is in log.txt.", ""])
