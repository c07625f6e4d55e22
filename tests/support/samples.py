"""Sample calls of every op. A new op needs a row here, and its formula in `formulas`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

from .accuracy import ACTIVATIONS
from .backends import DEVICE
from .formulas import FORMULAS
from .groups import GPT_OSS

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
M, N, K = 48, 256, 384
G, TOP_K = 3, 2


def randn(*shape, dtype=BF16, std=1.0):
    """Drawn on the CPU, so that every device gets the same numbers."""
    return (torch.randn(shape, dtype=F64) * std).to(dtype).to(DEVICE)


def weight(*shape, dtype=BF16):
    return randn(*shape, dtype=dtype, std=max(shape[-1], 1) ** -0.5)


def scales(*shape):
    return (torch.rand(shape) / 16 + 1 / 32).to(DEVICE)


def blocks(extent):
    return -(-extent // 128)


@dataclass(frozen=True)
class Sample:
    """`make(m, n, k)` gives the tensors by name. Those named in `learns` have gradients."""

    op: str
    label: str
    make: Callable
    learns: str = ""
    options: dict = field(default_factory=dict)

    @property
    def overload(self):
        return getattr(torch.ops.dgjit, self.op).default

    @property
    def writes(self):
        return self.op.endswith("_out")

    @property
    def written(self):
        return [argument for argument in ("out", "out_scale") if argument in self.make(0, 0, 0)]

    @property
    def grouped(self):
        return self.op.startswith(("grouped", "masked", "moe"))

    @property
    def other_rows(self):
        """Another M. Each new tile is a kernel to compile for each product, and the grouped ops have many products."""
        return 40 if self.grouped else 144

    @property
    def counts_blocks_of_rows(self):
        """Whether a result has `ceil(M / 128)` rows. PyTorch compiles a dimension of 1 apart from the other sizes."""
        return self.options.get("block", [1])[0] == 128

    @property
    def keeps_its_bits_when_recorded(self):
        """A gate with options is then a step of its own, which gets a rounded input."""
        return "limit" not in self.options

    def tensors(self, m=M, n=N, k=K, *, grad=False):
        made = self.make(m, n, k)
        return {name: x.requires_grad_(grad and name in self.learns.split()) for name, x in made.items()}

    def row_dims(self):
        """For each tensor that has M, its dimension."""
        few, more = self.tensors(2), self.tensors(3)
        return {name: dim for name, x in few.items() for dim in range(x.dim()) if x.shape[dim] != more[name].shape[dim]}

    def __call__(self, tensors):
        result = self.overload(**tensors, **self.options)
        return tensors["out"] if self.writes else result

    def formula(self, tensors):
        wide = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
        return FORMULAS[self.op.removesuffix("_out")](**wide, **self.options)

    def precision(self, tensors):
        """The error of a result or a derivative over its largest element: a few roundings in the coarsest dtype."""
        dtypes = {x.dtype for x in tensors.values() if x.is_floating_point()} | {self.options.get("out_dtype", F64)}
        first = next(x for name, x in tensors.items() if name != "out")
        quantizes = "fp8" in self.op or "out_scale" in tensors or (E4M3 in dtypes and first.dtype != E4M3)
        if quantizes:  # Gradients are quantised too.
            return torch.finfo(E4M3).eps
        dtypes = {BF16 if dtype.itemsize == 1 else dtype for dtype in dtypes}
        return max(torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 64) for dtype in dtypes)


def _linear(m, n, k, dtype=BF16):
    return {"a": randn(m, k, dtype=dtype), "b": weight(n, k, dtype=dtype).t()}


def _terms(m, n, dtype=BF16, gated=False):
    return {"bias": randn(n, dtype=dtype), "residual": randn(m, n // 2 if gated else n, dtype=dtype)}


def _fp8_operands(m, n, k):
    operands = {"a": randn(m, k, dtype=E4M3, std=16), "b": randn(n, k, dtype=E4M3).t()}
    return operands | {"a_scale": scales(m, blocks(k)), "b_scale": scales(blocks(n), blocks(k)).t()}


def _one_scale(m, n, k):
    return _fp8_operands(m, n, k) | {"a_scale": scales(1, 1), "b_scale": scales()}


def _trained(m, n, k):
    return {"x": randn(m, k), "weight": weight(n, k, dtype=F32)}


def _frozen(m, n, k):
    return {"x": randn(m, k), "weight": randn(n, k, dtype=E4M3), "weight_scale": scales(blocks(n), blocks(k))}


def _two_weights(m, n, k, dtype=BF16):
    return {"x": randn(m, k, dtype=dtype), "w_gate": weight(n, k, dtype=dtype), "w_up": weight(n, k, dtype=dtype)}


def _two_frozen(m, n, k):
    gate, up = _frozen(m, n, k), _frozen(m, n, k)
    weights = {"w_gate": gate["weight"], "w_up": up["weight"]}
    return {"x": gate["x"], **weights, "gate_scale": gate["weight_scale"], "up_scale": up["weight_scale"]}


def _mixed(m, n, k):
    return {"a": randn(2, m, k, dtype=F16), "b": weight(n, k, dtype=F16).t(), **_terms(m, n, F32)}


def _accumulating(operands):
    return lambda m, n, k: {"out": randn(m, n), **operands(m, n, k), "residual": randn(m, n)}


def _with_terms(operands, **how):
    return lambda m, n, k: operands(m, n, k) | _terms(m, n, **how)


def _input(m, _, k):
    return {"x": randn(m, k)}


def _integers(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def _offsets(end):
    """The middle group is empty."""
    return _integers(end // 3, end // 3, end)


def _row_groups(m, n, k, dtype=BF16):
    return {"a": randn(m, k, dtype=dtype), "b": weight(G, n, k, dtype=dtype).mT, "offsets": _offsets(m)}


def _with_tail(m, n, k, dtype=BF16):
    """A quarter of the rows lie past the last group."""
    terms = {"bias": randn(G, n, dtype=dtype), "residual": randn(m, n // 2, dtype=dtype)}
    return _row_groups(m, n, k, dtype) | {"offsets": _offsets(m - m // 4)} | terms


def _k_groups(m, n, k, dtype=BF16):
    """As in a weight's gradient, the tokens are the depth."""
    operands = {"a": weight(m, k, dtype=dtype).t(), "b": randn(m, n, dtype=dtype), "offsets": _offsets(m)}
    return operands | {"bias": randn(G, n, dtype=dtype), "residual": randn(k, n, dtype=dtype)}


