"""Copies a model in another dtype, with its linear layers, experts and embedding quantized."""

import copy
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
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
#: Quantizing warns of a weight that it leaves as it is, if that is this share of them all.
_NOTABLE_SHARE = 0.002
#: The stacks of matrices in a block of experts. All but the last read the block's input.
_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class _Place:
    """Of a matrix, or a stack of them, among a model's parameters."""

    layer: str
    name: str = "weight"
    #: Whether its inputs come before its outputs.
    is_transposed: bool = False

    def weight_in(self, model: Any) -> torch.Tensor:
        return getattr(model.get_submodule(self.layer), self.name)


class _Packed(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a layer's weight."""

    def __init__(
        self,
        weight: torch.Tensor,
        is_transposed: bool,
        form: Format,
        importance: Any,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.dtype, self.is_transposed = dtype, is_transposed
        matrices = weight.detach().mT if is_transposed else weight.detach()
        codes, scales, self.bits = quantize(matrices.flatten(0, -2), form, importance)
        self.register_buffer("codes", codes.unflatten(0, matrices.shape[:-1]))
        self.register_buffer("scales", scales.unflatten(0, matrices.shape[:-1]))

    def forward(self, placeholder: torch.Tensor) -> torch.Tensor:
        weight = dequantize(self.codes, self.scales, self.bits, self.dtype)
        return weight.mT if self.is_transposed else weight


class _Widened(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a weight, which is then float32 only while it is in use."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight.detach()

    def forward(self, placeholder: torch.Tensor) -> torch.Tensor:
        return self.weight.to("cpu", torch.float32)


def _expert_blocks(model: Any) -> dict[str, Any]:
    """Those that transformers can run in several ways, which all hold their weights alike."""
    marks = ("has_gate", "is_transposed", "down_proj")
    return {name: x for name, x in model.named_modules() if all(mark in dir(x) for mark in marks)}


def _copy(model: Any, dtype: torch.dtype, stand_ins: Mapping[_Place, torch.nn.Module]) -> Any:
    replaced = {id(place.weight_in(model)) for place in stand_ins}
    # Buffers keep their dtype, since rotary frequencies are float32 in a model of any.
    copies = {id(buffer): buffer.cpu() for buffer in model.buffers()}
    for weight in model.parameters():
        new = torch.empty(0) if id(weight) in replaced else weight.detach()
        new = new.to(device="cpu", dtype=dtype if new.is_floating_point() else new.dtype)
        copies[id(weight)] = torch.nn.Parameter(new, requires_grad=False)
    result = copy.deepcopy(model, copies)
    for place, stand_in in stand_ins.items():
        layer = result.get_submodule(place.layer)
        parametrize.register_parametrization(layer, place.name, stand_in, unsafe=True)
    result.set_attn_implementation("sdpa" if result._supports_sdpa else "eager")
    if _expert_blocks(result):
        # It looks up each token's experts, which the lowering recognizes.
        result.set_experts_implementation("batched_mm")
    return result.eval()


def _large_weights(model: Any) -> list[_Place]:
    """A router is left out: it is small, and its errors would change which experts run."""
    places, routers = [], set()
    for name, block in _expert_blocks(model).items():
        stacks = [stack for stack in _EXPERT_WEIGHTS if hasattr(block, stack)]
        places += [_Place(name, stack, block.is_transposed) for stack in stacks]
        neighbours = model.get_submodule(name.rpartition(".")[0]).modules()
        routers |= {x for x in neighbours if getattr(x, "out_features", 0) == len(block.down_proj)}
    embedding = model.get_input_embeddings().weight
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, torch.nn.Linear | Conv1D) and layer not in routers
        # An encoder and its decoder each have a layer for the embedding that they share.
        if is_linear or getattr(layer, "weight", None) is embedding:
            places.append(_Place(name, is_transposed=isinstance(layer, Conv1D)))
    return places


def _is_quantized(weight: torch.Tensor) -> bool:
    return is_traceable_wrapper_subclass(weight) or not weight.is_floating_point()


def widened(model: Any) -> Any:
    """A copy that computes in float32, and takes little more memory."""
    weights = {place: place.weight_in(model) for place in _large_weights(model)}
    plain = {place: _Widened(x) for place, x in weights.items() if not _is_quantized(x)}
    result = _copy(model, torch.float32, plain)
    # Unless it is being traced, the other kind asks whether a cache's offset, here a vector, is 0.
    result.set_attn_implementation("eager")
    for block in _expert_blocks(result).values():
        # This way copies no expert's weights, but asks for the whole stack once for each.
        block.config._experts_implementation = "eager"
        block.forward = parametrize.cached()(block.forward)
    return result


def _importances(model: Any, places: list[_Place]) -> dict[_Place, torch.Tensor]:
    """The mean square of each layer's inputs.

    A few of them are far larger than the rest whatever the text, so random tokens will do.
    """
    found = {}

    def record(place: _Place, layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        # The first position is left out, since models keep enormous values there.
        squares = inputs[0].flatten(0, -2)[1:].square().mean(0)
        squares += _LEAST_IMPORTANCE * squares.median()
        if squares.isfinite().all() and squares.min() > 0:
            found[place] = squares / squares.mean()

    probe = widened(model)
    for place in places:
        layer = probe.get_submodule(place.layer)
        if not isinstance(layer, torch.nn.Embedding) and place.name != _EXPERT_WEIGHTS[-1]:
            layer.register_forward_pre_hook(functools.partial(record, place))
    config = model.config.get_text_config()
    length = min(_PROBE_LENGTH, getattr(config, "max_position_embeddings", _PROBE_LENGTH))
    # A vocabulary begins with its commonest tokens.
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(max(config.vocab_size // 8, 1), (1, length), generator=generator)
    with torch.no_grad():
        probe.base_model(input_ids=tokens, use_cache=False)
    return found


def _warn_of_stacks_left_out(model: Any, quantized: set[int]) -> None:
    least = _NOTABLE_SHARE * sum(weight.numel() for weight in model.parameters())
    for name, weight in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        is_stack = weight.ndim == 3 and not isinstance(layer, torch.nn.Conv1d)
        if is_stack and id(weight) not in quantized and weight.numel() > least:
            problem = f"{name} and its like stay in floats, since Envoi does not know their layout"
            warnings.warn(problem, stacklevel=5)
            return


def converted(model: Any, dtype: torch.dtype, format_name: str | None) -> Any:
    """`model` stays as it is, and shares the weights that need no change."""
    if format_name is None:
        return _copy(model, dtype, {})
    weights = {place: place.weight_in(model) for place in _large_weights(model)}
    for place, weight in weights.items():
        if _is_quantized(weight):
            raise InputError(f"{place.layer} is already quantized, so leave `quantize` out")
    form = FORMATS[format_name]
    is_probed = form is INT4 and not model.config.is_encoder_decoder
    importances = _importances(model, list(weights)) if is_probed else {}
    # With 4 bits, the layer that gives the logits costs about as much accuracy as all the others.
    output = getattr(model.get_output_embeddings(), "weight", None)
    by_weight: dict[int, _Packed] = {}
    for place, weight in weights.items():
        if id(weight) not in by_weight:
            own = INT8 if weight is output else form
            packed = _Packed(weight, place.is_transposed, own, importances.get(place), dtype)
            by_weight[id(weight)] = packed
            if not packed.scales.isfinite().all():
                raise InputError(
                    f"{place.layer} has weights that are not finite, or too large to quantize"
                )
    _warn_of_stacks_left_out(model, set(by_weight))
    return _copy(model, dtype, {place: by_weight[id(x)] for place, x in weights.items()})
