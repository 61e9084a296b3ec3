"""Figures, their targets, and the Markdown tables that show them."""

import datetime
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from layout import answers

HEADER = ("Measure", "commpool", "Peer", "Peer's figure", "Ratio", "Target", "Result")


def _scaled(value, units, step):
    for unit in units:
        if abs(value) < 999.5 or unit == units[-1]:
            return f"{value:.3g} {unit}"
        value /= step


def seconds(value):
    return _scaled(value * 1e9, ("ns", "us", "ms", "s"), 1000)


def size(value):
    return _scaled(value, ("B", "KiB", "MiB", "GiB"), 1024)


@dataclass(frozen=True)
class Target:
    text: str
    holds: Callable[["Row"], bool]


def at_most(ratio):
    return Target(
        f"at most {ratio:.{2 if round(ratio, 2) == ratio else 3}f}x", lambda row: row.ratio <= ratio
    )


def faster(times):
    text = "at least as fast" if times == 1 else f"at least {times} times as fast"
    return Target(f"{text} ({1 / times:.3g}x)", lambda row: row.ratio * times <= 1)


@dataclass(frozen=True)
class Row:
    """A figure beside its peer's. Less is better for both."""

    measure: str
    show: Callable[[float], str]
    value: float
    peer: str = ""
    peer_value: float | None = None
    target: Target | None = None
    paired: tuple[float, float, float] | None = None
    """The ratio between the ends of its 95% interval, where the figures were taken in pairs."""

    @property
    def ratio(self):
        return self.paired[1] if self.paired else self.value / self.peer_value

    @property
    def missed(self):
        return self.target is not None and not self.target.holds(self)

    def cells(self):
        peer = ["", "", ""]
        if self.peer:
            interval = f" ({self.paired[0]:.3f} to {self.paired[2]:.3f})" if self.paired else ""
            peer = [self.peer, self.show(self.peer_value), f"{self.ratio:.3f}x{interval}"]
        verdict = ["", ""]
        if self.target:
            verdict = [self.target.text, "**missed**" if self.missed else "met"]
        return [self.measure, self.show(self.value), *peer, *verdict]


@dataclass(frozen=True)
class Table:
    header: tuple[str, ...]
    lines: list[list[str]]
    missed: int
    device: str = ""

    @classmethod
    def of(cls, rows, device=""):
        return cls(HEADER, [row.cells() for row in rows], sum(row.missed for row in rows), device)

    def markdown(self):
        lines = [self.header, ["---"] * len(self.header), *self.lines]
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        hardware = ", ".join(filter(None, [self.device, _machine()]))
        return f"{table}\n\n{datetime.date.today()}: {hardware}."


def record_table(title, rows):
    """For the GPU bundle's answers.json."""
    import torch

    table = Table.of(rows, torch.cuda.get_device_name())
    answers.record("tables", title, table.markdown().splitlines())


def _machine():
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Linux {platform.release()}, torch {importlib.metadata.version('torch')}"
    )


def splice(page, name, text):
    """Returns the page with `text` between the markers of benchmark `name`."""
    begin, end = f"<!-- bench {name} -->", f"<!-- end {name} -->"
    before, _, rest = page.partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"the page lacks the markers {begin} and {end}")
    return f"{before}{begin}\n{text}\n{end}{after}"
