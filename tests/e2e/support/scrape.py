"""A daemon's metrics page."""

import contextlib
import os
import re
import urllib.request
from pathlib import Path


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=20) as page:
        return page.read().decode()


def tcp_ports(pid):
    """The ports on which the process listens."""
    sockets = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(os.readlink(fd))
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    ours = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return [int(row[1].rpartition(":")[2], 16) for row in ours]


def page(daemon):
    return get(f"http://127.0.0.1:{tcp_ports(daemon.pid)[0]}/metrics")


class Scrape:
    def __init__(self, daemon):
        lines = re.findall(r"(?m)^(\w+)(\{.*\})? (\S+)$", page(daemon))
        self.series = {(name, labels): float(value) for name, labels, value in lines}

    def __call__(self, metric, **labels):
        """The sum of the series of commpool_METRIC that have these labels. There must be one."""
        wanted = [f'{key.rstrip("_")}="{value}"' for key, value in labels.items()]
        values = [
            value
            for (name, has), value in self.series.items()
            if name == f"commpool_{metric}" and all(label in has for label in wanted)
        ]
        assert values, f"no {metric} with {labels}"
        return sum(values)
