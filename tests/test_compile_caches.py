"""The caches of `torch.compile` ignore an op's Python code, so the runtime adds it to their keys."""

from torch_jit_ops.runtime.fingerprint import fingerprint

from .support.processes import run_python

# Only a helper of the backward changes. No graph has anything for a C++ compiler to do.
PROGRAM = """
import torch
from torch import Tensor
from torch_jit_ops.runtime import Gradient, jit_op

def like(x: Tensor) -> Tensor:
    return torch.empty_like(x)

def slope():
    return {slope}

copy = jit_op("demo::copy", output=like, reference=lambda out, x: out.copy_(x))(lambda out, x: [])
copy.register_gradient(Gradient(lambda *_: (), lambda ctx, grad: [copy(grad if slope() == 1 else grad.t())]))

x = torch.ones(2, 2, requires_grad=True)
torch.compile(lambda x: torch.ops.demo.copy(x), fullgraph=True)(x).backward(torch.tensor([[0.0, 1.0], [2.0, 0.0]]))
print(x.grad[0, 1].item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_a_changed_backward_is_not_served_from_the_cache_and_an_unchanged_one_is(tmp_path):
    def run(slope):
        (tmp_path / "program.py").write_text(PROGRAM.format(slope=slope))
        settings = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache", "TORCHINDUCTOR_COMPILE_THREADS": 1}
        settings["TORCHINDUCTOR_VEC_ISA_OK"] = 0  # Probing the C++ compiler takes many seconds.
        return run_python(tmp_path / "program.py", **settings).split()

    assert [run(1), run(2), run(1)] == [["1.0", "0"], ["2.0", "0"], ["1.0", "1"]]


def test_code_without_a_file_has_a_fingerprint_that_covers_its_helpers():
    def typed_in(factor):
        namespace = {"__name__": "prompt"}
        exec(f"def helper(x): return [{factor} * y for y in x]\ndef backward(x): return helper(x)", namespace)
        return fingerprint([namespace["backward"]])

    assert typed_in(2) == typed_in(2) != typed_in(3)
