"""Both tables of scripts as cases for pytest. A rank finds a script by its table and its name."""

import contextlib

import pytest

import scripts_ddp
import scripts_fsdp
from loops import in_pieces, pooled, with_and_without
from training import device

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
    script = TABLES[table][name]
    stock = with_and_without(script)[0]
    if table == "FSDP2" and device().type == "cuda":
        assert repeat(table, name, split=True) == stock, "with its reductions in pieces"
    return stock


def repeat(table, name, split):
    with in_pieces() if split else contextlib.nullcontext():
        return pooled(TABLES[table][name])[0]
