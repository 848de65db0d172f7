"""Rotary embeddings whose frequencies change once a text has grown beyond some length.

The keys that are cached by then would be wrong, so a program's cache ends at that length.
"""

from typing import Any

from envoi._core import UnsupportedError


def _changes(kind: str) -> bool:
    return "dynamic" in kind or kind == "longrope"


def fixed_length(config: Any, limit: int, wanted: object) -> int:
    """`limit` is the configuration's own, which is where dynamic frequencies begin to change."""
    rotation = getattr(config, "rope_parameters", None) or {}
    for each in (rotation, *rotation.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            length = each["original_max_position_embeddings"]
            if isinstance(wanted, int) and wanted > length:
                raise UnsupportedError(
                    f"this model's longrope embeddings change after {length} tokens, so "
                    "cache_length can be no more than that"
                )
            limit = min(limit, length)
    return limit


def fixed(model: Any) -> Any:
    """Changes a model so that it keeps the frequencies of a short text."""
    for layer in model.modules():
        kinds = getattr(layer, "rope_type", None)
        by_prefix = {f"{x}_": kinds[x] for x in kinds} if isinstance(kinds, dict) else {"": kinds}
        for prefix, kind in by_prefix.items():
            if isinstance(kind, str) and _changes(kind):
                setattr(
                    layer, f"{prefix}inv_freq", getattr(layer, f"{prefix}original_inv_freq").clone()
                )
                layer.rope_type = (
                    {**layer.rope_type, prefix[:-1]: "default"} if prefix else "default"
                )
    return model
