"""Traces a transformers model as one step on a cache of fixed length."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from envoi._core import UnsupportedError
from envoi._lowering.patching import replacing
from envoi.language._errors import reported_as
from envoi.language._memory import Cache, Shapes, memories
from envoi.language._recurrent import traceable_recurrences

#: An input, with its dynamic axes.
Example = tuple[torch.Tensor, dict[int, Any]]


@dataclass(frozen=True)
class CacheForm:
    layers: list[Shapes]
    #: Whether the model is given its causal mask, since it cannot make one for such a cache.
    needs_mask: bool = False


def cache_name(model: Any) -> str:
    """Of the argument and the result's field, which transformers 5 renames along the way."""
    parameters = inspect.signature(model.forward).parameters
    return next((x for x in ("cache", "cache_params") if x in parameters), "past_key_values")


def hiding(is_seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask that is added to scores."""
    return torch.where(is_seen, torch.zeros((), dtype=dtype), -torch.inf)


@contextlib.contextmanager
def _expanding_before_caching(model: Any, cache: Cache) -> Iterator[None]:
    """Latent attention would otherwise expand its whole cache in every step."""
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            if hasattr(layer, "expand_kv"):
                cache.layers[layer.layer_idx].expand = layer.expand_kv
                stack.enter_context(replacing(layer, "expand_kv", lambda *expanded: expanded))
        yield


class LanguageStep(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, form: CacheForm, length: int, dtype: Any) -> None:
        super().__init__()
        self.model, self.length, self.dtype = model, length, dtype
        self.needs_mask = form.needs_mask
        self.cache = memories(form.layers, dtype)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.run({"input_ids": tokens}, positions)

    def run(self, inputs: dict[str, Any], positions: torch.Tensor) -> torch.Tensor:
        cache = Cache(self.cache, self.length, positions[0])
        inputs = {**inputs, "position_ids": positions, cache_name(self.model): cache}
        if self.needs_mask:
            is_seen = torch.arange(self.length) <= positions[:, None, :, None]
            inputs["attention_mask"] = hiding(is_seen, self.dtype)
        with traceable_recurrences(self.model), _expanding_before_caching(self.model, cache):
            output = self.model(use_cache=True, logits_to_keep=1, **inputs)
        return output.logits[:, -1].float()

    def examples(self) -> Iterator[Example]:
        count = Dim("tokens", min=1, max=self.length)
        for _ in range(2):
            yield torch.zeros(1, 2, dtype=torch.int64), {1: count}

    def methods(self) -> dict[str, Any]:
        """The module of each of the program's methods. All have `examples`, and share the cache."""
        return {"forward": self}


class PictureStep(LanguageStep):
    """A row of `embeddings` takes the place of its token's own, unless it is all zeros."""

    def forward(  # type: ignore[override]
        self, tokens: torch.Tensor, positions: torch.Tensor, embeddings: torch.Tensor
    ) -> torch.Tensor:
        own = self.model.get_input_embeddings()(tokens)
        is_given = (embeddings != 0).any(2, keepdim=True)
        merged = torch.where(is_given, embeddings.to(own.dtype), own)
        return self.run({"inputs_embeds": merged}, positions)

    def examples(self) -> Iterator[Example]:
        tokens, positions = super().examples()
        width = self.model.get_input_embeddings().embedding_dim
        yield from (tokens, positions, (torch.zeros(1, 2, width), tokens[1]))


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """They take much of the time of tracing, and would only name lines of transformers."""
    config = torch.fx.config
    before = getattr(config, "do_not_emit_stack_traces", False)
    config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        config.do_not_emit_stack_traces = before


def trace(step: LanguageStep) -> dict[str, ExportedProgram]:
    problem = f"torch cannot export {type(step.model).__name__} with a cache"
    programs = {}
    with (
        torch.no_grad(),
        _without_stack_traces(),
        reported_as(UnsupportedError, problem, briefly=True),
    ):
        for name, module in step.methods().items():
            inputs, dynamic = zip(*module.examples(), strict=True)
            programs[name] = torch.export.export(module, inputs, dynamic_shapes=dynamic)
    return programs
