"""The benchmark command: all of it that runs without a GPU, and one case that needs one."""

import json
import math
import os
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import torch_jit_ops
from torch_jit_ops.__main__ import main
from torch_jit_ops.bench import command, conditions, dense, experts, grouped, host, models, peers, report, timing
from torch_jit_ops.bench.apart import measure_apart
from torch_jit_ops.bench.case import OURS, OWN, Case, Contest, Result, Rival, copies_needed, worst_row_error
from torch_jit_ops.bench.draw import Drawn, draw
from torch_jit_ops.bench.figures import Goal, figure, summarize
from torch_jit_ops.bench.suites import SUITES

from .support.backends import needs_gpu
from .support.compiling import without_codegen


class StrictDeepGemm:
    """Multiplies as DeepGEMM does, and refuses any layout that it would reject or rearrange."""

    def set_pdl(self, enabled):
        pass

    def __getattr__(self, name):
        def product(a, b, out, *layout, compiled_dims):
            if "fp8" in name:
                assert a[1].stride()[-2:] == (1, math.ceil(a[0].shape[-2] / 4) * 4)
                assert b[1].is_contiguous()
                a, b = torch_jit_ops.dequantize(*a), torch_jit_ops.dequantize(*b)
            assert not layout or layout[0].dtype == torch.int32
            if name.endswith("contiguous"):
                a, b = a.unflatten(0, (-1, 128)), b[layout[0][::128]]
            out.copy_((a.float() @ b.float().mT).reshape(out.shape))
            for group, count in enumerate(layout[0] if name.endswith("masked") else ()):
                out[group, count:] = math.nan

        return product


def strict_scaled_mm(a, b, a_scale, b_scale, out_dtype):
    """`torch._scaled_mm` with the strides that it demands on sm_90. A CPU has neither of these scale forms."""
    assert a.is_contiguous()
    assert b.t().is_contiguous()
    if a_scale.shape[1] == 1:
        assert a_scale.is_contiguous()
        assert b_scale.is_contiguous()
    else:
        assert a_scale.stride() == (1, len(a))
        assert b_scale.stride() == (1, math.ceil(len(b_scale) / 4) * 4)
    return (torch_jit_ops.dequantize(a, a_scale) @ torch_jit_ops.dequantize(b, b_scale)).to(out_dtype)


@pytest.fixture
def gpu_peers(monkeypatch):
    monkeypatch.setattr(peers, "deep_gemm", StrictDeepGemm)
    monkeypatch.setattr(peers, "scaled_mm", strict_scaled_mm)


def checked(case):
    result = Result(case.label)
    return [rival.name for rival in timing.Run(case.contest("cpu"), result).rivals], result


MODEL = experts.Model(experts=8, top_k=2, hidden=128, inner=128)
TINY = [
    *[Case(name, build, (5, 256, 384)) for name, build in command.OPS.items()],
    *[Case(f"quantize {block}", dense.quantize, (256, 384, block)) for block in ((1, 128), (128, 1), (1, -1))],
    *[Case(f"grouped fp8={fp8}", grouped.forward, (3, 110, 128, 256, fp8)) for fp8 in (False, True)],
    *[Case(layout, dense.drawn_gemm, (Drawn(8, 24, 16, layout, 2),)) for layout in ("nn", "nt", "tn", "tt")],
    *[
        Case(under.__name__, partial(under, dense.gemm), (5, 256, 384))
        for under in (conditions.portable, conditions.batch_invariant, conditions.sustained)
    ],
    Case("grouped backward", grouped.backward, (3, 10, 128, 256)),
    Case("moe", experts.layer, (MODEL, 1, False, False)),
    Case("skewed FP8 moe", experts.layer, (MODEL, 16, True, True)),
]


@pytest.mark.usefixtures("gpu_peers")
@pytest.mark.parametrize("case", TINY, ids=lambda case: case.label)
def test_every_rival_gives_the_reference(case):
    names, result = checked(case)
    assert result.dropped == {}
    assert len(names) > 1


