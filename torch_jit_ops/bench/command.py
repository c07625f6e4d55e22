"""Time the ops beside the peers that are installed, and write tables, JSON and plots."""

import argparse
import gc
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

from . import dense, layers, report
from .apart import measure_apart
from .case import Contest
from .plot import plot
from .precompile import precompile, processes_that_fit
from .suites import SUITES, Shape, Suite, drawn_suites, shaped
from .timing import measure

DEFAULT_SUITE = "bf16"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
ANY_DTYPE = {"gemm": dense.gemm, "bias_gelu": layers.bias_gelu, "swiglu": layers.swiglu, "residual": layers.residual}
OPS: dict[str, Callable[..., Contest]] = {
    **ANY_DTYPE,
    "scaled_gemm": dense.scaled_gemm,
    "rowwise": dense.rowwise,
    "fp8_linear": dense.fp8_linear,
    "train_gemm": layers.train_gemm,
    "train_fp8_linear": layers.train_fp8_linear,
}


def _shape(text: str) -> Shape:
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 3 or 0 in sizes:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected M,N,K, three positive integers such as 16,4096,7168")
    return sizes[0], sizes[1], sizes[2]


def _suite(name: str) -> str:
    if name != "all" and name not in SUITES:
        raise argparse.ArgumentTypeError(f"got {name!r}; expected all or one of {', '.join(SUITES)}")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", type=_suite, help=f"all, or any of {', '.join(SUITES)} (default: {DEFAULT_SUITE})")
    add("--shape", action="append", type=_shape, default=[], metavar="M,N,K", help="time [M, K] x [N, K]; repeatable")
    add("--op", choices=OPS, help="what to time on the shapes (default: gemm)")
    add("--dtype", choices=DTYPES, help=f"of the shapes' operands, for {', '.join(ANY_DTYPE)} (default: bf16)")
    add("--seed", type=int, default=0, help="of the shapes in the suites random and random-fp8 (default: 0)")
    add("--out", type=Path, default=Path("bench-results"), help="folder for the results (default: %(default)s)")
    add("--jobs", type=int, default=12, help="processes that compile first; 0 if caches are warm (default: 12)")


def chosen_suites(args: argparse.Namespace, parser: argparse.ArgumentParser) -> dict[str, Suite]:
    if (args.op or args.dtype) and not args.shape:
        parser.error("--op and --dtype describe the shapes of --shape, and there is none")
    names = SUITES if "all" in args.suites else args.suites or ([] if args.shape else [DEFAULT_SUITE])
    known = SUITES | drawn_suites(args.seed)
    suites = {name: known[name] for name in names}
    if args.shape:
        op, dtype = args.op or "gemm", args.dtype or "bf16"
        if op not in ANY_DTYPE and dtype != "bf16":
            parser.error(f"--dtype is {dtype}; expected bf16, since {op} is timed on bf16 inputs and results")
        cases = shaped(OPS[op], args.shape, "", *[DTYPES[dtype]] * (op in ANY_DTYPE))
        suites[f"{op}-{dtype}"] = Suite(f"{op} in {dtype} (M, N, K)", cases)
    return suites


def run(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    """The status is 1 without a GPU, or if one of our ops failed. A missed goal is only reported."""
    suites = chosen_suites(args, parser)
    if not torch.cuda.is_available():
        print("bench needs an NVIDIA GPU, and PyTorch finds none. Nothing was timed.", file=sys.stderr)
        return 1
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out is not a usable folder: {error}")
    machine, failures = report.environment(), 0
    processes = min(args.jobs, processes_that_fit())
    apart = iter(measure_apart([case for suite in suites.values() if suite.apart for case in suite.cases], processes))
    precompile([case for suite in suites.values() if not suite.apart for case in suite.cases], processes)
    for name, suite in suites.items():
        gc.freeze()  # Each case starts with a collection, which need not walk through PyTorch's modules.
        results = [next(apart) if suite.apart else measure(case) for case in tqdm(suite.cases, name, unit="case")]
        gc.unfreeze()
        failures += sum(bool(result.errors) for result in results)
        print(report.write(args.out / name, suite, results, machine), flush=True)
        try:
            plot(args.out / f"{name}.png", f"{suite.title}\n{machine['GPU']}", results)
        except ImportError:
            print("There is no plot, as matplotlib is missing: pip install 'torch-jit-ops[plot]'", file=sys.stderr)
    print(f"The results are in {args.out}." + f" Our ops failed in {failures} of the cases." * bool(failures))
    return int(bool(failures))
