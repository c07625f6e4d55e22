"""Show the plan for a problem: its tiles, splits, launches, scratch memory and estimated time."""

import argparse

from ..planning import choice
from ..planning.tiles import Choice
from ..runtime import TensorMap, TensorSpec
from ..warming import choose_target
from ..warming.layers import SHAPES
from . import problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weight", type=problem.weight, metavar="OP:SHAPE", help=f"one of {problem.FORMS}")
    parser.add_argument("--rows", type=problem.positive, required=True, metavar="M", help="rows, or tokens")
    problem.add_arguments(parser)


def run(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    choices: list[tuple[Choice, float]] = []
    token = choice.trail.set(choices)
    try:
        with problem.in_force(args, parser):
            target = choose_target(args.target, args.sms)
            launches = problem.layer(args.weight, args).sweep([]).launches((args.rows,), target)
    finally:
        choice.trail.reset(token)
    name, shape = args.weight
    print(f"{name} with M = {args.rows} and {SHAPES[name]} = {','.join(map(str, shape))}")
    print(f"target: sm_{target.arch} with {target.sms} SMs")
    for (tile, ways, cluster, *_), time in choices:
        split = f"K split {ways} ways" if ways > 1 else "K not split"
        split += f", blocks in clusters of {cluster}" * (cluster > 1)
        print(f"product: tile {tile.rows} x {tile.cols}, {split}, estimated {time:.1f} us by a model of the H100")
    for launch in launches:
        print(f"launch: {launch.variant.kernel.__name__}, grid {' x '.join(map(str, launch.grid))}")
    values = [x.tensor if isinstance(x, TensorMap) else x for launch in launches for x in launch.args.addressed]
    memories = {x.memory for x in values if isinstance(x, TensorSpec)}
    print(f"scratch: {sum(memory.scratch_bytes for memory in memories):,} bytes")
    return 0
