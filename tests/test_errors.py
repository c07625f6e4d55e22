"""A wrong argument raises an error that names it, what came and what was expected, eager or traced."""

import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import torch_jit_ops

from .support.backends import DEVICE, needs_gpu
from .support.compare import assert_near
from .support.samples import BF16, E4M3, F16, F32, F64, SAMPLES, K, M, N, each, named


def new(*shape, dtype=BF16):
    return lambda: torch.empty(shape, dtype=dtype, device=DEVICE)


def strided(shape, strides, dtype=BF16):
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)


GEMM, OUT, QUANTIZE = ("gemm", "plain"), ("gemm_out", "residual"), ("quantize", "rows")
SCALED, SCALED_OUT = ("scaled_gemm", "one-scale"), ("scaled_gemm_out", "residual")
GATED, GATED_FP8 = ("gated_linear", "bf16"), ("gated_linear", "frozen")
TRAINED, FROZEN = ("fp8_linear", "trained"), ("fp8_linear", "frozen")
HUGE = 2**31
NO_TERMS = {"bias": None, "residual": None, "activation": "swiglu"}

# The sample, what changes in it, the error, and its message with `*` for any text.
WRONG = [
    (GEMM, {"a": new(M, K, dtype=torch.int32)}, TypeError, "a is torch.int32; expected torch.bfloat16 or *"),
    (GEMM, {"a": new(M, K, dtype=E4M3)}, TypeError, "a is torch.float8_e4m3fn; expected *"),
    (GEMM, {"b": new(K, N, dtype=F16)}, TypeError, "b is torch.float16; expected torch.bfloat16"),
    (GEMM, {"a": new()}, ValueError, "a has shape []; expected at least 1 dimension*"),
    (GEMM, {"b": new(N, K)}, ValueError, "b has shape [256, 384]; expected K = 384, as a is [48, 384]"),
    (
        GEMM,
        {"a": new(2, M, K), "b": new(3, K, N)},
        ValueError,
        "b has shape [3, 384, 256]; expected batch *[2, 48, 384]",
    ),
    (GEMM, {"bias": new(1, N)}, ValueError, "bias has shape [1, 256]; expected [256]"),
    (GEMM, {"bias": new(N, dtype=F64)}, TypeError, "bias is torch.float64; expected *"),
    (GEMM, {"residual": new(2, M, N)}, ValueError, "residual has shape [2, 48, 256]; expected * to [48, 256]"),
    (GEMM, {"residual": new(N), "activation": "geglu"}, ValueError, "residual has shape [256]; expected *[48, 128]"),
    (GEMM, {"activation": "tanh"}, ValueError, "activation is 'tanh'; expected one of None, 'relu', *"),
    (GEMM, {"b": new(K, 7), "activation": "swiglu"}, ValueError, "activation 'swiglu' got N = 7; expected an even N*"),
    (GEMM, {"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8; expected *"),
    (GEMM, {"a": strided((HUGE, K), (0, 1))}, ValueError, "a has shape [2147483648, 384]; expected *below 2^31"),
    (GEMM, {"b": strided((K, HUGE), (1, 0))}, ValueError, "b has shape [384, 2147483648]; expected *below 2^31"),
    (OUT, {"out": new(N, M)}, ValueError, "out has shape [256, 48]; expected [48, 256]"),
    (OUT, {"out": new(M, N, dtype=torch.int16)}, TypeError, "out is torch.int16; expected *"),
    (OUT, {"out": strided((M, N), (0, 1))}, ValueError, "out has shape * strides [0, 1]; expected no overlap*"),
    (OUT, {"out": strided((M, N), (N - 1, 1))}, ValueError, "out has shape * strides [255, 1]; expected no overlap*"),
    (SCALED_OUT, {"out": strided((M, N), (1, 1))}, ValueError, "out has shape * strides [1, 1]; expected no overlap*"),
    (QUANTIZE, {"x": new(M, K, dtype=F64)}, TypeError, "x is torch.float64; expected *"),
    (QUANTIZE, {"x": strided((HUGE,), (0,))}, ValueError, "x has shape [2147483648]; expected *below 2^31"),
    (QUANTIZE, {"block": [1, 32]}, ValueError, "block is (1, 32); expected (rows, cols), each 1, 128 or -1"),
    (QUANTIZE, {"block": [128]}, ValueError, "block is (128,); expected (rows, cols)*"),
    (QUANTIZE, {"dtype": F16}, TypeError, "dtype is torch.float16; expected torch.float8_e4m3fn or *"),
    (SCALED, {"a": new(M, K)}, TypeError, "a is torch.bfloat16; expected torch.float8_e4m3fn or *"),
    (SCALED, {"a_scale": new(M, K)}, ValueError, "a_scale has shape [48, 384]; expected * 1 or 48, 1 or 3]*"),
    (SCALED, {"a_scale": new(M)}, ValueError, "a_scale has shape [48]; expected *"),
    (SCALED, {"b_scale": new(2, 3)}, ValueError, "b_scale has shape [2, 3]; expected * 1 or 3, 1 or 2 or 256]*"),
    (SCALED, {"b_scale": new(dtype=torch.uint8)}, TypeError, "b_scale is torch.uint8; expected *"),
    (
        SCALED,
        {"b": new(K, 384, dtype=E4M3), "b_scale": new(3, 3), **NO_TERMS},
        ValueError,
        "b_scale has blocks of 128 over gate and up halves of 192, which is ambiguous; expected *gated_linear*",
    ),
    (
        FROZEN,
        {"weight": new(192, K, dtype=E4M3), **NO_TERMS},
        ValueError,
        "weight_scale has blocks of 128 over gate and up halves of 96, which is ambiguous; expected *gated_linear*",
    ),
    (TRAINED, {"x": new(M, K, dtype=F32)}, TypeError, "x is torch.float32; expected torch.bfloat16 or torch.float16"),
    (TRAINED, {"weight": new(K, N)}, ValueError, "weight has shape [384, 256]; expected [384, 384]"),
    (TRAINED, {"weight": new(2, N, K)}, ValueError, "weight has shape [2, 256, 384]; expected [N, 384]"),
    (TRAINED, {"weight_scale": new()}, ValueError, "weight_scale is given; expected None*torch.float32"),
    (FROZEN, {"weight_scale": None}, ValueError, "weight_scale is None; expected the scale of *"),
    (GATED, {"activation": "silu"}, ValueError, "activation is 'silu'; expected one of 'swiglu', *"),
    (GATED, {"w_up": new(N + 8, K)}, ValueError, "w_up has shape [264, 384]; expected [256, 384]"),
    (GATED, {"w_up": new(N, K, dtype=E4M3)}, TypeError, "w_up is torch.float8_e4m3fn; expected torch.bfloat16"),
    (GATED_FP8, {"up_scale": None}, ValueError, "up_scale is None; expected the scale of *"),
]
wrong_calls = pytest.mark.parametrize(
    ("key", "changes", "error", "message"), WRONG, ids=[f"{key[0]}-{message[:30]}" for key, *_, message in WRONG]
)


def prepared(key, changes, grad=False):
    sample = named(*key)
    given = {name: change() if callable(change) else change for name, change in changes.items()}
    return getattr(torch_jit_ops, sample.op), sample.tensors(grad=grad) | sample.options | given


def pattern(message):
    return ".*".join(map(re.escape, message.split("*")))


@wrong_calls
def test_the_error_is_the_same_eager_recording_and_on_fakes(key, changes, error, message):
    function, arguments = prepared(key, changes)
    with pytest.raises(error, match=f"^{pattern(message)}$") as eager:
        function(**arguments)
    with pytest.raises(error) as recording:
        function(**prepared(key, changes, grad=True)[1])
    with FakeTensorMode() as mode, pytest.raises(error) as traced:
        function(**tree_map_only(torch.Tensor, mode.from_tensor, arguments))
    assert str(eager.value) == str(recording.value) == str(traced.value)


@wrong_calls
def test_the_compiler_passes_the_message_on(key, changes, error, message):
    function, arguments = prepared(key, changes)
    torch.compiler.reset()
    with pytest.raises((error, RuntimeError), match=pattern(message.replace("'", "*"))):
        torch.compile(function, fullgraph=True, backend="eager")(**arguments)


@each([sample for sample in SAMPLES if sample.op != "quantize"])
@pytest.mark.parametrize("elsewhere", ["meta", pytest.param("cpu", marks=needs_gpu)])
@pytest.mark.parametrize("grad", [False, True])
def test_a_tensor_on_another_device_is_refused(sample, elsewhere, grad):
    tensors = sample.tensors(grad=grad)
    first, second, *_ = tensors
    sample(tensors)  # A plan for these shapes must not let the next calls through.
    for name, x in tensors.items():
        blamed = f"{second} is on {DEVICE}.*; expected {elsewhere}"
        message = blamed if name == first else f"{name} is on {elsewhere}; expected {DEVICE}"
        with pytest.raises(ValueError, match=f"^{message}.*, like {first}$"):
            sample(tensors | {name: x.to(elsewhere)})
    assert_near(sample(tensors), sample.formula(tensors), sample.precision(tensors))


@each([sample for sample in SAMPLES if sample.op != "quantize"])
@pytest.mark.parametrize("grad", [False, True])
def test_none_for_a_required_tensor_is_refused(sample, grad):
    tensors = sample.tensors(grad=grad)
    for name in [argument.name for argument in sample.overload._schema.arguments if str(argument.type) == "Tensor"]:
        with pytest.raises(TypeError, match=f"^{name} is None; expected a tensor$"):
            sample(tensors | {name: None})


def test_a_dynamic_dimension_of_2_to_the_31_is_refused_when_the_graph_runs():
    torch.compiler.reset()
    compiled = torch.compile(torch_jit_ops.gemm, fullgraph=True, backend="aot_eager")
    few, b = strided((M, K), (0, 1))(), new(K, 0)()
    torch._dynamo.mark_dynamic(few, 0)
    compiled(few, b)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(ValueError, match=r"below 2\^31"):
        compiled(strided((HUGE, K), (0, 1))(), b)
