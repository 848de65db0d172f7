"""Models of many families are one delegate call and match PyTorch: `make architectures`."""

import functools

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from benchmarks.models import relative_error
from support.architectures import ARCHITECTURES, PRETRAINED
from support.running import Pte, load

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4


def make_realistic(module, args, kwargs):
    """Fresh norms and gates are constants, often zeros, which would hide whole branches."""
    for parameter in module.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    norms = [
        layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)
    ]

    def calibrate(norm, inputs):
        channels = inputs[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(torch.randn_like(norm.running_mean) * 0.1 * channels.std())
        norm.running_var.copy_(
            torch.empty_like(norm.running_var).uniform_(0.5, 1.5) * channels.square().mean()
        )

    hooks = [norm.register_forward_pre_hook(calibrate) for norm in norms]
    module(*args, **kwargs)
    for hook in hooks:
        hook.remove()


def tensors_in(result):
    if isinstance(result, dict | list | tuple):
        items = result.values() if isinstance(result, dict) else result
        return [tensor for item in items for tensor in tensors_in(item)]
    return [result]


class Subject:
    def __init__(self, name):
        torch.manual_seed(0)
        module, self.args, self.kwargs = ARCHITECTURES[name]()
        module.eval().requires_grad_(False)
        if name not in PRETRAINED:
            make_realistic(module, self.args, self.kwargs)
        self.expected = pytree.tree_leaves(module(*self.args, **self.kwargs))
        self.exported = torch.export.export(module, self.args, self.kwargs)

    @functools.cached_property
    def pte(self):
        return Pte(self.exported)

    def check(self, results):
        for actual, expected in zip(results, self.expected, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert relative_error(actual, expected) <= TOLERANCE


@pytest.fixture(scope="module", params=ARCHITECTURES)
def subject(request):
    return Subject(request.param)


def test_matches_pytorch(subject, device):
    results = load(subject.exported, device)(*subject.args, **subject.kwargs)
    subject.check(tensors_in(results))


@pytest.mark.executorch
def test_is_one_delegate_call(subject, device):
    subject.pte.assert_whole()
    results = subject.pte.load(device)(*pytree.tree_leaves((subject.args, subject.kwargs)))
    subject.check(results)
