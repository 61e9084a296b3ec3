"""The manual names only what exists, and its examples run."""

import inspect
import re
import runpy
import sys

import pytest

import commpool
from commpool import _native
from harness import REPO, run

PAGES = [REPO / "README.md", REPO / "CONTRIBUTING.md", *sorted((REPO / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)", (REPO / "README.md").read_text()))
    assert listed == {page.name for page in (REPO / "docs").glob("*.md")}


def test_every_test_that_is_said_to_hold_a_promise_exists():
    files = [path for path in (REPO / "tests").rglob("*test*") if path.suffix in (".py", ".cc")]
    known = {path.name for path in files}
    for path in files:
        known.update(re.findall(r"def (test_\w+)", source := path.read_text()))
        known.update(map(".".join, re.findall(r"TEST\w*\((\w+),\s+(\w+)\)", source)))
    text = (REPO / "docs" / "reliability.md").read_text()
    named = set(re.findall(r"`(test_[\w.]+|\w+_test\.cc|[A-Z][a-z]\w+\.[A-Z]\w+)`", text))
    assert len(named) > 20
    assert named - known == set()


def test_every_fault_can_still_be_planted():
    for fault in runpy.run_path(REPO / "tests" / "planted" / "plant.py")["FAULTS"]:
        assert (REPO / fault.file).read_text().count(fault.right) == 1, fault.name


def test_the_bindings_stub_is_what_its_table_says():
    stub = runpy.run_path(REPO / "tests/manual/native_stub.py")
    assert stub["STUB"].read_text() == stub["text"](), "run ./dev docs"
    functions = {name for name, value in vars(_native).items() if inspect.isbuiltin(value)}
    assert set(re.findall(r"^def (\w+)", stub["text"](), re.MULTILINE)) == functions


@pytest.mark.parametrize("page", ["regions.md", "sharing.md", "weights.md"])
def test_each_name_in_a_table_of_the_three_languages_exists(page):
    text = (REPO / "docs" / page).read_text()
    table = re.search(r"\| Python \| C, after .*\n.*\n((?:\|.*\n)+)", text)[1]
    c, cpp = ((REPO / f"client/include/commpool/commpool.{x}").read_text() for x in ("h", "hpp"))
    for row in table.splitlines():
        cells = [re.findall(r"`(.*?)`", cell) for cell in row.split("|")[1:4]]
        for in_python, in_c, in_cpp in zip(*cells, strict=True):
            owner, method = in_cpp.split("::")
            assert hasattr(getattr(commpool, owner), in_python.split(".")[-1])
            assert f" commpool_{in_c}(" in c
            assert f" {method}(" in re.search(rf"^class {owner} [:{{].*?^}};", cpp, re.M | re.S)[0]


def test_the_librarys_first_example_runs(daemon):
    example = re.search(r"```python\n(.*?)```", (REPO / "docs/library.md").read_text(), re.DOTALL)
    done = run(sys.executable, "-c", example[1], env=daemon.env)
    assert done.returncode == 0, done.stderr
