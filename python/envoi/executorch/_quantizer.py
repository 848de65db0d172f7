"""Tells PT2E where to quantize, so that the cpu device runs the layers in int8."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import (
    HistogramObserver,
    PerChannelMinMaxObserver,
    PlaceholderObserver,
)
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationConfig,
    QuantizationSpec,
    Quantizer,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from envoi._core import InputError
from envoi._quantizing.layers import Layer, find_activations

_SMALLEST_SCALE = 2**-24


class EnvoiQuantizer(Quantizer):  # type: ignore[misc]
    """For `prepare_pt2e`: int8 weights and uint8 inputs, for each linear layer and convolution.

    Nothing else is rounded, since the kernels take in the activation functions and sums that
    follow them. With `dynamic`, linear layers find their input's range in each call, and
    convolutions stay in floats.
    """

    def __init__(self, *, dynamic: bool = False) -> None:
        super().__init__()
        self._global: QuantizationConfig | None = self.config(dynamic=dynamic)
        self._by_name: dict[str, QuantizationConfig | None] = {}

    @staticmethod
    def config(*, dynamic: bool = False) -> QuantizationConfig:
        """A scale for each input tensor, and a symmetric one for each output of a weight."""
        observer = PlaceholderObserver if dynamic else HistogramObserver
        activation = QuantizationSpec(
            dtype=torch.uint8,
            observer_or_fake_quant_ctr=observer.with_args(eps=_SMALLEST_SCALE),
            quant_min=0,
            quant_max=255,
            qscheme=torch.per_tensor_affine,
            is_dynamic=dynamic,
        )
        weight = QuantizationSpec(
            dtype=torch.int8,
            observer_or_fake_quant_ctr=PerChannelMinMaxObserver.with_args(eps=_SMALLEST_SCALE),
            quant_min=-127,
            quant_max=127,
            qscheme=torch.per_channel_symmetric,
            ch_axis=0,
        )
        return QuantizationConfig(activation, None, weight, None)

    def set_global(self, config: QuantizationConfig | None) -> Self:
        """For the layers that no name covers. None keeps them in floats."""
        self._global = _checked(config)
        return self

    def set_module_name(self, name: str, config: QuantizationConfig | None) -> Self:
        """For the layers inside a module, such as "blocks.0.mlp". The longest name wins."""
        self._by_name[name] = _checked(config)
        return self

    def annotate(self, model: GraphModule) -> GraphModule:
        """Marks the operands that PT2E is to quantize."""
        nodes = model.graph.nodes
        modules = {name for node in nodes for name in _modules_around(node)}
        if unknown := sorted(self._by_name.keys() - modules):
            raise InputError(f"set_module_name: the model runs no module named {unknown[0]!r}")
        stored = {node: node.target for node in model.graph.find_nodes(op="get_attr")}
        for activation in find_activations(nodes, stored):
            configs = [self._config_of(layer) for layer in activation.layers]
            for layer, config in zip(activation.layers, configs, strict=True):
                if config is not None:
                    _annotate_layer(layer, config)
            if configs[0] is not None and None not in configs:
                for node, operand in activation.residuals:
                    _annotate(node, {operand: configs[0].input_activation})
        return model

    def validate(self, model: GraphModule) -> None:
        """Envoi runs whatever PT2E makes of the annotations."""

    def _config_of(self, layer: Layer) -> QuantizationConfig | None:
        names = [name for name in _modules_around(layer.node) if name in self._by_name]
        config = self._by_name[max(names, key=len)] if names else self._global
        is_dynamic = config is not None and config.input_activation.is_dynamic
        return None if is_dynamic and layer.spatial_rank > 0 else config


def _checked(config: Any) -> QuantizationConfig | None:
    specs = [getattr(config, name, None) for name in ("input_activation", "weight")]
    if config is not None and not all(isinstance(spec, QuantizationSpec) for spec in specs):
        raise InputError("a config must be None, or have specs for input_activation and weight")
    return config


def _modules_around(node: Node) -> Iterator[str]:
    """A list of modules is never called, so each part of a path counts."""
    for path, _ in node.meta.get("nn_module_stack", {}).values():
        parts = path.removeprefix("L['self'].").split(".")
        yield from (".".join(parts[: count + 1]) for count in range(len(parts)))


def _annotate_layer(layer: Layer, config: QuantizationConfig) -> None:
    weight = config.weight
    if layer.is_transposed and weight.ch_axis is not None:
        weight = dataclasses.replace(weight, ch_axis=1 - weight.ch_axis)
    _annotate(layer.node, {layer.input: config.input_activation, layer.weight: weight})


def _annotate(node: Node, specs: dict[Node, QuantizationSpec]) -> None:
    annotation = node.meta.setdefault(Q_ANNOTATION_KEY, QuantizationAnnotation(_annotated=True))
    annotation.input_qspec_map = specs | annotation.input_qspec_map
