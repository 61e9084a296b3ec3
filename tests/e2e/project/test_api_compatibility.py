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


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("allocator.proto", "uint64 leased_bytes = 3", "uint64 leased_bytes = 99", '"Pool"'),
        ("allocator.proto", "uint64 leased_bytes", "uint64 used_bytes", "leased_bytes"),
        ("allocator.proto", "rpc GetLease(", "rpc FindLease(", "GetLease"),
        ("session.proto", "fixed64 daemon_id", "string daemon_id", "daemon_id"),
    ],
)
def test_planted_break_in_a_proto_is_refused(tmp_path, file, old, new, named):
    assert named in compatibility.proto_breaks(protos_with(tmp_path, file, (old, new)))


def test_addition_to_a_proto_passes(tmp_path):
    field = ("message Holder {", "message Holder {\n  string program = 99;")
    call = ("service Allocator {", "service Allocator {\n  rpc Echo(Holder) returns (Holder);")
    assert compatibility.proto_breaks(protos_with(tmp_path, "allocator.proto", field, call)) == ""


GROW_STATS = ("} commpool_stats;", "uint64_t novelty;\n} commpool_stats;")
SWAP_STATS = [(" steps;", " other;"), (" plans;", " steps;"), (" other;", " plans;")]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ([("uint64_t commpool_buffer_size", "uint32_t commpool_buffer_size")], "buffer_size"),
        ([("commpool_connect(", "commpool_connect(int flags, ")], "commpool_connect"),
        ([("COMMPOOL_TIMEOUT = 4", "COMMPOOL_TIMEOUT = 44")], "COMMPOOL_TIMEOUT"),
        ([("(*commpool_exchange)(", "(*commpool_exchange)(int more, ")], "commpool_exchange"),
        ([("uint64_t steps;", "uint64_t wedge; uint64_t steps;")], "commpool_stats"),
        ([("uint64_t exchanges;", "")], "exchanges"),
        ([GROW_STATS, ("uint64_t steps;", "double steps;")], "steps"),
        (SWAP_STATS, "steps"),
        # Callers make arrays of it, and it has no struct_size.
        ([("} commpool_plan_entry;", "uint64_t more; } commpool_plan_entry;")], "plan_entry"),
    ],
)
def test_planted_break_in_the_header_is_refused(tmp_path, functions, changes, named):
    assert named in compatibility.abi_breaks(functions, header_with(tmp_path, *changes))


def test_function_that_is_no_longer_exported_is_refused(functions):
    fewer = [name for name in functions if name != "commpool_group_trim"]
    assert "commpool_group_trim" in compatibility.abi_breaks(fewer)


def test_additions_to_the_header_pass(tmp_path, functions):
    header = header_with(
        tmp_path,
        GROW_STATS,
        ("COMMPOOL_OK = 0,", "COMMPOOL_OK = 0, COMMPOOL_NOVELTY = 99,"),
        ("const char* commpool_version(", "int commpool_new(void);\nconst char* commpool_version("),
    )
    assert compatibility.abi_breaks([*functions, "commpool_new"], header) == ""
