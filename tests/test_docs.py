"""The manual's Python examples run, in order, with one namespace for each page."""

import re
from pathlib import Path

import pytest
import torch

from .support.backends import HAS_GPU

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["ops.md", "fp8.md", "experts.md", "pytorch.md"])
def test_examples_run(page):
    path = DOCS / page
    text = path.read_text(encoding="utf-8")
    if HAS_GPU and torch.cuda.get_device_capability() < (8, 9) and "quantize(" in text:
        pytest.skip("FP8 needs sm_89")
    examples, namespace = list(EXAMPLE.finditer(text)), {"__name__": "__main__"}
    assert examples
    for example in examples:
        padding = "\n" * text.count("\n", 0, example.start(1))  # A traceback then gives the page's own line.
        exec(compile(padding + example[1], str(path), "exec"), namespace)
