"""Models with dynamic sizes, and the sizes that a server would send them."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from benchmarks import models

Sizes = tuple[int, int]
NAMES = ("minilm", "bert_base", "resnet50", "segformer")


@dataclass(frozen=True)
class Traffic:
    module: nn.Module
    make_inputs: Callable[[Sizes], models.Inputs]
    dynamic_shapes: list[dict[int, Any]]
    calls: list[Sizes]
    #: The sizes that the model is exported with, and that keep coming after the calls.
    usual: Sizes


class Segmenter(nn.Module):
    """SegFormer-B0, with one tensor as its result."""

    def __init__(self, small: bool) -> None:
        from transformers import SegformerConfig, SegformerForSemanticSegmentation

        super().__init__()
        config = SegformerConfig(num_labels=150, depths=[1 if small else 2] * 4)
        self.network = SegformerForSemanticSegmentation(config)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.network(pixel_values=pixels).logits


def _texts(sizes: Sizes) -> models.Inputs:
    """As a tokenizer pads a batch: one text is full length, and the others are shorter."""
    batch, tokens = sizes
    lengths = torch.randint(tokens // 2, tokens, (batch, 1))
    lengths[0] = tokens
    return torch.randint(200, sizes), (torch.arange(tokens) < lengths).long()


def _picture(sizes: Sizes) -> models.Inputs:
    return (torch.randn(1, 3, *sizes),)


def build(name: str, *, small: bool = False) -> Traffic:
    """One of NAMES, in float32 on the CPU."""
    choose = random.Random(0)
    torch.manual_seed(0)
    if name == "segformer":
        module = Segmenter(small).eval().requires_grad_(False)
    else:
        module = models.build(name, small=small)[0]
    if isinstance(module, models.TextEncoder):
        axes = {0: Dim("batch", min=1, max=32), 1: Dim("length", min=2, max=512)}
        calls = [(choose.randint(1, 32), choose.randint(8, 512)) for _ in range(500)]
        return Traffic(module, _texts, [axes, axes], calls, (4, 100))
    calls = [(choose.randint(160, 640), choose.randint(160, 640)) for _ in range(200)]
    return Traffic(module, _picture, [{2: Dim.AUTO, 3: Dim.AUTO}], calls, (360, 480))
