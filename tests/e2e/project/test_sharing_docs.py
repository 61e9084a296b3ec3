"""The examples and the names in the pages on sharing a GPU."""

import re

import pytest

from forked import forking
from harness import REPO, wait_until

PAGE = "".join((REPO / "docs" / page).read_text() for page in ("sharing.md", "weights.md"))
EXAMPLES = dict(re.findall(r"^## ([^\n]+)\n(?:(?!^## ).)*?```python\n(.*?)```", PAGE, re.M | re.S))


def execute(source):
    exec(source, {})


@pytest.mark.parametrize("title", EXAMPLES)
def test_an_example_runs_as_it_stands(daemon, title):
    assert len(EXAMPLES) == PAGE.count("```python")
    with forking(daemon) as fork:
        fork(execute, EXAMPLES[title]).result()
    wait_until(lambda: not daemon.leases())


def test_the_examples_of_regions_run_in_order_on_a_gpu(gpus):
    examples = re.findall(r"```python\n(.*?)```", (REPO / "docs/regions.md").read_text(), re.S)
    assert len(examples) == 3
    with forking(gpus) as fork:
        fork(execute, "".join(examples)).result()


@pytest.mark.parametrize("page", ["sharing.md", "regions.md", "weights.md"])
def test_the_c_and_cpp_names_are_in_the_headers(page):
    headers = REPO / "client/include/commpool"
    c, cpp = (headers / "commpool.h").read_text(), (headers / "commpool.hpp").read_text()
    rows = re.findall(
        r"^\| `.*` \| (`.*`) \| (`\w+::.*`) \|$", (REPO / "docs" / page).read_text(), re.M
    )
    assert rows
    for in_c, in_cpp in rows:
        for name in re.findall(r"`(\w+)`", in_c):
            assert f" commpool_{name}(" in c
        for owner, name in re.findall(r"`(\w+)::(\w+)`", in_cpp):
            assert f" {name}(" in cpp.partition(f"class {owner} {{")[2].partition("\n};")[0]
