"""Compares the protos and the C ABI with the baselines beside this file.

Run as a program, by `./dev baseline`, it renews them.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
PROTOS = HERE.parents[1] / "proto"
HEADER = HERE.parents[1] / "client" / "include" / "commpool" / "commpool.h"
PROTO_BASELINE = HERE / "protos.binpb"
ABI_BASELINE = HERE / "libcommpool.abi"
BUF = Path(sys.executable).with_name("buf")

_BUF_OBJECTS = 100
_ABIDIFF_OBJECTS = (4, 12)


def _run(*command: str | Path, objects_with: tuple[int, ...] = ()) -> tuple[int, str]:
    """Raises if the tool could not do its job, so that this never passes for its verdict."""
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, *objects_with):
        raise RuntimeError(f"{command[0]} exited with {done.returncode}:\n{done.stderr}")
    return done.returncode, done.stdout


def _objections(*command: str | Path, objects_with: tuple[int, ...]) -> str:
    status, output = _run(*command, objects_with=objects_with)
    return (output or f"{command[0]} exited with {status}") if status else ""


def proto_lint(protos: Path = PROTOS) -> str:
    """What buf has against the protos' style. Empty if nothing."""
    return _objections(BUF, "lint", protos, objects_with=(_BUF_OBJECTS,))


def proto_breaks(protos: Path = PROTOS) -> str:
    """What would break a client of the baseline's protos. Empty if nothing."""
    command = BUF, "breaking", protos, "--against", PROTO_BASELINE
    return _objections(*command, objects_with=(_BUF_OBJECTS,))


def exported(library: Path) -> list[str]:
    return _run("nm", "--dynamic", "--defined-only", "--just-symbols", library)[1].split()


def _describe_abi(header: Path, functions: list[str], scratch: Path) -> str:
    """Describes the functions, and every type that the header defines, as a C caller sees them.

    The library itself will not do: it has no debug information, and with it the insides of its
    opaque handles would count. So this describes a stand-in with one pointer to each.
    """
    names = functions + re.findall(r"^} (commpool_\w+);", header.read_text(), re.MULTILINE)
    lines = [f'#include "{header}"', *(f"__typeof__({name})* {name}_;" for name in names)]
    source, stand_in = scratch / "abi.c", scratch / "abi.so"
    source.write_text("\n".join(lines) + "\n")
    _run("cc", "-g", f"-ffile-prefix-map={scratch}/=", "-shared", "-fPIC", source, "-o", stand_in)
    portable = ["--no-corpus-path", "--no-comp-dir-path", "--no-show-locs", "--no-architecture"]
    return _run("abidw", *portable, "--no-elf-needed", "--type-id-style", "hash", stand_in)[1]


def _without_growth(abi: str) -> str:
    """Cuts each struct that begins with `struct_size` back to as many fields as the baseline's.

    abidiff has a suppression for fields added at the end, but in 2.2 it hides every other change
    to the struct too.
    """
    corpus = ElementTree.fromstring(abi)
    for old in ElementTree.parse(ABI_BASELINE).iter("class-decl"):
        if old.find("data-member[1]/var-decl[@name='struct_size']") is None:
            continue
        for new in corpus.iterfind(f".//class-decl[@name='{old.attrib['name']}']"):
            for added in new.findall("data-member")[len(old.findall("data-member")) :]:
                new.remove(added)
                new.set("size-in-bits", old.attrib["size-in-bits"])
    return ElementTree.tostring(corpus, encoding="unicode")


def abi_breaks(functions: list[str], header: Path = HEADER) -> str:
    """What would break a program built against the baseline's header. Empty if nothing."""
    with tempfile.TemporaryDirectory() as name:
        current = Path(name) / "current.abi"
        current.write_text(_without_growth(_describe_abi(header, functions, Path(name))))
        command = "abidiff", "--no-default-suppression", "--no-added-syms", ABI_BASELINE, current
        return _objections(*command, objects_with=_ABIDIFF_OBJECTS)


def renew(library: Path) -> None:
    """Makes the present the baseline, after saying what that breaks."""
    functions = exported(library)
    if PROTO_BASELINE.exists() and (breaks := proto_breaks() + abi_breaks(functions)):
        print(f"The new baselines accept these breaking changes:\n{breaks}")
    _run(BUF, "build", PROTOS, "--exclude-source-info", "-o", PROTO_BASELINE)
    with tempfile.TemporaryDirectory() as scratch:
        ABI_BASELINE.write_text(_describe_abi(HEADER, functions, Path(scratch)))


if __name__ == "__main__":
    renew(Path(sys.argv[1]))
