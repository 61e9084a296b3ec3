"""Writes the end of _native.pyi: the calls that the binding forwards, as commpool.h declares them.

The rules are those of client/python/native/forward.h.
"""

import re
from pathlib import Path

CLIENT = Path(__file__).parents[2] / "client"
STUB = CLIENT / "python/commpool/_native.pyi"
MARK = "# `./dev docs` writes the rest, from the table in native/calls.cc and from commpool.h.\n"
LINE_LENGTH = 100

HANDLES = {
    f"commpool_{name}*": f"{name.title()}Handle"
    for name in ("session", "claim", "region", "turn", "sender", "receiver")
}
INPUTS = HANDLES | {
    "commpool_group*": "Group",
    "char*": "str | None",
    "void*": "int",
    "double": "float",
    "int32_t": "int",
    "uint32_t": "int",
    "int64_t": "int",
    "int64_t*": "int | None",
    "uint64_t": "int | str",
}
OUTPUTS = {f"{pointer}*": name for pointer, name in HANDLES.items()} | {
    "commpool_buffer**": "Buffer",
    "int32_t*": "bool",
    "uint64_t*": "int",
    "commpool_allocator*": "tuple[int, int]",
    "commpool_registration_info*": "tuple[int, int, str | None, str | None]",
    "commpool_region_stats*": "_RegionStats",
    "commpool_stats*": "dict[str, int]",
}


def stub(name, header):
    returned, declared = re.search(
        rf"^(\w+) commpool_{name}\((.*?)\);", header, re.M | re.S
    ).groups()
    parameters = re.findall(r"(\w+\**) (\w+)(?:,|$)", declared)
    result = "None" if returned in ("commpool_status", "void") else "int"
    if parameters and parameters[-1][0] in OUTPUTS:
        result = OUTPUTS[parameters.pop()[0]]
    inputs = [f"{parameter}: {INPUTS[kind]}" for kind, parameter in parameters]
    inputs += ["/"] * bool(inputs)
    # The three layouts that ruff tries, in its order.
    flat, tall = ", ".join(inputs), "".join(f"    {each},\n" for each in inputs)
    layouts = (
        f"def {name}({x}) -> {result}: ...\n" for x in (flat, f"\n    {flat}\n", f"\n{tall}")
    )
    return next(each for each in layouts if max(map(len, each.splitlines())) <= LINE_LENGTH)


def text():
    header = (CLIENT / "include/commpool/commpool.h").read_text()
    table = (CLIENT / "python/native/calls.cc").read_text()
    names = re.findall(r"COMMPOOL_FORWARD\((\w+)\),", table)
    return STUB.read_text().partition(MARK)[0] + MARK + "".join(stub(n, header) for n in names)


if __name__ == "__main__":
    STUB.write_text(text())
