"""One model in one setting, as every runner gets it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from benchmarks import models

#: Runs the model once and returns its output, as a torch tensor or a NumPy array.
Call = Callable[[], object]


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    small: bool
    device: str
    dtype: torch.dtype
    threads: int
    folder: Path

    @property
    def torch_device(self) -> str:
        return "cuda" if self.device == "cuda" else "cpu"

    def file(self, suffix: str) -> Path:
        """Where a runner keeps what it exports. If the file is there already, it may be reused."""
        size = "small" if self.small else "full"
        dtype = str(self.dtype).removeprefix("torch.")
        return self.folder / f"{self.model}-{size}-{self.batch}-{self.device}-{dtype}{suffix}"

    def reference(self) -> torch.Tensor:
        """Eager PyTorch's output in float32 on the CPU. This must come before the other methods."""
        path = self.file(".reference.pt")
        if not path.exists():
            module, inputs = models.build(self.model, self.batch, small=self.small)
            expected = module(*inputs)
            module, inputs = models.convert(module, inputs, "cpu", self.dtype)
            torch.save(module, self.file(".module.pt"))
            torch.save(inputs, self.file(".inputs.pt"))
            torch.save(expected, path)
        return torch.load(path)

    def module(self, device: str | None = None) -> nn.Module:
        """In the case's dtype, and on its device unless another is named."""
        module = torch.load(self.file(".module.pt"), weights_only=False)
        return module.to(device or self.torch_device)

    def inputs(self, device: str | None = None) -> models.Inputs:
        """Like `module`. Images for a GPU are channels-last, as its libraries prefer."""
        inputs = [x.to(device or self.torch_device) for x in torch.load(self.file(".inputs.pt"))]
        return channels_last(inputs) if self.device == "cuda" else tuple(inputs)


def channels_last(inputs: list[torch.Tensor] | models.Inputs) -> models.Inputs:
    return tuple(x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs)
