"""From a problem's metadata to launches: `problem` -> `choice` -> `launches`."""

import torch

from ..runtime import Launch, get_options
from ..runtime._torch import fp32_matmul_precision
from . import choice
from .launches import launches_for
from .problem import Problem, simplify


def plan_product(problem: Problem) -> list[Launch]:
    """The launches that compute `problem` under the options in force."""
    if 0 in problem.out.shape:
        return []
    problem, options = simplify(problem), get_options()
    sms = min(problem.out.target.sms, options.max_sms or problem.out.target.sms)
    precision = "tf32" if problem.a.values.dtype == torch.float32 and fp32_matmul_precision() == "tf32" else "ieee"
    return launches_for(problem, choice.choose(problem, sms, options), sms, precision)
