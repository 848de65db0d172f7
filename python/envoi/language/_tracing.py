"""Traces a transformers model as one step on a cache of fixed length."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from transformers import cache_utils

from envoi._core import UnsupportedError
from envoi._lowering.patching import replacing
from envoi.language._errors import reported_as
from envoi.language._memory import Cache, Memory, Shapes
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


def _memories(layers: list[Shapes], dtype: torch.dtype) -> torch.nn.ModuleList:
    return torch.nn.ModuleList(Memory(shapes, dtype) for shapes in layers)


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
        self.cache = _memories(form.layers, dtype)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        cache = Cache(self.cache, self.length, positions[0])
        inputs = {"input_ids": tokens, "position_ids": positions, cache_name(self.model): cache}
        if self.needs_mask:
            is_seen = torch.arange(self.length) <= positions[:, None, :, None]
            inputs["attention_mask"] = torch.where(
                is_seen, torch.zeros((), dtype=self.dtype), -torch.inf
            )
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


class SpeechStep(LanguageStep):
    """Encodes new audio if it is given any, and decodes. An empty batch of audio costs nothing."""

    def __init__(self, model: Any, length: int, dtype: Any) -> None:
        config = model.config
        heads = config.decoder_attention_heads

        def layers(positions: int) -> list[Shapes]:
            shape = (1, heads, positions, config.d_model // heads)
            return [{"keys": shape, "values": shape}] * int(config.decoder_layers)

        super().__init__(model, CacheForm(layers(length)), length, dtype)
        self.audio = _memories(layers(config.max_source_positions), dtype)

    def forward(  # type: ignore[override]
        self, tokens: torch.Tensor, positions: torch.Tensor, features: torch.Tensor
    ) -> torch.Tensor:
        return self.decode(tokens, positions, self.encode(features).flatten(0, 1)[None])

    def encode(self, features: torch.Tensor) -> torch.Tensor:
        return self.model.model.encoder(features.to(self.dtype)).last_hidden_state

    def decode(
        self, tokens: torch.Tensor, positions: torch.Tensor, encoded: torch.Tensor | None
    ) -> torch.Tensor:
        """Without `encoded`, it only reads the audio's cache."""
        # The audio's cache is set afterwards, or its layers would count as filled, and stay so.
        cache = cache_utils.EncoderDecoderCache(
            Cache(self.cache, self.length, positions[0]), cache_utils.Cache(layers=[])
        )
        if encoded is None:
            cache.is_updated = dict.fromkeys(range(len(self.audio)), True)
            encoded = torch.zeros(1, 0, self.model.config.d_model, dtype=self.dtype)
        cache.cross_attention_cache = Cache(
            self.audio, self.model.config.max_source_positions, torch.arange(encoded.shape[1])
        )
        output = self.model.model.decoder(
            input_ids=tokens,
            position_ids=positions,
            encoder_hidden_states=encoded,
            use_cache=True,
            **{cache_name(self.model): cache},
        )
        return self.model.proj_out(output.last_hidden_state[:, -1]).float()

    def examples(self) -> Iterator[Example]:
        yield from super().examples()
        # torch would take an example with a batch of 0 or 1 for a fixed one.
        yield self.features(2), {0: Dim("clips", min=0, max=2)}

    def features(self, clips: int) -> torch.Tensor:
        encoder, config = self.model.model.encoder, self.model.config
        frames = config.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0]
        return torch.zeros(clips, config.num_mel_bins, frames)

    def methods(self) -> dict[str, Any]:
        return {"forward": self, "encode": _Encode(self), "decode": _Decode(self)}


class _Half(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, step: SpeechStep) -> None:
        super().__init__()
        self.step = step


class _Encode(_Half):
    """Fills the audio's cache, and gives the encoder's output."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        encoded = self.step.encode(features)
        layers = self.step.model.model.decoder.layers
        for layer, memory in zip(layers, self.step.audio, strict=True):
            attention = layer.encoder_attn
            for cache, project in (
                (memory.keys, attention.k_proj),
                (memory.values, attention.v_proj),
            ):
                cache.copy_(project(encoded).unflatten(2, (cache.shape[1], -1)).transpose(1, 2))
        return encoded.float()

    def examples(self) -> Iterator[Example]:
        yield self.step.features(1), {}


class _Decode(_Half):
    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.step.decode(tokens, positions, None)

    def examples(self) -> Iterator[Example]:
        return LanguageStep.examples(self.step)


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
