"""Reads from NCCL's log whether collectives used registered buffers, which no call reports.

The patterns follow the source of NCCL 2.28.9 and 2.30.7.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

# NCCL logs a buffer's first use in other words than later ones. "register comm" is left out:
# it means only that the registration was recorded.
_USES = {
    "IPC": re.compile(r"rank \d+ - IPC (register|reuse) buffer "),
    "NVLS": re.compile(r"rank \d+ (successfully|reuse) registered NVLS "),
    "NET": re.compile(r"rank \d+ - NET (register userbuff|reuse buffer) "),
    "COLLNET": re.compile(r"rank \d+ - COLLNET (reuse )?register userbuff "),
    "symmetric": re.compile(r"\w+ \[Symmetric\]: \d+ Bytes -> Kernel "),
}
_REFUSAL = re.compile(r"rank \d+ failed to (\w+) register ")
_ALGORITHM = re.compile(r"\w+( \[Symmetric\])?: \d+ Bytes -> (?:Algo (\S+) proto|Kernel) (\S+)")


@dataclass
class Evidence:
    uses: set[str] = field(default_factory=set)  # The transports that used a registration.
    refusals: set[str] = field(default_factory=set)  # Those that tried and could not.
    algorithms: set[str] = field(default_factory=set)  # Only a communicator's rank 0 logs these.


def parse(text: str) -> Evidence:
    evidence = Evidence()
    for message in set(re.findall(r" NCCL INFO (.*)", text)):
        evidence.uses.update(name for name, use in _USES.items() if use.match(message))
        if refusal := _REFUSAL.match(message):
            evidence.refusals.add(refusal[1])
        if algorithm := _ALGORITHM.match(message):
            evidence.algorithms.add("/".join(filter(None, algorithm.groups()[1:])))
    return evidence


def describe(ranks: list[Evidence]) -> str:
    """Says which transports used a registration, and on how many of the ranks."""
    words = []
    for name in sorted(set().union(*(rank.uses for rank in ranks))):
        count = sum(name in rank.uses for rank in ranks)
        # A symmetric kernel runs on all ranks, and is logged by one.
        everywhere = count == len(ranks) or name == "symmetric"
        words.append(name if everywhere else f"{name} on {count} of {len(ranks)} ranks")
    refused = sorted(set().union(*(rank.refusals for rank in ranks)))
    return (", ".join(words) or "no") + (f" ({', '.join(refused)} refused)" if refused else "")


class Log:
    """One process's log file, read piece by piece."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def environment(self) -> dict[str, str]:
        """What to set before the process first calls NCCL."""
        return {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "REG,TUNING",
            "NCCL_DEBUG_FILE": str(self._path).replace("%", "%%"),
        }

    def read(self) -> str:
        """Returns the whole lines that have been written since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            new = file.read()
        new = new[: new.rfind(b"\n") + 1]
        self._offset += len(new)
        return new.decode(errors="replace")
