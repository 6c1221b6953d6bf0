"""What a checkpoint of our own networks shows that no metric does. Elsewhere these give NaN."""

import math
import re

import numpy as np

from jaxrl.analysis.diagnosis.history import History
from jaxrl.support.components import is_users


def largest_bias(run: History) -> float:
    """Of the policy. Biases start at 0, so this is how far training has moved it."""
    if run.config.init_from or is_users(run.config.network.kind):
        return math.nan
    names = (n for n in run.checkpoint if re.fullmatch(r"params/policy_\w+/.*bias", n))
    return max(
        (float(np.abs(run.checkpoint[name]).max(initial=0)) for name in names), default=math.nan
    )


def input_size(run: History) -> float:
    """The typical size of the largest number that the network is given.

    A weight's gradient is its input times its bias's gradient, and Adam keeps the mean square of
    both. So inputs need not be logged, and training pays nothing.
    """
    if run.config.network.kind not in ("mlp", "gru"):
        return math.nan
    for name, squares in run.checkpoint.items():
        if match := re.fullmatch(r"(optimizer/nu/\w*torso/Dense_0/)kernel", name):
            of_biases = run.checkpoint[match[1] + "bias"].sum(dtype=float)
            if of_biases > 1e-25:  # Below that, float32 has lost the squares.
                return math.sqrt(squares.sum(axis=-1, dtype=float).max() / of_biases)
    return math.nan
