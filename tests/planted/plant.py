"""Plants faults in the source, one at a time, and checks that the tests catch each.

It edits the checkout in place and puts every file back, so run nothing else there meanwhile.
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Fault:
    name: str
    file: str
    right: str
    wrong: str
    program: str  # The tests that must fail: a GoogleTest program and a filter, or
    tests: str  # "pytest" and a test.


FAULTS = [
    Fault(
        "skip a refund",
        "daemon/ledger/pool.cc",
        "  Uncharge(creation.request->lease);\n",
        "",
        "ledger_test",
        "Limit.*",
    ),
    Fault(
        "free on expiry",
        "daemon/ledger/ledger.cc",
        "  sessions_.ExpireSilent();\n",
        "  sessions_.ExpireSilent();\n  for (const auto& [id, session] : sessions())"
        " if (session.expired) leases_.DropHolds(id, Cause::kTtlPassed);\n",
        "ledger_test",
        "Leases.*",
    ),
    Fault(
        "reuse across tenants",
        "daemon/ledger/warm_slabs.cc",
        "Name{lease.parked_from, lease.tenant}",
        "Name{lease.parked_from}",
        "ledger_test",
        "Warm.*",
    ),
    Fault(
        "ask a lazy holder for more than is lacking",
        "daemon/ledger/lending.cc",
        "std::min(lacking - found, Lendable(*claim) - asked[claim])",
        "Lendable(*claim) - asked[claim]",
        "ledger_test",
        "*LazyTurns.*",
    ),
    Fault(
        "drop a stream wait",
        "client/src/memory/stream_order.cc",
        "COMMPOOL_CUDA(cuStreamWaitEvent, user.stream, stamp.event, CU_EVENT_WAIT_DEFAULT);",
        "",
        "contract_test",
        "*Streams*",
    ),
    Fault(
        "skip the agreement",
        "client/src/collective/agreement.cc",
        "  CheckAllAlike(votes);\n",
        "",
        "contract_test",
        "Ranks.ThatLearnUnequal*",
    ),
    Fault(
        "suspend a region without waiting for the GPU",
        "client/src/region/chunks.cc",
        "  if (source_.gpu && claim_.size() > 0) source_.gpu->Synchronize();\n",
        "",
        "contract_test",
        "Regions.*",
    ),
    Fault(
        "drop a stream wait in the FSDP2 hook",
        "client/python/commpool/torch/_trainers/fsdp.py",
        "        self._core.note_use(output_tensor)\n",
        "",
        "pytest",
        "test_gpu_teardown.py::test_a_dropped_models_memory_waits_for_a_gather_that_it_never_used",
    ),
    Fault(
        "end a buffer's use before FSDP2 has copied it out",
        "client/python/commpool/torch/_trainers/fsdp.py",
        "        return None if work is None else",
        "        self._core.end_use(output_tensor)\n        return None if work is None else",
        "pytest",
        "test_stream_safety.py::test_training_equals_stock_bit_for_bit[FSDP2-plain]",
    ),
    Fault(
        "deregister after an abort",
        "client/python/commpool/torch/_core/communicators.py",
        "return not self.has_ended() and not backends.has_failed(self._group, self._device)",
        "return True",
        "pytest",
        "test_gpu_teardown.py::test_nothing_is_deregistered_after_an_abort",
    ),
]


def build(*targets):
    command = ["cmake", "--build", "--preset", "default", "--target", *targets]
    subprocess.run(command, cwd=REPO, check=True, stdout=subprocess.DEVNULL)


def failures(fault):
    """The names of the fault's tests that fail with the source as it is."""
    if fault.program == "pytest":
        build("commpool_python")
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=no",
            f"tests/e2e/pytorch/{fault.tests}",
        ]
        done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stdout + done.stderr
        return sorted(set(re.findall(r"(?m)^(?:FAILED|ERROR) \S+::(\S+)", done.stdout)))
    # Not the test program where that is enough: it would relink the daemon for nothing.
    build("commpool" if fault.file.startswith("client/") else fault.program)
    done = subprocess.run(
        [REPO / "build/tests/bin" / fault.program, f"--gtest_filter={fault.tests}"],
        env={"COMMPOOL_TEST_DEVICE": "cuda", "LD_LIBRARY_PATH": REPO / "build/sim"},
        capture_output=True,
        text=True,
    )
    lines = (line.split() for line in done.stdout.splitlines() if line.startswith("[  FAILED  ]"))
    return sorted({words[3].rstrip(",") for words in lines if "." in words[3]})


def caught(fault):
    path = REPO / fault.file
    source = path.read_text()
    assert source.count(fault.right) == 1, f"{fault.file} no longer has: {fault.right}"
    try:
        path.write_text(source.replace(fault.right, fault.wrong))
        failed = failures(fault)
    finally:
        path.write_text(source)
    print(f"{fault.name}: {'caught by ' + ', '.join(failed) if failed else 'MISSED'}", flush=True)
    return bool(failed)


def main():
    for fault in FAULTS:
        assert not failures(fault), f"{fault.tests} fail with no fault planted"
    results = [caught(fault) for fault in FAULTS]
    build("all")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
