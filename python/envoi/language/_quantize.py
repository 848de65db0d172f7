"""Copies a model in another dtype, with its linear layers and its embedding quantized."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers.pytorch_utils import Conv1D

from envoi._core import InputError
from envoi._lowering.packing import pack, unpack

#: The devices' kernels are fast for groups that are a multiple of this.
_FAST_GROUP = 32
#: So many weights are worked on at once, which keeps them in the processor's cache.
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Format:
    bits: int
    group: int
    #: Each is tried as the code of a group's largest weight. Beyond the codes' range it is clipped.
    peaks: tuple[float, ...]


FORMATS = {
    "int8": Format(8, 64, (127.0,)),
    "int4": Format(4, 32, (7.0, 7.4, 7.8, 8.2, 8.6)),
}


@torch.library.custom_op("envoi::dequantize", mutates_args=())  # type: ignore[untyped-decorator]
def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    bits: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Dequantize of src/ir/ops.h, so that PyTorch can trace and run the packed weights."""
    steps = unpack(codes, bits).unflatten(-1, (scales.shape[-1], -1)).float()
    steps -= 2 ** (bits - 1) if zeros is None else zeros[..., None]
    return steps.mul_(scales[..., None]).flatten(-2).to(dtype)


@dequantize.register_fake  # type: ignore[untyped-decorator]
def _(codes: Any, scales: Any, zeros: Any, bits: int, dtype: torch.dtype) -> torch.Tensor:
    return codes.new_empty(*codes.shape[:-1], codes.shape[-1] * 8 // bits, dtype=dtype)


def _best_scales(groups: torch.Tensor, form: Format) -> torch.Tensor:
    """For each row, the scale that leaves the least squared error among those tried.

    There is one more code below zero than above, so the scale's sign sends the peak there.
    """
    middle = 2 ** (form.bits - 1)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    relative = groups / torch.where(peak == 0, 1, -peak)
    best_scale, best_gain = torch.zeros_like(peak), torch.zeros_like(peak)
    for code in form.peaks:
        codes = (relative * code).round_().clamp_(-middle, middle - 1)
        agreement = (codes * relative).sum(1, keepdim=True)
        scale = agreement / codes.square_().sum(1, keepdim=True).clamp_(min=1)
        gain = scale * agreement
        best_scale = torch.where(gain > best_gain, scale, best_scale)
        best_gain = torch.maximum(gain, best_gain)
    return best_scale * -peak


class _Packed(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a weight. `transposed` is for a layer that keeps it as [inputs, outputs]."""

    def __init__(self, weight: torch.Tensor, form: Format, dtype: Any, transposed: bool) -> None:
        super().__init__()
        weight = weight.detach().T if transposed else weight.detach()
        rows, columns = weight.shape
        self.bits = form.bits if columns % 2 == 0 else 8
        self.dtype, self.transposed = dtype, transposed
        group = next(size for size in (form.group, _FAST_GROUP, columns) if columns % size == 0)
        self.register_buffer(
            "codes", torch.empty(rows, columns * self.bits // 8, dtype=torch.uint8)
        )
        self.register_buffer("scales", torch.empty(rows, columns // group, dtype=torch.float16))
        form = form if self.bits == form.bits else FORMATS["int8"]
        middle, step = 2 ** (self.bits - 1), max(_CHUNK // columns, 1)
        for start in range(0, rows, step):
            part = slice(start, start + step)
            groups = weight[part].to("cpu", torch.float32).reshape(-1, group)
            scales = _best_scales(groups, form).half()
            codes = (groups / torch.where(scales == 0, 1, scales)).round_()
            codes = codes.clamp_(-middle, middle - 1).add_(middle).to(torch.uint8)
            self.codes[part] = pack(codes.reshape(-1, columns), self.bits)
            self.scales[part] = scales.view(-1, columns // group)

    def forward(self, placeholder: torch.Tensor) -> torch.Tensor:
        weight = dequantize(self.codes, self.scales, None, self.bits, self.dtype)
        return weight.T if self.transposed else weight


def _pack_layers(model: Any, quantize: str, dtype: torch.dtype) -> dict[str, _Packed]:
    by_weight: dict[int, _Packed] = {}
    layers = {}
    embedding = model.get_input_embeddings()
    # With 4 bits, the layer that gives the logits costs about as much accuracy as all the others.
    output = getattr(model.get_output_embeddings(), "weight", None)
    for name, layer in model.named_modules():
        if not (isinstance(layer, torch.nn.Linear | Conv1D) or layer is embedding):
            continue
        weight = layer.weight
        if is_traceable_wrapper_subclass(weight) or not weight.is_floating_point():
            raise InputError(f"{name} is already quantized, so leave `quantize` out")
        if id(weight) not in by_weight:
            form = FORMATS["int8" if weight is output else quantize]
            by_weight[id(weight)] = _Packed(weight, form, dtype, isinstance(layer, Conv1D))
        layers[name] = by_weight[id(weight)]
        if not layers[name].scales.isfinite().all():
            raise InputError(f"{name} has weights that are not finite, or too large to quantize")
    return layers


def converted(model: Any, dtype: torch.dtype, quantize: str | None) -> Any:
    """`model` stays as it is, and shares the weights that need no change."""
    packed = {} if quantize is None else _pack_layers(model, quantize, dtype)
    replaced = {id(model.get_submodule(name).weight) for name in packed}
    # Buffers keep their dtype, since rotary frequencies are float32 in a model of any.
    copies = {id(buffer): buffer.cpu() for buffer in model.buffers()}
    for weight in model.parameters():
        new = torch.empty(0) if id(weight) in replaced else weight.detach()
        new = new.to(device="cpu", dtype=dtype if new.is_floating_point() else new.dtype)
        copies[id(weight)] = torch.nn.Parameter(new, requires_grad=False)
    result = copy.deepcopy(model, copies)
    for name, weight in packed.items():
        layer = result.get_submodule(name)
        parametrize.register_parametrization(layer, "weight", weight, unsafe=True)
    return result.eval()
