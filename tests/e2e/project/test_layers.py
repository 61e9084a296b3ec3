"""The check of the source's layers."""

import sys

import pytest

from harness import REPO, run

TORCH = "client/python/commpool/torch"


def check(root, file, line):
    (root / file).parent.mkdir(parents=True)
    (root / file).write_text(f"\n{line}\n")
    return run(sys.executable, REPO / "tests/lint/layers.py", root)


@pytest.mark.parametrize(
    ("file", "line", "why"),
    [
        ("client/src/memory/a.h", '#include "client/src/collective/b.h"', "not below it"),
        ("client/src/group/a.cc", '#include "client/src/share/b.h"', "not below it"),
        ("client/src/plan/packer/a.h", '#include "client/src/base/timeouts.h"', "is pure"),
        ("client/src/loose.h", '#include "client/src/base/hash.h"', "in no layer"),
        ("client/src/base/a.h", '#include "daemon/base/b.h"', "may not use daemon"),
        ("daemon/ledger/a.h", '#include "daemon/engine/b.h"', "not below it"),
        ("daemon/ctl/a.h", '#include "client/src/base/b.h"', "may not use client"),
        ("common/a.h", '#include "tests/support/b.h"', "may not use tests"),
        (f"{TORCH}/_core/a.py", "from commpool.torch._trainers import fsdp", "not below it"),
        (f"{TORCH}/_estimate/a.py", "from commpool.torch import _weights", "not below it"),
        (f"{TORCH}/_internals/a.py", "import commpool.torch._core.pool", "not below it"),
    ],
)
def test_a_use_that_does_not_go_down_is_named(tmp_path, file, line, why):
    done = check(tmp_path, file, line)
    assert (done.returncode, done.stdout.startswith(f"{file}:2: ")) == (1, True)
    assert why in done.stdout


def test_a_use_that_goes_down_passes(tmp_path):
    done = check(tmp_path, "client/src/capi/a.cc", '#include "client/src/session/b.h"')
    assert (done.returncode, done.stdout) == (0, "")