@pytest.mark.usefixtures("gpu_peers")
@pytest.mark.parametrize("case", SUITES["host"].cases, ids=lambda case: case.group)
def test_host_cases_are_timed(case, monkeypatch):
    monkeypatch.setattr(host, "CALLS", 1)
    monkeypatch.setattr(host, "NEW_SHAPES", 2)
    result = timing.measure(case, "cpu")
    assert (result.errors, result.dropped) == ([], {})
    assert result.time(OURS) > 0


TINY_MODEL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 16}
TINY_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("suite", "group"),
    [("llama", "training"), ("llama-fp8", "decoding"), ("qwen3-moe", "decoding"), ("gpt2-bert-training", "bert fp32")],
)
def test_model_cases_are_checked_and_timed(suite, group, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(models, "REST_FACTOR", 0)
    (case,) = [case for case in SUITES[suite].cases if case.group == group]
    (workload,) = case.args
    sizes = TINY_MODEL | (TINY_EXPERTS if suite == "qwen3-moe" else {})
    workload = replace(workload, layers=1, tokens=min(workload.tokens, 8), sizes=sizes)
    with without_codegen():
        result = timing.measure(replace(case, args=(workload, [{"dgjit.force": True}])), "cpu")
    assert (result.errors, result.dropped) == ([], {})
    assert list(result.times) == [OURS, peers.COMPILED, models.EAGER]


def test_a_draw_depends_on_its_seed_and_covers_every_form():
    problems = draw(1, 200, fp8=False)
    assert problems == draw(1, 200, fp8=False) != draw(2, 200, fp8=False)
    assert {problem.layout for problem in problems} == {"nn", "nt", "tn", "tt"}
    for trait in (lambda x: x.half, lambda x: x.batch > 1, lambda x: x.m % 2, lambda x: x.m > 8192):
        assert {bool(trait(problem)) for problem in problems} == {False, True}


def crashing(_):
    os._exit(3)


def timed_by_its_process(_):
    return Contest([Rival(OURS, lambda _: torch.ones(2))], lambda: torch.ones(2), timer=lambda *_: os.getpid() / 1e6)


def test_a_case_that_crashes_its_process_does_not_stop_the_others():
    crashed, timed = measure_apart([Case("a", crashing), Case("b", timed_by_its_process)], 2, "cpu")
    assert crashed.errors == ["its process died or hung; the status is 3"]
    assert (timed.label, timed.errors) == ("b", [])
    assert round(timed.time(OURS)) not in (0, os.getpid())


def test_a_bad_peer_is_dropped_while_our_failure_is_an_error():
    ones = torch.ones(4, 4)
    rivals = [Rival(OURS, lambda _: ones * math.nan), Rival("off", lambda _: 2 * ones)]
    rivals += [Rival("broken", lambda _: 1 / 0), Rival("good", lambda _: ones)]
    names, result = checked(Case("", lambda _: Contest(rivals, lambda: ones)))
    assert names == ["good"]
    assert [reason.partition(":")[0] for reason in result.dropped.values()] == ["wrong", "wrong", "refuses"]
    assert len(result.errors) == 1
    assert Goal("mean", 1).verdict([result]) == "error"


def test_one_wrong_row_is_not_averaged_away():
    reference = torch.randn(4096, 64)
    assert worst_row_error(reference.index_fill(0, torch.tensor([7]), 0), reference) > 0.5


def test_a_replay_goes_round_1_gb_of_weights_a_whole_number_of_times():
    assert copies_needed(4096 * 4096, torch.device("cuda")) == 60
    assert [timing.calls_per_replay(*each) for each in [(10e-6, 12), (100e-6, 14), (2e-3, 1)]] == [60, 14, 2]


RESULTS = [
    Result("a", times={OURS: {"": 10}, "x": {"on": 20, "off": 30}, "y": {"": 40}}),
    Result("b", times={OURS: {"": 10}, "x": {"on": 5}}, dropped={"y": "refuses: no"}),
]


def test_figures_take_the_best_variant_of_the_best_peer():
    assert [(each.peer, each.cases) for each in summarize(RESULTS)] == [("best peer", 2), ("x", 2), ("y", 1)]
    best = figure(RESULTS, "")
    assert (best.mean, best.worst, best.worst_case) == (pytest.approx(1), 0.5, "b")
    goals = [Goal("mean", 3, peer="y"), Goal("worst", 0.7), Goal("time", 11), Goal("mean", 1, peer="absent")]
    assert [goal.verdict(RESULTS) for goal in goals] == ["met", "missed", "met", "not measured"]


@pytest.mark.parametrize("name", SUITES)
def test_every_goal_is_about_cases_of_its_suite(name):
    for goal in SUITES[name].goals:
        assert goal.group in {case.group for case in SUITES[name].cases}
        assert goal.subject in OWN


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[(["--shape", shape], "expected M,N,K") for shape in ("1,2", "0,2,3", "1,-2,3", "a,b,c", "1,2,3,4")],
        (["fp4"], "expected all or one of bf16"),
        (["--op", "swiglu"], "there is none"),
        (["--shape", "1,2,3", "--op", "rowwise", "--dtype", "fp32"], "expected bf16"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


@pytest.fixture
def pretended(monkeypatch):
    """The command on a pretended GPU, where each case gives `pretended.result`."""
    state = SimpleNamespace(result=RESULTS[1])
    monkeypatch.setattr(command, "torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True)))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some GPU")
    monkeypatch.setattr(command, "processes_that_fit", lambda: 0)
    monkeypatch.setattr(command, "measure", lambda _: state.result)
    return state


@pytest.mark.usefixtures("pretended")
def test_each_suite_gets_a_table_json_and_a_plot(tmp_path, capsys):
    assert main(["bench", "fp8", "--shape", "1,2,3", "--dtype", "fp16", "--out", str(tmp_path)]) == 0
    page = (tmp_path / "fp8.md").read_text()
    assert page in capsys.readouterr().out
    assert "| b | 10.0 | 5.0 | refuses | 0.500 |" in page
    assert "| at least 1.03 | 0.500 | missed |" in page
    assert json.loads((tmp_path / "gemm-fp16.json").read_text())["environment"] == report.environment()
    assert (tmp_path / "fp8.png").read_bytes().startswith(b"\x89PNG")


def test_model_suites_compile_together(pretended, monkeypatch, tmp_path):
    batches = []
    monkeypatch.setattr(command, "measure_apart", lambda cases, _: batches.append(cases) or [RESULTS[0]] * len(cases))
    assert main(["bench", "llama", "odd", "qwen3-moe", "--out", str(tmp_path)]) == 0
    assert batches == [[*SUITES["llama"].cases, *SUITES["qwen3-moe"].cases]]
    assert ["| a |" in (tmp_path / f"{name}.md").read_text() for name in ("odd", "qwen3-moe")] == [False, True]


def test_our_error_sets_the_status_and_a_missing_matplotlib_is_named(pretended, monkeypatch, tmp_path, capsys):
    pretended.result = Result("a", errors=["ours wrong"])
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "odd", "--out", str(tmp_path)]) == 1
    assert "**Error** in a: ours wrong" in (tmp_path / "odd.md").read_text()
    assert "matplotlib is missing" in capsys.readouterr().err


@needs_gpu
def test_a_shape_is_timed_end_to_end(tmp_path):
    assert main(["bench", "--shape", "16,2048,2048", "--out", str(tmp_path)]) == 0
    (result,) = json.loads((tmp_path / "gemm-bf16.json").read_text())["results"]
    assert result["times"][OURS][""] > 0
    assert result["times"][peers.CUBLAS][""] > 0
