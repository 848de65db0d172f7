"""Recognizes composites that a model writes out, so that a device can use its kernel for them.

A pattern looks at the values that handlers have made, not at the fx graph. Copies, dropout and the
differences between dialects are gone by then. What it replaces is left unused, and dropped.
"""

from collections.abc import Callable

from envoi._lowering.patterns.activations import gelu, silu
from envoi._lowering.patterns.attention import attention, capped_scores, grouped_values
from envoi._lowering.patterns.rms_norm import narrowed_rms_norm, rms_norm, weighted_rms_norm
from envoi._lowering.patterns.rotary import rotary
from envoi._lowering.quantized import quantized_rows
from envoi._lowering.value import Value

# By the operator that ends the pattern. Each gives a value that equals its argument, or None.
_PATTERNS: dict[str, list[Callable[[Value], Value | None]]] = {
    "cast": [narrowed_rms_norm],
    "divide": [rms_norm],
    "gather": [quantized_rows],
    "matmul": [attention, grouped_values],
    "multiply": [silu, gelu, rms_norm, weighted_rms_norm, rotary],
    "scale_shift": [gelu],
    "tanh": [capped_scores],
}


def rewrite(value: Value) -> Value:
    if value.dtype.is_floating_point:
        for pattern in _PATTERNS.get(value.op, ()):
            if (replacement := pattern(value)) is not None:
                return replacement
    return value
