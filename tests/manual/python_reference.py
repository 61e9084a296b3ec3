"""Writes docs/python-reference.md from the docstrings of the public names."""

import ast
import functools
import inspect
import re
import sys
import textwrap
from pathlib import Path

import commpool
import commpool.picture
import commpool.sglang
import commpool.torch
import commpool.trace

REPO = Path(__file__).parents[2]
PAGE = REPO / "docs/python-reference.md"
NAMES = {
    "commpool.torch": commpool.torch.__all__,
    "commpool": commpool.__all__,
    "commpool.sglang": commpool.sglang.__all__,
    "commpool.trace": ["Trace"],
    "commpool.picture": ["svg"],
}
INTRODUCTION = """# Python reference

`./dev docs` writes this page from the docstrings. A `Size` is a number of bytes, or text such as
`"6GiB"`. Times are in seconds. A *collective* call must be made by every rank, in the same order.
"""


@functools.cache
def definitions(module):
    package = REPO / "client/python/commpool"
    paths = [package / "_native.pyi", package / "_errors.py"]  # These give another module's name.
    if module not in ("commpool", "commpool._native"):
        paths = [Path(sys.modules[module].__file__)]
    nodes = (node for path in paths for node in ast.parse(path.read_text()).body)
    return {getattr(node, "name", None): node for node in nodes}


def prose(docstring):
    text, _, arguments = inspect.cleandoc(docstring or "").replace("``", "`").partition("Args:\n")
    items = re.findall(r"^(\w+): (.*(?:\n +.*)*)", textwrap.dedent(arguments), re.MULTILINE)
    listed = "\n".join(f"- `{name}`: {' '.join(meaning.split())}" for name, meaning in items)
    return list(filter(None, [text.strip(), listed]))


def signature(name, function):
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args))
    result = "" if function.name == "__init__" else f" -> {ast.unparse(function.returns)}"
    return f"`{name}({arguments}){result}`"


def members(owner, node, thing):
    for member, after in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(member, ast.AnnAssign) and not member.target.id.startswith("_"):
            said = after.value.value if isinstance(after, ast.Expr) else None
            yield " ".join(
                [f"`{owner}.{member.target.id}: {ast.unparse(member.annotation)}`", *prose(said)]
            )
        elif isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            name = f"{owner}.{member.name}"
            is_property = any("property" in ast.unparse(each) for each in member.decorator_list)
            head = (
                f"`{name}: {ast.unparse(member.returns)}`"
                if is_property
                else signature(name, member)
            )
            yield "\n\n".join([head, *prose(getattr(thing, member.name).__doc__)])


def section(module, name):
    thing = getattr(sys.modules[module], name)
    if not (inspect.isclass(thing) or inspect.isfunction(thing)):
        return [f"### {module}.{name}", f"`{thing}`"]
    node = definitions(thing.__module__)[name]
    if isinstance(node, ast.FunctionDef):
        return [f"### {module}.{name}", signature(name, node), *prose(thing.__doc__)]
    # The other classes are made by a session, or by a function.
    made = [each for each in node.body if getattr(each, "name", "") == "__init__"]
    heads = (
        [signature(name, made[0])]
        if name in ("Pool", "Region", "Turn") and module != "commpool"
        else []
    )
    items = ["- " + textwrap.indent(each, "  ").lstrip() for each in members(name, node, thing)]
    return [f"### {module}.{name}", *heads, *prose(thing.__doc__), *items]


def text():
    parts = [INTRODUCTION.strip()]
    for module, names in NAMES.items():
        parts.append(f"## {module}")
        for name in names:
            parts += section(module, name)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
