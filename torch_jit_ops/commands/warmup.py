"""Build every kernel that some weights need over a range of rows, for this GPU or for another machine's."""

import argparse

from ..warming import warmup
from . import problem


def _rows(text: str) -> range:
    first, dash, last = text.rpartition("-")
    if not (rows := range(problem.positive(first) if dash else 1, problem.positive(last) + 1)):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected FIRST-LAST with the smaller number first")
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", nargs="+", type=problem.weight, metavar="OP:SHAPE", help=f"any of {problem.FORMS}")
    add("--rows", type=_rows, required=True, metavar="[FIRST-]LAST", help="the range of M, such as 16384 or 64-512")
    add("--backward", action="store_true", help="cover training instead of inference")
    add("--out", metavar="FOLDER", help="also write the kernels here, for another machine's DGJIT_CACHE_DIR")
    add("--jobs", type=problem.positive, help="processes (default: one for each core)")
    problem.add_arguments(parser)


def run(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    with problem.in_force(args, parser):
        done = warmup(
            [problem.layer(given, args) for given in args.weights],
            rows=args.rows,
            backward=args.backward,
            target=args.target,
            sms=args.sms,
            folder=args.out,
            jobs=args.jobs,
        )
    print(f"{done.kernels} kernels are ready; {done.compiled} were compiled, in {done.seconds:.1f} s.")
    return 0
