"""Fails on each include or import that goes up or sideways between the layers of the source.

python tests/lint/layers.py [ROOT]
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom. A folder may use itself, and those of earlier rows.
LAYERS = {
    "client/src": [
        "base",
        "plan session",
        "memory",
        "collective region",
        "group share",
        "turn",
        "capi",
    ],
    "daemon": [
        "base",
        "ledger",
        "slabs",
        "config record",
        "engine",
        "session metrics",
        "control",
        "ctl main.cc",
    ],
    "client/python/commpool/torch": [
        "_internals",
        "_core",
        "_trainers _estimate _turns _weights",
        "_engines",
        "__init__.py",
    ],
}
# What each top folder may use, beside itself.
TOP = {"client": {"common"}, "daemon": {"common"}, "common": set()}
# The planner is pure, so it takes nothing of `base` that has a clock or a process.
PLAN_MAY_USE = {"client/src/base/hash.h", "client/src/base/types.h"}


def uses(path: Path) -> Iterator[tuple[int, str]]:
    """The line of each include or import, and the path from the root that it names."""
    text = path.read_text()
    if path.suffix != ".py":
        for number, line in enumerate(text.splitlines(), 1):
            if found := re.match(r'#include "((?:client|common|daemon|tests)/.*)"', line):
                yield number, found[1]
        return
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if name.startswith("commpool.torch."):
                    yield node.lineno, "client/python/" + name.replace(".", "/")


def objection(user: str, used: str) -> str | None:
    top, used_top = user.split("/")[0], used.split("/")[0]
    if top != used_top:
        return None if used_top in TOP[top] else f"{top}/ may not use {used_top}/"
    for root, rows in LAYERS.items():
        if not (user.startswith(f"{root}/") and used.startswith(f"{root}/")):
            continue
        row_of = {folder: i for i, row in enumerate(rows) for folder in row.split()}
        own, other = (path.removeprefix(f"{root}/").split("/")[0] for path in (user, used))
        if own not in row_of or other not in row_of:
            return f"{other if own in row_of else own} is in no layer of {root}"
        if own != other and row_of[other] >= row_of[own]:
            return f"{own} may not use {other}, which is not below it"
        if (own, other) == ("plan", "base") and used not in PLAN_MAY_USE:
            return "plan is pure"
    return None


def main(root: Path) -> bool:
    faults = [
        f"{name}:{line}: {used}: {why}"
        for top in TOP
        for path in sorted((root / top).rglob("*"))
        if path.suffix in (".h", ".cc", ".py")
        for name in [path.relative_to(root).as_posix()]
        for line, used in uses(path)
        if (why := objection(name, used))
    ]
    print(*faults, sep="\n", end="\n" if faults else "")
    return not faults


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[2]))
