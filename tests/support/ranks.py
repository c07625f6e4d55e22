"""The script that `torchrun` starts. It runs every case, and writes each one's traceback, or null, for each rank.

Its arguments are a folder, and optionally words that pick cases by name.
"""

import datetime
import json
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch._inductor import config

from . import parallel, parallel_edges, parallel_models  # noqa: F401  They fill `CASES`.
from .backends import DEVICE
from .processes import QUICK_INDUCTOR
from .sharded import CASES


def main(folder, *words):
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo", timeout=datetime.timedelta(seconds=60))
    outcomes = {}
    for name, case in CASES.items():
        if words and not any(word in name for word in words):
            continue
        torch.manual_seed(0)
        start = time.perf_counter()
        try:
            with config.patch(QUICK_INDUCTOR):
                case()
            outcomes[name] = None
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)
        Path(folder, f"{distributed.get_rank()}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
