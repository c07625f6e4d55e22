"""Compiles a launch for any GPU, and reads the result with the tools that ship with Triton."""

import contextlib
import functools
import io
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from torch_jit_ops.runtime import _triton


class Compiled(NamedTuple):
    cubin: bytes
    shared_memory: int
    threads: int
    log: str  # What `ptxas -v` printed.

    def _dump(self, option):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)

    def resources(self):
        """REG for each thread, its bytes of STACK, and so on."""
        return {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", self._dump("-res-usage"))}

    def opcodes(self):
        return re.findall(
            r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][A-Z0-9_]*)", self._dump("-sass"), re.MULTILINE
        )


@functools.cache
def compiled(variant, arch):
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = True
        stages, metadata = _triton.compile_stages(variant, arch)
    assert "registers" in log.getvalue()
    return Compiled(stages["cubin"], metadata["shared"], 32 * metadata["num_warps"], log.getvalue())
