"""`torch.compile(model, backend="dgjit")`: Inductor, with its products sent to `torch.ops.dgjit`.

`backend` hangs its passes on Inductor's hooks: `products` replaces what `policy` accepts; `activations`, `sums` and
`gate_gradients` fuse what follows a product into it; and `siblings` joins layers on one input. `lowering` then writes
the calls, for stock Inductor too.
"""

from .reporting import Decision, Report, report

__all__ = ["Decision", "Report", "report"]
