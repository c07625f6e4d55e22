"""The arguments that `warmup` and `explain` share: an op's details, the GPU and the options."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ..runtime.settings import options
from ..warming.layers import SHAPES, Layer

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FORMS = ", ".join(f"{name}:{shape}" for name, shape in SHAPES.items())


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a positive integer")
    return int(text)


def weight(text: str) -> tuple[str, Sequence[int]]:
    name, _, shape = text.partition(":")
    if name not in SHAPES or not shape:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected one of {FORMS}")
    return name, [positive(size) for size in shape.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dtype", choices=DTYPES, default="bf16", help="of the activations (default: %(default)s)")
    add("--fp8", action=argparse.BooleanOptionalAction, help="FP8 weights (default: for fp8_linear and scaled_gemm)")
    add("--bias", action="store_true", help="the calls have a bias")
    add("--residual", action="store_true", help="the calls have a residual")
    add("--activation", help="such as gelu or swiglu")
    add("--target", help="a GPU that need not be here, such as sm_90 (default: this machine's)")
    add("--sms", type=positive, help="the target's SM count (default: that of a typical one)")
    add("--max-sms", type=positive, help="the option max_sms")
    add("--batch-invariant", action="store_true", help="the option batch_invariant")
    add("--portable", action="store_true", help="the option portable")


def layer(given: tuple[str, Sequence[int]], args: argparse.Namespace) -> Layer:
    keywords = {"activation": args.activation} if args.activation else {}
    return Layer(*given, dtype=DTYPES[args.dtype], fp8=args.fp8, bias=args.bias, residual=args.residual, **keywords)


@contextmanager
def in_force(args: argparse.Namespace, parser: argparse.ArgumentParser) -> Iterator[None]:
    """Apply the options, and report what the ops refuse as an error of usage."""
    try:
        with options(batch_invariant=args.batch_invariant, max_sms=args.max_sms, portable=args.portable):
            yield
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        parser.error(str(error))
