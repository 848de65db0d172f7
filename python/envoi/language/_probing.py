"""Finds what a model caches by running it, since configurations name these sizes in many ways."""

from dataclasses import replace
from typing import Any

import torch

from envoi._core import UnsupportedError
from envoi.language._errors import reported_as
from envoi.language._tracing import CacheForm, LanguageStep, cache_name

_TOLERANCE = 1e-3
_FULL_ATTENTION = "DynamicLayer"
#: The layers of transformers' cache that hold only keys and values, histories and recurrent states.
_KNOWN_LAYERS = {
    _FULL_ATTENTION,
    "DummyLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionLayer",
}


def _run_in_steps(
    model: Any, tokens: torch.Tensor, form: CacheForm, length: int
) -> tuple[torch.Tensor, CacheForm]:
    step = LanguageStep(model, form, length, torch.float32)
    for positions in torch.arange(tokens.shape[1])[None].tensor_split(2, 1):
        logits = step(tokens[0, positions], positions)
    return logits, replace(form, layers=[memory.shapes() for memory in step.cache])


def cache_form(model: Any, length: int) -> CacheForm:
    """Runs a float32 model on a few tokens, at once and then in two steps, which must agree."""
    name = type(model).__name__
    tokens = torch.arange(1, 6)[None]
    problem = f"{name} does not run with a cache of fixed length"
    with torch.no_grad(), reported_as(UnsupportedError, problem, briefly=True):
        output = model(input_ids=tokens, use_cache=True)
        layers = getattr(getattr(output, cache_name(model), None), "layers", None)
        if not layers:
            raise UnsupportedError(f"{name} does not keep its state in transformers' cache")
        kinds = {type(layer).__name__ for layer in layers}
        if unknown := sorted(kinds - _KNOWN_LAYERS):
            raise UnsupportedError(f"{name} has a cache with a {unknown[0]}, which Envoi lacks")
        empty = CacheForm([{}] * len(layers))
        try:
            actual, form = _run_in_steps(model, tokens, empty, length)
        except (RuntimeError, TypeError):
            # It may take the cache's length for a number, which only its mask needs.
            if kinds != {_FULL_ATTENTION}:
                raise
            actual, form = _run_in_steps(model, tokens, replace(empty, needs_mask=True), length)
    expected = output.logits[:, -1]
    if (actual - expected).abs().max() > _TOLERANCE * expected.abs().max():
        raise UnsupportedError(f"{name} gives other logits with a cache of fixed length")
    return form
