"""A model with an operator that Envoi lacks and ExecuTorch's portable kernels have."""

import torch

GEOMETRY = ([2], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, True, True])


class Unlowerable(torch.nn.Module):
    OPERATOR = "aten.convolution_backward.default"
    #: The lines of `forward` that call it.
    LINES = ("first = torch.ops.aten.convolution_backward(", "second = torch.ops.aten.convolution_")

    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(2, 2, 1).requires_grad_(False)

    def forward(self, x):
        weight = self.convolution.weight
        y = self.convolution(x).roll(1, 2)
        first = torch.ops.aten.convolution_backward(y, x, weight, *GEOMETRY)[0].tanh()
        second = torch.ops.aten.convolution_backward(first, x, weight, *GEOMETRY)[0]
        return second.flip(3) + y
