"""Copies a model in another dtype, with its linear layers and its embedding quantized."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers.pytorch_utils import Conv1D

from envoi._core import InputError
from envoi.language._quantize import FORMATS, INT4, INT8, Format, dequantize, quantize

_PROBE_LENGTH = 256
#: An input that the probe never stirs still counts for this share of a typical one.
_LEAST_IMPORTANCE = 0.05


class _Packed(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a layer's weight."""

    def __init__(self, layer: Any, form: Format, importance: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.transposed = dtype, isinstance(layer, Conv1D)
        weight = layer.weight.detach()
        codes, scales, self.bits = quantize(
            weight.T if self.transposed else weight, form, importance
        )
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def forward(self, placeholder: torch.Tensor) -> torch.Tensor:
        weight = dequantize(self.codes, self.scales, self.bits, self.dtype)
        return weight.T if self.transposed else weight


class _Widened(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a weight, which is then float32 only while it is in use."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight = layer.weight.detach()

    def forward(self, placeholder: torch.Tensor) -> torch.Tensor:
        return self.weight.to("cpu", torch.float32)


def _copy(model: Any, dtype: torch.dtype, stand_ins: Mapping[str, torch.nn.Module]) -> Any:
    replaced = {id(model.get_submodule(name).weight) for name in stand_ins}
    # Buffers keep their dtype, since rotary frequencies are float32 in a model of any.
    copies = {id(buffer): buffer.cpu() for buffer in model.buffers()}
    for weight in model.parameters():
        new = torch.empty(0) if id(weight) in replaced else weight.detach()
        new = new.to(device="cpu", dtype=dtype if new.is_floating_point() else new.dtype)
        copies[id(weight)] = torch.nn.Parameter(new, requires_grad=False)
    result = copy.deepcopy(model, copies)
    for name, stand_in in stand_ins.items():
        layer = result.get_submodule(name)
        parametrize.register_parametrization(layer, "weight", stand_in, unsafe=True)
    result.set_attn_implementation("sdpa" if result._supports_sdpa else "eager")
    return result.eval()


def _large_layers(model: Any) -> dict[str, Any]:
    embedding = model.get_input_embeddings()
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) or layer is embedding
    }


def _is_quantized(weight: torch.Tensor) -> bool:
    return is_traceable_wrapper_subclass(weight) or not weight.is_floating_point()


def widened(model: Any) -> Any:
    """A copy that computes in float32, and takes little more memory."""
    plain = {name: x for name, x in _large_layers(model).items() if not _is_quantized(x.weight)}
    result = _copy(model, torch.float32, {name: _Widened(layer) for name, layer in plain.items()})
    # Unless it is being traced, the other kind asks whether a cache's offset, here a vector, is 0.
    result.set_attn_implementation("eager")
    return result


def _importances(model: Any, layers: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The mean square of each layer's inputs.

    A few of them are far larger than the rest whatever the text, so random tokens will do.
    """
    found = {}

    def record(name: str, layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        # The first position is left out, since models keep enormous values there.
        squares = inputs[0].flatten(0, -2)[1:].square().mean(0)
        squares += _LEAST_IMPORTANCE * squares.median()
        if squares.isfinite().all() and squares.min() > 0:
            found[name] = squares / squares.mean()

    probe = widened(model)
    for name, layer in layers.items():
        if not isinstance(layer, torch.nn.Embedding):
            probe.get_submodule(name).register_forward_pre_hook(functools.partial(record, name))
    config = model.config.get_text_config()
    length = min(_PROBE_LENGTH, getattr(config, "max_position_embeddings", _PROBE_LENGTH))
    # A vocabulary begins with its commonest tokens.
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(max(config.vocab_size // 8, 1), (1, length), generator=generator)
    with torch.no_grad():
        probe.base_model(input_ids=tokens, use_cache=False)
    return found


def converted(model: Any, dtype: torch.dtype, format_name: str | None) -> Any:
    """`model` stays as it is, and shares the weights that need no change."""
    if format_name is None:
        return _copy(model, dtype, {})
    layers, form = _large_layers(model), FORMATS[format_name]
    for name, layer in layers.items():
        if _is_quantized(layer.weight):
            raise InputError(f"{name} is already quantized, so leave `quantize` out")
    is_probed = form is INT4 and not model.config.is_encoder_decoder
    importances = _importances(model, layers) if is_probed else {}
    # With 4 bits, the layer that gives the logits costs about as much accuracy as all the others.
    output = getattr(model.get_output_embeddings(), "weight", None)
    by_weight: dict[int, _Packed] = {}
    for name, layer in layers.items():
        if id(layer.weight) not in by_weight:
            own = INT8 if layer.weight is output else form
            packed = by_weight[id(layer.weight)] = _Packed(layer, own, importances.get(name), dtype)
            if not packed.scales.isfinite().all():
                raise InputError(
                    f"{name} has weights that are not finite, or too large to quantize"
                )
    return _copy(model, dtype, {name: by_weight[id(x.weight)] for name, x in layers.items()})
