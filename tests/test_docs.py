"""The manual's Python examples run, in order, as one script for each page."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch._inductor import config

from .support.backends import HAS_GPU
from .support.processes import QUICK_INDUCTOR

DOCS = Path(__file__).parent.parent / "docs"
PAGES = [
    "ops.md",
    "fp8.md",
    "experts.md",
    "pytorch.md",
    "compile.md",
    "custom-ops.md",
    "layers.md",
    "transformers.md",
    "deep-gemm.md",
    "../README.md",
]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path):
    path = DOCS / page
    text = path.read_text(encoding="utf-8")
    if HAS_GPU and torch.cuda.get_device_capability() < (8, 9) and re.search(r"quantize\(|fp8=True|to_fp8\(", text):
        pytest.skip("FP8 needs sm_89")
    source = ""
    for example in EXAMPLE.finditer(text):  # Each keeps its line numbers, so a traceback gives the page's own.
        source += "\n" * (text.count("\n", 0, example.start(1)) - source.count("\n")) + example[1]
    assert source
    script = tmp_path / "examples.py"  # Triton reads a kernel's source from its file.
    script.write_text(source, encoding="utf-8")
    with config.patch(QUICK_INDUCTOR):
        runpy.run_path(str(script), run_name="__main__")
