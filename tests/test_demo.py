"""The demo runs from a plain checkout, as `make demo` starts it."""

import os
import re
import subprocess
import sys
from pathlib import Path


def test_the_demo_checks_its_result_compiles_and_then_hits_the_cache(tmp_path):
    settings = {**os.environ, "DGJIT_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "examples.demo"]
    demo = subprocess.run(command, cwd=Path(__file__).parents[1], env=settings, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert "matches torch.matmul" in demo.stdout
    first, second = map(int, re.findall(r"(\d+) kernels compiled", demo.stdout)[-2:])
    assert first > 0
    assert second == 0
