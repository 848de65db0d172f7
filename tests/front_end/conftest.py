import pytest
import torch

import envoi


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture(scope="session")
def export_function():
    def export(function, *args, dynamic_shapes=None, **kwargs):
        return envoi.export(Function(function), args, kwargs, dynamic_shapes)

    return export


class Stem(torch.nn.Module):
    """Any mix-up of the order of its input's elements changes its result."""

    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, image):
        return self.convolution(image).relu()


@pytest.fixture(scope="session")
def stem():
    torch.manual_seed(0)
    return Stem().eval().requires_grad_(False)


@pytest.fixture
def image():
    return torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="session")
def stem_program(stem):
    return envoi.export(stem, (torch.zeros(2, 3, 6, 6),))


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "stepped": lambda x: x.repeat_interleave(2, 3)[..., 1::2],
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.fixture(params=LAYOUTS)
def lay_out(request):
    """Gives a 4-d tensor other strides."""
    return LAYOUTS[request.param]
