"""What torchrun starts on a node: trains stock and through commpool, and says which commpool."""

import json
import os
import re
import sys
from pathlib import Path

import torch.distributed as dist

import commpool
from training import compare_with_stock, leave

dist.init_process_group("gloo")
stats = compare_with_stock()
report = {
    "uid": os.getuid(),
    "package": commpool.__file__,
    "libraries": sorted(
        set(re.findall(r"/\S*libcommpool\S*", Path("/proc/self/maps").read_text()))
    ),
    "planned_acquires": stats.planned_acquires,
}
if dist.get_rank() == 0:
    Path(sys.argv[1]).write_text(json.dumps(report))
leave()
