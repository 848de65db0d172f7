"""Traces a transformers model as one step on a cache of fixed length."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from transformers import cache_utils

from envoi._core import UnsupportedError
from envoi.language._errors import reported_as

#: The heads and the width of a layer's keys, and of its values.
LayerShape = tuple[tuple[int, int], tuple[int, int]]

#: An input, with its dynamic axes.
Example = tuple[torch.Tensor, dict[int, Any]]

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_TOLERANCE = 1e-3


class _Memory(torch.nn.Module):  # type: ignore[misc]
    """One layer's keys and values. A sliding window keeps them all, so that it can roll back."""

    def __init__(self, shape: LayerShape, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        for name, (heads, width) in zip(("keys", "values"), shape, strict=True):
            self.register_buffer(name, torch.zeros(1, heads, length, width, dtype=dtype))


class _Layer(cache_utils.StaticLayer):  # type: ignore[misc]
    """Writes at given positions. transformers' own layer appends, and keeps a count as state."""

    def __init__(self, memory: _Memory, positions: torch.Tensor) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.keys, self.values, self.is_initialized = memory.keys, memory.values, True
        self.max_cache_len = memory.keys.shape[2]
        self.positions = positions

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.keys.index_copy_(2, self.positions, keys)
        self.values.index_copy_(2, self.positions, values)
        return self.keys, self.values

    def get_seq_length(self) -> torch.Tensor:
        """A mask adds this to each query's number. It is a vector, since positions may repeat."""
        return self.positions - torch.arange(self.positions.shape[0])


def _cache(memories: torch.nn.ModuleList, positions: torch.Tensor) -> Any:
    return cache_utils.Cache(layers=[_Layer(memory, positions) for memory in memories])


def _cache_name(model: Any) -> str:
    """Of the argument and the result's field, which transformers 5 renames along the way."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _memories(shapes: list[LayerShape], length: int, dtype: torch.dtype) -> torch.nn.ModuleList:
    return torch.nn.ModuleList(_Memory(shape, length, dtype) for shape in shapes)


class LanguageStep(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, shapes: list[LayerShape], length: int, dtype: Any) -> None:
        super().__init__()
        self.model, self.length = model, length
        self.cache = _memories(shapes, length, dtype)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        cache = {_cache_name(self.model): _cache(self.cache, positions[0])}
        output = self.model(
            input_ids=tokens, position_ids=positions, use_cache=True, logits_to_keep=1, **cache
        )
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
        heads = (config.decoder_attention_heads, config.d_model // config.decoder_attention_heads)
        shapes = [(heads, heads)] * config.decoder_layers
        super().__init__(model, shapes, length, dtype)
        self.audio = _memories(shapes, config.max_source_positions, dtype)
        self.dtype = dtype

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
            _cache(self.cache, positions[0]), cache_utils.Cache(layers=[])
        )
        if encoded is None:
            cache.is_updated = dict.fromkeys(range(len(self.audio)), True)
            encoded = torch.zeros(1, 0, self.model.config.d_model, dtype=self.dtype)
        cache.cross_attention_cache = _cache(self.audio, torch.arange(encoded.shape[1]))
        output = self.model.model.decoder(
            input_ids=tokens,
            position_ids=positions,
            encoder_hidden_states=encoded,
            use_cache=True,
            **{_cache_name(self.model): cache},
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


def cache_shapes(model: Any, length: int) -> list[LayerShape]:
    """Runs a float32 model on a few tokens, since configurations name these sizes in many ways.

    It runs them as a step too, which must agree: a model may assume that its cache is always full.
    """
    name = type(model).__name__
    tokens = torch.arange(1, 4)[None]
    problem = f"{name} does not run with a cache of fixed length"
    with torch.no_grad(), reported_as(UnsupportedError, problem, briefly=True):
        output = model(input_ids=tokens, use_cache=True)
        layers = getattr(getattr(output, _cache_name(model), None), "layers", None)
        if not layers or any(type(x) not in _PLAIN_LAYERS or x.keys is None for x in layers):
            raise UnsupportedError(f"{name} has layers that do not cache plain keys and values")
        shapes = [(tuple(x.keys.shape[1::2]), tuple(x.values.shape[1::2])) for x in layers]
        positions = torch.tensor([[0, 1, 2, 2]])
        step = LanguageStep(model, shapes, length, torch.float32)
        expected, actual = output.logits[:, -1], step(tokens[0, positions], positions)
    if (actual - expected).abs().max() > _TOLERANCE * expected.abs().max():
        raise UnsupportedError(f"{name} gives other logits with a cache of fixed length")
    return shapes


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
