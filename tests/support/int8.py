"""Small networks to quantize, and what a plan says about its int8 kernels."""

import torch
from torch import nn


def int8_steps(model):
    """The lines of the last call's plan that multiply bytes."""
    lines = model._core.describe_last_run().splitlines()
    return [line for line in lines if "int8 with" in line or " in int8, " in line]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


class Residual(nn.Module):
    """Six layers: plain, pointwise and depthwise convolutions, a residual sum and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(True))
        self.block = nn.Sequential(
            nn.Conv2d(16, 40, 1, bias=False),
            nn.BatchNorm2d(40),
            nn.ReLU6(),
            nn.Conv2d(40, 40, 3, padding=1, groups=40),
            nn.ReLU6(),
            nn.Conv2d(40, 16, 1),
        )
        self.last = nn.Conv2d(16, 24, 3)
        self.head = nn.Linear(24, 10)
        for norm in (self.stem[1], self.block[1]):
            norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.3, 1.5)

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y += x
        return self.head(self.last(y.relu_()).mean((2, 3)))


class Encoder(nn.Module):
    """Six layers, of which three read one value."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.projections = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.out = nn.Linear(32, 32, bias=False)
        self.mlp = nn.Sequential(nn.Linear(32, 72), nn.GELU(), nn.Dropout(), nn.Linear(72, 32))

    def forward(self, x):
        normed = self.norm(x)
        heads = [p(normed).unflatten(-1, (2, 16)).transpose(1, 2) for p in self.projections]
        seen = nn.functional.scaled_dot_product_attention(*heads)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def network(kind):
    """The module, and batches of its inputs."""
    torch.manual_seed(0)
    shape = (2, 3, 18, 20) if kind is Residual else (2, 9, 32)
    return kind().eval().requires_grad_(False), [(torch.randn(shape),) for _ in range(6)]
