"""Process-wide options, shared by all threads so that backward passes and checkpointing see them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypedDict, Unpack, get_args

OnCompile = Literal["allow", "warn", "error"]


class Options(NamedTuple):
    """The options in force. A tuple, because every call hashes it."""

    batch_invariant: bool = False
    max_sms: int | None = None
    on_compile: OnCompile = "allow"
    portable: bool = False


class Changes(TypedDict, total=False):
    batch_invariant: bool
    max_sms: int | None
    on_compile: OnCompile
    portable: bool


current = Options()


def get_options() -> Options:
    """Return the options in force."""
    return current


def set_options(**changes: Unpack[Changes]) -> None:
    """Change options for the whole process.

    Args:
        batch_invariant: A row's bits do not depend on the other rows. K is never split.
        max_sms: Plan for at most this many SMs, or for all of them when None.
        on_compile: "allow", "warn" or "error" when a call has to compile a kernel.
        portable: Use the plain Triton kernels even on Hopper.
    """
    global current
    if unknown := sorted(changes.keys() - Options._fields):
        raise TypeError(f"unknown option {unknown[0]!r}; expected one of {', '.join(Options._fields)}")
    chosen = current._replace(**changes)
    for name in ("batch_invariant", "portable"):
        if not isinstance(getattr(chosen, name), bool):
            raise TypeError(f"{name} is {getattr(chosen, name)!r}; expected True or False")
    if chosen.max_sms is not None and (type(chosen.max_sms) is not int or chosen.max_sms < 1):
        raise ValueError(f"max_sms is {chosen.max_sms!r}; expected a positive integer or None")
    if chosen.on_compile not in get_args(OnCompile):
        raise ValueError(f"on_compile is {chosen.on_compile!r}; expected one of {get_args(OnCompile)}")
    current = chosen


@contextmanager
def options(**changes: Unpack[Changes]) -> Iterator[None]:
    """Apply `set_options` for a block. The change is process-wide, so use it around single-threaded code."""
    global current
    before = current
    set_options(**changes)
    try:
        yield
    finally:
        current = before
