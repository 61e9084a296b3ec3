"""Draws a plan as SVG: each buffer is a box, with its life across and its place in the slab up.

Path("plan.svg").write_text(commpool.picture.svg(pool.stats()), encoding="utf-8")
python -m commpool.picture TRACE.csv -o plan.svg
"""

from __future__ import annotations

import argparse
import collections
import itertools
import re
import sys
import xml.etree.ElementTree as ET
from collections.abc import Iterator, Sequence
from pathlib import Path

import commpool
from commpool._stats import PlanEntry, Stats, format_bytes
from commpool.trace import Trace

__all__ = ["svg"]

_WIDTH, _LEFT, _RIGHT = 920, 92, 28
_HEADING, _PLOT, _AXIS, _LEGEND_ROW = 84, 250, 56, 22
_LEGEND_COLUMNS = 2
_ALIGNMENT = 512

_ROLES = {"ag_out": "all-gather output", "rs_in": "reduce-scatter input"}
_COLOURS = ("#3b82d6", "#ee8a2c", "#2fa98c", "#d9566f", "#8f6fd6", "#c2a92b", "#4db8dc", "#a9744f")
_OTHERS = "#8b949e"

# The card has a background of its own, since a page's theme need not be the browser's.
_STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif }
text { fill: #57606a }
.title { font-size: 18px; font-weight: 600; fill: #1f2328 }
.card { fill: #ffffff; stroke: #d0d7de }
.grid { stroke: #e4e8ec }
.axis { stroke: #8b949e }
@media (prefers-color-scheme: dark) {
  text { fill: #9ea7b3 }
  .title { fill: #e6edf3 }
  .card { fill: #0d1117; stroke: #30363d }
  .grid { stroke: #262c36 }
}
"""


def svg(source: Stats | Trace, *, title: str = "Plan") -> str:
    """Return a standalone picture of a pool's or group's plan, or of the plan for a trace.

    Each kind of step gets a panel. Raises ValueError if there is no plan yet.
    """
    roles: dict[tuple[int, int], str] = {}
    if isinstance(source, Trace):
        roles = _roles(source)
        group = commpool.dry_run()
        source.replay(group)
        source = group.stats()
    if not source.plan:
        raise ValueError("there is no plan to draw: one is made at the end of a step with buffers")

    def label(entry: PlanEntry) -> str:
        role = roles.get((entry.acquired_at, entry.size))
        return format_bytes(entry.size) + (f" {role}" if role else "")

    counts = collections.Counter(map(label, source.plan))
    colours = {name: c for (name, _), c in zip(counts.most_common(), _COLOURS, strict=False)}
    legend = [(f"{counts[name]} \N{MULTIPLICATION SIGN} {name}", c) for name, c in colours.items()]
    if others := counts.total() - sum(counts[name] for name in colours):
        legend.append((f"{others} of other sizes", _OTHERS))

    kinds = [list(kind) for _, kind in itertools.groupby(source.plan, lambda entry: entry.kind)]
    legend_top = _HEADING + len(kinds) * (_PLOT + _AXIS) + 10
    height = legend_top + -(-len(legend) // _LEGEND_COLUMNS) * _LEGEND_ROW + 4
    root = ET.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    root.attrib |= {
        "width": f"{_WIDTH}",
        "height": f"{height}",
        "viewBox": f"0 0 {_WIDTH} {height}",
    }
    _add(root, "title", title)
    _add(root, "style", _STYLE)
    _add(root, "rect", class_="card", x=0.5, y=0.5, width=_WIDTH - 1, height=height - 1, rx=8)
    _add(root, "text", title, class_="title", x=24, y=36)
    _add(root, "text", _summary(source), x=24, y=58)

    for number, entries in enumerate(kinds):
        panel = _Panel(root, _HEADING + number * (_PLOT + _AXIS), entries, source.planned_bytes)
        step = "the step" if len(kinds) == 1 else f"kind of step {number + 1} of {len(kinds)}"
        panel.draw_axes(f"acquires and releases in {step}")
        for entry in entries:
            panel.draw_buffer(entry, colours.get(label(entry), _OTHERS), label(entry))
    for number, (text, colour) in enumerate(legend):
        row, column = divmod(number, _LEGEND_COLUMNS)
        x = _LEFT + column * (_WIDTH - _LEFT) // _LEGEND_COLUMNS
        y = legend_top + row * _LEGEND_ROW
        _add(root, "rect", x=x, y=y - 10, width=11, height=11, rx=2, fill=colour)
        _add(root, "text", text, x=x + 17, y=y)
    ET.indent(root, space="")
    return ET.tostring(root, encoding="unicode") + "\n"


def _roles(trace: Trace) -> dict[tuple[int, int], str]:
    """What each buffer is for, by the time and size that a plan knows it by."""
    roles = {}
    own: set[int] = set()  # A step's time does not count releases from earlier steps.
    time = 0
    for event in trace.pooled():
        if event.op == "step":
            own, time = set(), 0
        elif event.op == "alloc" and event.bytes:
            roles[time, -(-event.bytes // _ALIGNMENT) * _ALIGNMENT] = _ROLES.get(event.kind, "")
            own.add(event.id)
            time += 1
        elif event.id in own and event.bytes:
            time += 1
    return roles


def _summary(stats: Stats) -> str:
    changes = sorted(
        (entry.kind, time, change)
        for entry in stats.plan
        for time, change in ((entry.acquired_at, entry.size), (entry.released_at, -entry.size))
    )
    peak = max(itertools.accumulate(change for _, _, change in changes))
    buffers = f"{len(stats.plan)} buffer{'' if len(stats.plan) == 1 else 's'}"
    return (
        f"{buffers} in {format_bytes(stats.planned_bytes)}: {stats.planned_bytes / peak:.2f} times "
        f"the {format_bytes(peak)} that are live at the peak"
    )


class _Panel:
    """The plot of one kind of step."""

    def __init__(
        self, root: ET.Element, top: int, entries: Sequence[PlanEntry], extent: int
    ) -> None:
        self._root = root
        self._bottom = top + _PLOT
        self._duration = max(entry.released_at for entry in entries)
        self._extent = extent

    def _x(self, time: int) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * time / self._duration

    def _y(self, offset: int) -> float:
        return self._bottom - _PLOT * offset / self._extent

    def draw_axes(self, caption: str) -> None:
        root, left, right, bottom = self._root, _LEFT, _WIDTH - _RIGHT, self._bottom
        stride = 1 << (self._extent // 6).bit_length()
        # The last round offset gives way if its label would touch that of the top.
        for offset in [*range(0, self._extent * 14 // 15, stride), self._extent]:
            y = self._y(offset)
            _add(root, "line", class_="grid", x1=left, x2=right, y1=y, y2=y)
            text = format_bytes(offset).replace(".0 ", " ") if offset else "0"
            _add(root, "text", text, x=left - 8, y=y + 4, text_anchor="end")
        turn = f"translate(20 {bottom - _PLOT // 2}) rotate(-90)"
        _add(root, "text", "offset", transform=turn, text_anchor="middle")

        _add(root, "line", class_="axis", x1=left, x2=right, y1=bottom + 0.5, y2=bottom + 0.5)
        stride = next(stride for stride in _round_numbers() if self._duration <= 10 * stride)
        for time in range(0, self._duration + 1, stride):
            x = self._x(time)
            _add(root, "line", class_="axis", x1=x, x2=x, y1=bottom, y2=bottom + 5)
            _add(root, "text", f"{time}", x=x, y=bottom + 19, text_anchor="middle")
        _add(root, "text", caption, x=(left + right) / 2, y=bottom + 38, text_anchor="middle")

    def draw_buffer(self, entry: PlanEntry, colour: str, label: str) -> None:
        x, y = self._x(entry.acquired_at), self._y(entry.offset + entry.size)
        width, height = self._x(entry.released_at) - x, self._y(entry.offset) - y
        # A seam tells neighbours apart, but must not swallow a small box.
        seam = min(1.0, width / 4, height / 4)
        size = {"width": max(width - seam, 0.2), "height": max(height - seam, 0.2)}
        box = _add(self._root, "rect", None, x=x + seam / 2, y=y + seam / 2, fill=colour, **size)
        _add(box, "title", f"{label} at offset {entry.offset:,}")


def _round_numbers() -> Iterator[int]:
    return (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))


def _add(parent: ET.Element, tag: str, text: str | None = None, **values: object) -> ET.Element:
    element = ET.SubElement(parent, tag)
    for name, value in values.items():
        shown = round(value, 2) if isinstance(value, float) else value
        element.set(name.rstrip("_").replace("_", "-"), str(shown))
    if text is not None:
        # XML has no way to write these, escaped or not.
        element.text = re.sub("[\0-\10\13\14\16-\37\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
    return element


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m commpool.picture", description="Draw the plan for a trace as SVG."
    )
    parser.add_argument("trace", type=Path, help="a CSV file, as commpool.trace describes")
    parser.add_argument("-o", "--output", type=Path, help="default: standard output")
    parser.add_argument("--title", help="default: the trace's name")
    args = parser.parse_args()
    try:
        picture = svg(Trace.read(args.trace), title=args.title or args.trace.stem).encode()
        if args.output:
            args.output.write_bytes(picture)
        else:
            sys.stdout.buffer.write(picture)
    except (OSError, ValueError, commpool.Error) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
