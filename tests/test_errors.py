"""A wrong argument raises an error that names it, what came and what was expected, eager or traced."""

import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import torch_jit_ops

from .support.backends import DEVICE, needs_gpu
from .support.compare import assert_near
from .support.samples import BF16, E4M3, F16, F32, F64, SAMPLES, G, K, M, N, each, named


def new(*shape, dtype=BF16):
    return lambda: torch.empty(shape, dtype=dtype, device=DEVICE)


def strided(shape, strides, dtype=BF16):
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)


GEMM, OUT, QUANTIZE = ("gemm", "plain"), ("gemm_out", "residual"), ("quantize", "rows")
SCALED, SCALED_OUT = ("scaled_gemm", "one-scale"), ("scaled_gemm_out", "residual")
GATED, GATED_FP8 = ("gated_linear", "bf16"), ("gated_linear", "frozen")
TRAINED, FROZEN = ("fp8_linear", "trained"), ("fp8_linear", "frozen")
ROWS, ALONG_K, FP8_ALONG_K = [("grouped_gemm", label) for label in ("rows", "along-k", "fp8-along-k")]
FROZEN_ROWS, GROUPED_OUT = ("grouped_gemm", "frozen"), ("grouped_gemm_out", "residual")
MASKED, MASKED_FP8 = ("masked_gemm_out", "bf16"), ("masked_gemm_out", "fp8-out")
MOE, MOE_FP8 = ("moe", "biases"), ("moe", "frozen")
I32 = torch.int32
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
    (ROWS, {"a": new(2, M, K)}, ValueError, "a has shape [2, 48, 384]; expected [M, K]"),
    (ROWS, {"b": new(2, K, N)}, ValueError, "b has shape [2, 384, 256]; expected [3, 384, 256]"),
    (ROWS, {"b": new(G, K, N, dtype=F16)}, TypeError, "b is torch.float16; expected torch.bfloat16 or *"),
    (ROWS, {"offsets": new(G)}, TypeError, "offsets is torch.bfloat16; expected torch.int32 or *"),
    (ROWS, {"offsets": new(G, 1, dtype=I32)}, ValueError, "offsets has shape [3, 1]; expected [G]"),
    (ROWS, {"bias": new(N)}, ValueError, "bias has shape [256]; expected [3, 256]"),
    (ROWS, {"a_scale": new()}, ValueError, "a_scale is given; expected None*"),
    (ALONG_K, {"b": new(K, N)}, ValueError, "b has shape [384, 256]; expected [48, 256]"),
    (ALONG_K, {"offsets": new(4097, dtype=I32)}, ValueError, "offsets has 4097 groups; expected at most 4096"),
    (FP8_ALONG_K, {"a": new(M, K), "a_scale": None}, TypeError, "a is torch.bfloat16; expected torch.float8*"),
    (FROZEN_ROWS, {"b_scale": None}, ValueError, "b_scale is None; expected the scale of *"),
    (FROZEN_ROWS, {"b_scale": new(2, 3, 2)}, ValueError, "the batch of b_scale has shape [2]; expected * to [3]"),
    (GROUPED_OUT, {"out": new(G, M, N)}, ValueError, "out has shape [3, 48, 256]; expected [48, 256]"),
    (GROUPED_OUT, {"out": strided((M, N), (0, 1))}, ValueError, "out has shape *; expected no overlap*"),
    (MASKED, {"a": new(M, K)}, ValueError, "a has shape [48, 384]; expected [G, capacity, K]"),
    (MASKED, {"counts": new(2, dtype=I32)}, ValueError, "counts has shape [2]; expected [3]"),
    (MASKED, {"out_scale": new(G, M, 2, dtype=F32)}, ValueError, "out_scale is given; expected None*"),
    (MASKED_FP8, {"out_scale": None}, ValueError, "out_scale is None; expected a place for *"),
    (MASKED_FP8, {"out_scale": new(G, M, 1)}, TypeError, "out_scale is torch.bfloat16; expected torch.float32"),
    (MASKED_FP8, {"out_scale": strided((G, M, 1), (0, 1, 1), F32)}, ValueError, "out_scale has *no overlap*"),
    (MOE, {"x": new(1, M, K)}, ValueError, "x has shape [1, 48, 384]; expected [T, H]"),
    (MOE, {"expert_ids": new(M, 2)}, TypeError, "expert_ids is torch.bfloat16; expected torch.int32 or *"),
    (MOE, {"expert_weights": new(M, 3)}, ValueError, "expert_weights has shape [48, 3]; expected [48, 2]"),
    (MOE, {"activation": "gelu"}, ValueError, "w_up has shape [3, 256, 384]; expected [3, 128, 384]"),
    (MOE, {"w_down": new(4097, K, 0)}, ValueError, "w_down has 4097 groups; expected at most 4096"),
    (MOE, {"down_bias": new(K)}, ValueError, "down_bias has shape [384]; expected [3, 384]"),
    (MOE, {"limit": 0.0}, ValueError, "limit is 0.0; expected a positive number or None"),
    (MOE, {"activation": "geglu", "alpha": 2.0}, ValueError, "alpha is 2.0; expected 1 for *"),
    (MOE_FP8, {"interleaved": True}, ValueError, "w_up has shape [3, 2, 128, 384]; expected [E, 2I, H]"),
    (MOE_FP8, {"down_scale": None}, ValueError, "down_scale is None; expected the scale of *"),
    (MOE_FP8, {"up_scale": new(2, 1, 3)}, ValueError, "up_scale has shape [2, 1, 3]; expected four dimensions*"),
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


@each([named(*ROWS), named(*MASKED), named(*MOE)])
@pytest.mark.parametrize("grad", [False, True])
def test_too_many_groups_are_refused_when_a_graph_with_a_dynamic_count_runs(sample, grad):
    torch.compiler.reset()
    compiled = torch.compile(getattr(torch_jit_ops, sample.op), fullgraph=True, backend="aot_eager")
    tensors = sample.tensors(16, 32, 64)
    for name in [name for name, x in tensors.items() if len(x) == G]:
        tensors[name] = tensors[name].new_zeros((4097, *tensors[name].shape[1:]))
        torch._dynamo.mark_dynamic(tensors[name], 0)
    for name in sample.learns.split():
        tensors[name].requires_grad_(grad)
    with pytest.raises(ValueError, match=r"^(offsets|counts|w_down) has 4097 groups"):  # Tracing would wrap the error.
        compiled(**tensors)
