"""Runs the benchmarks, and rewrites their tables in docs/performance.md."""

import argparse
import pkgutil
import time
from pathlib import Path

from layout import REPO, answers, harness
from table import splice

PAGE = REPO / "docs" / "performance.md"

# By name, since importing torch is slow.
BENCHMARKS = {
    "saving": "saving:saving",
    "reserved": "memory:reserved",
    "captured": "memory:captured",
    "overlap": "overlap:overlap",
    "packing": "programs:packing",
    "planning": "programs:planning",
    "acquire": "programs:acquire",
    "empty": "tensors:empty",
    "step": "fsdp_step:step",
    "lease": "programs:lease",
    "warm": "programs:warm",
    "grant": "programs:grant",
    "handoff": "handoff:handoff",
    "weights": "weights:weights",
    "engine": "engine:engine",
    "switch": "switch:switch",
    "lazy": "lazy:lazy",
    "unchanged": "unchanged:unchanged",
    "reliability": "reliability:reliability",
}


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=BENCHMARKS,
        default=list(BENCHMARKS),
        metavar="NAME",
        help=f"run these and keep the other tables: {', '.join(BENCHMARKS)}",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="only show that each one runs, and write to performance.md in the build directory",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the page here instead")
    options = parser.parse_args()
    output = options.output or (harness.BUILD / PAGE.name if options.quick else PAGE)

    page, missed = PAGE.read_text(), 0
    tables = answers.read().get("tables", {}).items()  # Only the GPU bundle measures these.
    parts = ["\n".join([f"### {title}", "", *lines]) for title, lines in tables]
    if parts:
        page = splice(page, "gpu", "\n\n".join(parts))
    for name in filter(options.only.__contains__, BENCHMARKS):
        print(f"## {name}", flush=True)
        start = time.monotonic()
        table = pkgutil.resolve_name(BENCHMARKS[name])(options.quick)
        missed += table.missed
        text = table.markdown()
        print(f"{text}\nTook {time.monotonic() - start:.0f} s.\n", flush=True)
        page = splice(page, name, text)
        output.write_text(page)  # At once, so that a later failure loses nothing.
    print(f"Targets missed: {missed}. The tables are in {output}.")


if __name__ == "__main__":
    main()
