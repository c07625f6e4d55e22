"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch_jit_ops

PACKAGE = Path(torch_jit_ops.__file__).parent


def run_python(source, folder=PACKAGE.parent, **environment):
    """Return the last line that `source` prints. It imports the package from `folder`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DGJIT_")}
    env = inherited | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]
