"""The protos and the C ABI may grow, and may not break. `./dev baseline` renews the baselines."""

import re
import shutil

import pytest

import compatibility
from harness import BUILD


@pytest.fixture(scope="module")
def functions():
    return compatibility.exported(BUILD / "lib" / "libcommpool.so")


def edit(path, *changes):
    text = path.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    path.write_text(text)
    return path


def protos_with(tmp_path, file, *changes):
    protos = shutil.copytree(compatibility.PROTOS, tmp_path / "proto")
    edit(protos / "commpool" / "v1" / file, *changes)
    return protos


def header_with(tmp_path, *changes):
    shutil.copy(compatibility.HEADER, tmp_path)
    return edit(tmp_path / compatibility.HEADER.name, *changes)


def test_protos_pass_buf_lint():
    assert not (objections := compatibility.proto_lint()), objections


def test_protos_break_nothing():
    assert not (breaks := compatibility.proto_breaks()), breaks


def test_c_abi_breaks_nothing(functions):
    assert not (breaks := compatibility.abi_breaks(functions)), breaks


def test_library_exports_exactly_what_its_header_declares(functions):
    code = re.sub(r"/\*.*?\*/", "", compatibility.HEADER.read_text(), flags=re.DOTALL)
    assert set(functions) == set(re.findall(r"\b(commpool_\w+)\(", code))


def test_lint_refuses_a_bad_name_and_a_missing_comment(tmp_path):
    change = ("message Holder {", "message Holder {\n  int32 badName = 99;")
    objections = compatibility.proto_lint(protos_with(tmp_path, "allocator.proto", change))
    assert "lower_snake_case" in objections
    assert "comment" in objections


def test_planted_break_in_a_proto_is_refused(tmp_path):
    change = ("fixed64 daemon_id", "string daemon_id")
    assert "daemon_id" in compatibility.proto_breaks(protos_with(tmp_path, "session.proto", change))


GROW_STATS = ("} commpool_stats;", "uint64_t novelty;\n} commpool_stats;")


def test_planted_break_in_the_header_is_refused_though_its_struct_may_grow(tmp_path, functions):
    # Callers make arrays of a plan's entries, which have no struct_size.
    grow_entry = ("} commpool_plan_entry;", "uint64_t more; } commpool_plan_entry;")
    header = header_with(tmp_path, GROW_STATS, ("uint64_t steps;", "double steps;"), grow_entry)
    fewer = [name for name in functions if name != "commpool_group_trim"]
    breaks = compatibility.abi_breaks(fewer, header)
    assert all(named in breaks for named in ("steps", "plan_entry", "commpool_group_trim")), breaks


def test_additions_to_the_header_pass(tmp_path, functions):
    header = header_with(
        tmp_path,
        GROW_STATS,
        ("COMMPOOL_OK = 0,", "COMMPOOL_OK = 0, COMMPOOL_NOVELTY = 99,"),
        ("const char* commpool_version(", "int commpool_new(void);\nconst char* commpool_version("),
    )
    assert compatibility.abi_breaks([*functions, "commpool_new"], header) == ""
