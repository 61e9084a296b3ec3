"""Both tables of scripts as cases for pytest. A rank finds a script by its table and its name."""

import pytest

import scripts_ddp
import scripts_fsdp
from loops import pooled, with_and_without

TABLES = {"DDP": scripts_ddp.SCRIPTS, "FSDP2": scripts_fsdp.SCRIPTS}


def cases_on_gpus(streams):
    """Those that are run in several orders of the streams' work, or all the others."""
    return [
        pytest.param(
            table,
            name,
            getattr(script, "ranks", 2),
            marks=[pytest.mark.oldest] * getattr(script, "oldest", False),
            id=f"{table}-{name.removeprefix(', ')}",
        )
        for table in TABLES
        for name, script in TABLES[table].items()
        if getattr(script, "streams", False) == streams and "on the host" not in name
    ]


def compare(table, name):
    return with_and_without(TABLES[table][name])[0]


def repeat(table, name):
    return pooled(TABLES[table][name])[0]