def _frozen_groups(m, n, k):
    operands = {"a": randn(m, k), "b": randn(G, n, k, dtype=E4M3).mT, "offsets": _offsets(m)}
    return operands | {"b_scale": scales(G, blocks(n), blocks(k)).mT, "bias": randn(G, n)}


def _fp8_row_groups(m, n, k):
    return _frozen_groups(m, n, k) | {"a": randn(m, k, dtype=E4M3, std=16), "a_scale": scales(m, blocks(k))}


def _fp8_k_groups(m, n, k):
    return _fp8_operands(m, n, k) | {"offsets": _offsets(k), "bias": randn(G, n)}


def _masked(m, n, k):
    operands = {"a": randn(G, m, k), "b": weight(G, n, k).mT, "counts": _integers(m // 3, 0, m)}
    return {"out": randn(G, m, n), **operands, "bias": randn(G, n)}


def _masked_fp8(m, n, k):
    operands = {"a": randn(G, m, k, dtype=E4M3, std=16), "b": randn(G, n, k, dtype=E4M3).mT}
    operands |= {"a_scale": scales(G, m, blocks(k)), "b_scale": scales(G, blocks(n), blocks(k)).mT}
    out, out_scale = randn(G, m, n // 2, dtype=E4M3), scales(G, m, blocks(n // 2))
    return {"out": out, **operands, "counts": _integers(m // 3, 0, m), "out_scale": out_scale}


def _ids(m):
    """-1 is a remote expert."""
    return torch.randint(-1, G, (m, TOP_K)).to(DEVICE)


def _routed(m, k, dtype=BF16):
    shares = torch.rand(m, TOP_K).to(DEVICE, torch.promote_types(dtype, F32))
    return {"x": randn(m, k, dtype=dtype), "expert_ids": _ids(m), "expert_weights": shares}


def _experts(m, n, k, dtype=BF16):
    weights = {"w_up": weight(G, n, k, dtype=dtype), "w_down": weight(G, k, n // 2, dtype=dtype)}
    biases = {"up_bias": randn(G, n, dtype=dtype), "down_bias": randn(G, k, dtype=dtype)}
    return _routed(m, k, dtype) | weights | biases


def _frozen_experts(m, n, k):
    weights = {"w_up": randn(G, 2, n // 2, k, dtype=E4M3), "w_down": randn(G, k, n // 2, dtype=E4M3)}
    up_scale, down_scale = scales(G, 2, blocks(n // 2), blocks(k)), scales(G, blocks(k), blocks(n // 2))
    return _routed(m, k) | weights | {"up_scale": up_scale, "down_scale": down_scale}


def _pairs(m):
    return {"weights": scales(m, TOP_K), "positions": torch.randperm(m * TOP_K).view(m, TOP_K).to(DEVICE, torch.int32)}


_OF_EXPERTS = "x expert_weights w_up w_down up_bias down_bias"
GELU, SILU, SWIGLU = ({"activation": name} for name in ("gelu", "silu", "swiglu"))
SAMPLES = [
    Sample("gemm", "plain", _linear, "a b"),
    Sample("gemm", "swiglu", _with_terms(_linear, gated=True), "a b bias residual", SWIGLU),
    Sample("gemm", "fp32-terms", _mixed, "a b bias residual", GELU),
    Sample("gemm", "out-dtype", _linear, "a b", {"out_dtype": F32}),
    Sample("gemm_out", "residual", _accumulating(_linear)),
    Sample("gated_linear", "bf16", _two_weights, "x w_gate w_up"),
    Sample("gated_linear", "frozen", _two_frozen, "x", {"activation": "geglu"}),
    Sample("quantize", "rows", _input, options={"block": [1, 128]}),
    Sample("quantize", "blocks", _input, options={"block": [128, 128], "dtype": E5M2, "power_of_two": True}),
    Sample("scaled_gemm", "blocks", _with_terms(_fp8_operands), "bias residual", SILU),
    Sample("scaled_gemm", "one-scale", _with_terms(_one_scale), "bias residual"),
    Sample("scaled_gemm_out", "residual", _accumulating(_fp8_operands)),
    Sample("fp8_linear", "trained", _trained, "x weight"),
    Sample("fp8_linear", "swiglu", _with_terms(_trained, gated=True), "x weight bias residual", SWIGLU),
    Sample("fp8_linear", "frozen", _with_terms(_frozen), "x bias residual", GELU),
    Sample("grouped_gemm", "rows", _row_groups, "a b"),
    Sample("grouped_gemm", "tail", _with_tail, "a b bias residual", SWIGLU),
    Sample("grouped_gemm", "along-k", _k_groups, "a b bias residual"),
    Sample("grouped_gemm", "fp8-rows", _fp8_row_groups, "bias", SILU),
    Sample("grouped_gemm", "fp8-along-k", _fp8_k_groups, "bias"),
    Sample("grouped_gemm", "frozen", _frozen_groups, "a bias"),
    Sample("grouped_gemm_out", "residual", _accumulating(_row_groups)),
    Sample("masked_gemm_out", "bf16", _masked),
    Sample("masked_gemm_out", "fp8-out", _masked_fp8, options=SWIGLU | {"expected_rows": 16}),
    Sample("moe", "biases", _experts, _OF_EXPERTS),
    # The model's own limit, which nothing here reaches: near one, rounding switches a gradient on or off.
    Sample("moe", "gpt-oss", _experts, _OF_EXPERTS, GPT_OSS | {"limit": 7.0}),
    Sample("moe", "frozen", _frozen_experts, "x expert_weights"),
]
LEARNING = [sample for sample in SAMPLES if sample.learns]


def _fp8_backward(m, n, k):
    saved = {"x": randn(k, m, dtype=E4M3).t(), "x_scale": scales(blocks(m) * blocks(k))}
    return {"grad": randn(m, n), "weight": weight(n, k, dtype=F32), **saved}


def _siblings(m, n, k):
    x, w0, w1, scale0, scale1 = _two_frozen(m, n, k).values()
    return {"x": x, "w0": w0, "scale0": scale0, "w1": w1, "scale1": scale1}


_NO_SCALE = {"weight_scale": None}
PRIVATE = [
    Sample(
        "_grouped_gemm_saving", "tail", _with_tail, "a b bias residual", SWIGLU | {"a_scale": None, "b_scale": None}
    ),
    Sample("_sort_pairs", "ids", lambda m, *_: {"ids": _ids(m)}, options={"experts": G}),
    Sample("_scatter_tokens", "weighted", lambda m, _, k: {"x": randn(m, k), **_pairs(m)}, "x weights"),
    Sample("_combine_pairs", "weighted", lambda m, _, k: {"y": randn(m * TOP_K, k), **_pairs(m)}, "y weights"),
    Sample("_gemm_saving", "swiglu", _with_terms(_linear, gated=True), "a b bias residual", SWIGLU),
    Sample("_gated_linear_saving", "frozen", _two_frozen, "x", {"activation": "geglu"}),
    Sample("_scaled_gemm_saving", "blocks", _with_terms(_fp8_operands), "bias residual", SILU),
    Sample("_fp8_linear_saving", "frozen", _with_terms(_frozen), "x bias residual", GELU | {"keeps_x": False}),
    Sample(
        "_fp8_linear_saving",
        "swiglu",
        _with_terms(_trained, gated=True),
        "x weight bias residual",
        SWIGLU | _NO_SCALE | {"keeps_x": True},
    ),
    Sample("_fp8_linear_gradients", "both", _fp8_backward, options={"of_x": True}),
    Sample("_gate_gradients", "plain", lambda m, n, k: _linear(m, n, k) | {"gate": randn(m, n), "up": randn(m, n)}),
    Sample("_sibling_linears", "frozen", _siblings, options={"bias0": None, "bias1": None}),
]


def _exact(a, b, residual=None, activation=None):
    """A tiny float64 `gemm`, for numerical derivatives. It has a bias where it has a residual."""
    terms = {} if residual is None else {"bias": (b[-1] if len(b) > 1 else 1,), "residual": residual}
    shapes = {"a": a, "b": b, **terms}

    def make(*_):
        return {name: randn(*shape, dtype=F64) for name, shape in shapes.items()}

    return Sample("gemm", f"{a}@{b}-{activation}".replace(" ", ""), make, " ".join(shapes), {"activation": activation})


SHAPED = [
    _exact((3, 2), (2, 4)),
    _exact((3,), (3,), (), "silu"),
    _exact((3,), (3, 4), (2,), "swiglu"),
    _exact((2, 3), (3,), (2,)),
    _exact((3,), (2, 3, 4), (4,)),
    _exact((2, 2, 3), (3,)),
    _exact((2, 1, 2, 3), (3, 3, 2), (3, 1, 2)),
    Sample("gated_linear", "fp64", lambda *_: _two_weights(3, 2, 3, F64), "x w_gate w_up"),
    Sample("grouped_gemm", "fp64-tail", lambda *_: _with_tail(4, 2, 2, F64), "a b bias residual", SWIGLU),
    Sample("grouped_gemm", "fp64-along-k", lambda *_: _k_groups(3, 2, 2, F64), "a b bias residual", SILU),
    Sample("moe", "fp64-clamped", lambda *_: _experts(3, 4, 2, F64), _OF_EXPERTS, GPT_OSS),
]
EXACT = SHAPED + [_exact((3, 2), (2, 4), (3, 1), activation) for activation in ACTIVATIONS if activation]


def each(samples):
    """Run a test once for each of `samples`."""
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: f"{sample.op}-{sample.label}")


def named(op, label):
    return next(sample for sample in SAMPLES if (sample.op, sample.label) == (op, label))
