"""`torch.compile(model, backend="dgjit")`: Inductor, with its products sent to `torch.ops.dgjit`.

`backend` hangs its passes on Inductor's hooks: `products` replaces what `policy` accepts, `activations` and `sums` fuse
what follows a product into it, and `siblings` shares work. `lowering` then writes the calls, for stock Inductor too.
"""

from .reporting import Decision, Report, report

__all__ = ["Decision", "Report", "report"]
