"""Runs Python in a new process that imports this checkout."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "torch_jit_ops"
# Settings that spare Inductor its pool of workers, and its many seconds of probing the C++ compiler.
QUICK_INDUCTOR = {"compile_threads": 1, "cpp.vec_isa_ok": False}


def run_python(*arguments, folder=ROOT, **environment):
    """Return what it prints. It imports the package from `folder`."""
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def last_line_of(source, folder=ROOT, **environment):
    """The last line that `source` prints, under none of this process's own settings of the library."""
    unset = {name: "" for name in os.environ if name.startswith("DGJIT_")}
    return run_python("-c", textwrap.dedent(source), folder=folder, **unset | environment).splitlines()[-1]
