"""How the built-in ops use `jit_op`: their planners handle any strides, and read every number."""

import functools

from ..runtime import jit_op

define = functools.partial(jit_op, strided=True, static=True)
