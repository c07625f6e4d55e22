"""Runs Python in a new process that imports this checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Settings that spare Inductor its pool of workers, and its many seconds of probing the C++ compiler.
QUICK_INDUCTOR = {"compile_threads": 1, "cpp.vec_isa_ok": False}


def run_python(*arguments, **environment):
    """Return what it prints."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
