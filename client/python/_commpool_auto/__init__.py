"""The switches behind --auto and --turns. torch calls `load` as its import ends.

That happens in every process that imports torch, so this is apart from the commpool package, and
imports nothing unless a switch is on.
"""

import os


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def load() -> None:
    if os.environ.get("COMMPOOL_TURNS"):
        from _commpool_auto import turns

        turns.start()
    if is_on("COMMPOOL_AUTO"):
        _start_auto()


def _start_auto() -> None:
    """Wait for the first process group, since neither FSDP2 nor DDP works without one."""
    from torch.distributed import distributed_c10d as c10d

    update = c10d._update_default_pg

    def update_and_start(group: c10d.ProcessGroup | None) -> None:
        update(group)
        if group is not None:
            from commpool.torch._trainers import auto

            auto.start(group.rank())

    c10d._update_default_pg = update_and_start  # type: ignore[assignment]
