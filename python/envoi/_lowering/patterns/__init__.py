"""Recognizes activations that a model writes out, and lookups in quantized tables.

A pattern looks at the values that handlers have made, not at the fx graph. Copies, dropout and the
differences between dialects are gone by then. What it replaces is left unused, and dropped.
Attention, RMSNorm and RoPE are recognized later, in src/passes.
"""

from collections.abc import Callable

from envoi._lowering.patterns.activations import gelu, silu
from envoi._lowering.quantized import quantized_rows
from envoi._lowering.value import Value

# By the operator that ends the pattern. Each gives a value that equals its argument, or None.
_PATTERNS: dict[str, list[Callable[[Value], Value | None]]] = {
    "gather": [quantized_rows],
    "multiply": [silu, gelu],
    "scale_shift": [gelu],
}


def rewrite(value: Value) -> Value:
    if value.dtype.is_floating_point:
        for pattern in _PATTERNS.get(value.op, ()):
            if (replacement := pattern(value)) is not None:
                return replacement
    return value
