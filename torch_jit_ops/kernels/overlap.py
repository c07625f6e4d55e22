"""Dependent launch (sm_90 and newer): a kernel sets itself up while the previous one is still running."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous(DEPENDENT: tl.constexpr) -> None:
    """Comes before any access to global memory."""
    if DEPENDENT:
        gdc_wait()


@triton.jit
def let_next_start(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def let_next_start_if(condition: tl.tensor) -> None:
    if condition:
        gdc_launch_dependents()
