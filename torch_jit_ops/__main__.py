"""The command line, `python -m torch_jit_ops`. Each command's module has `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from .bench import command as bench
from .commands import cache, explain, info, warmup

COMMANDS = {"info": info, "warmup": warmup, "explain": explain, "cache": cache, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_jit_ops")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    return COMMANDS[args.command].run(args, subparsers.choices[args.command])


if __name__ == "__main__":
    sys.exit(main())
