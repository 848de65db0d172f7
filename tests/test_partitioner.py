"""What EnvoiPartitioner delegates, and what it leaves to ExecuTorch."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import envoi
from support.running import Pte, Stateful, assert_matches, export
from support.table import floats, ramp
from support.unlowerable import Unlowerable

pytestmark = pytest.mark.executorch


@pytest.fixture(scope="module")
def split():
    from envoi.executorch import FallbackWarning

    module = Unlowerable()
    exported = export(module, floats(2, 2, 3, 4))
    with pytest.warns(FallbackWarning) as warned:
        pte = Pte(exported)
    return module, pte, str(warned.pop(FallbackWarning).message)


def test_a_split_model_is_right(split, device):
    module, pte, _ = split
    assert (len(pte.delegates), pte.kernels) == (3, ["aten::convolution_backward"])
    x = floats(2, 2, 3, 4)
    assert_matches(pte.load(device)(x), module(x))


def test_the_user_is_told_what_falls_back(split):
    _, pte, warning = split
    for fallback, line in zip(pte.fallbacks, Unlowerable.LINES, strict=True):
        assert (fallback.operator, fallback.reason) == (
            Unlowerable.OPERATOR,
            "Envoi has no lowering for it",
        )
        assert "unlowerable.py:" in fallback.source
        assert line in fallback.source
        assert str(fallback) in warning


def test_sizes_cross_between_delegate_calls(device):
    module = Unlowerable()

    def reshaped(x):
        rows = x.shape[0] * 3
        return module(x).reshape(rows, -1) * rows

    with pytest.warns(UserWarning, match="convolution_backward"):
        pte = Pte(export(reshaped, floats(3, 2, 3, 4), dynamic=({0: Dim("batch", max=5)},)))
    run = pte.load(device)
    for x in (floats(5, 2, 3, 4), floats(1, 2, 3, 4)):
        assert_matches(run(x), reshaped(x))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", ramp(3))

    def forward(self, x):
        self.total[1:] += x
        return self.total * 2


def test_a_mutable_buffer_lives_in_the_delegate(device):
    pte = Pte(export(Accumulator(), floats(2)))
    pte.assert_whole()
    run, reference = pte.load(device), Accumulator()
    for x in floats(3, 2):
        assert_matches(run(x), reference(x))


def test_a_buffer_may_be_returned_or_copied(device):
    def step(module, x):
        delayed = x + module.last + 10 * module.older + 100 * module.oldest
        module.oldest.copy_(module.older)
        module.older.copy_(module.last)
        module.last.copy_(x)
        module.total.add_(x)
        return delayed, module.total

    def delay_line():
        return Stateful(step, total=ramp(3) + 5, last=ramp(3), older=-ramp(3), oldest=ramp(3) + 1)

    pte = Pte(export(delay_line(), floats(3)))
    pte.assert_whole()
    run, reference = pte.load(device), delay_line()
    for x in ramp(4, 3):
        assert_matches(run(x), reference(x))


def test_a_buffer_that_executorch_keeps_has_its_initial_value():
    fallback = Unlowerable()

    def step(module, x):
        module.total.add_(fallback(x + module.total))
        return module.total * 2

    x = floats(2, 2, 3, 4)
    with pytest.warns(UserWarning, match="convolution_backward|Mutation"):
        pte = Pte(export(Stateful(step, total=ramp(2, 2, 3, 4)), x))
    assert "aten::copy_" in pte.kernels
    run, reference = pte.load("cpu"), Stateful(step, total=ramp(2, 2, 3, 4))
    for _ in range(2):
        torch.testing.assert_close(run(x)[-1], reference(x), rtol=1e-4, atol=1e-3)


def test_a_changed_buffer_may_not_overlap_another():
    grid = ramp(2, 2)
    module = Stateful(lambda self, x: self.grid.add_(x) * self.row, grid=grid, row=grid[1])
    with pytest.raises(envoi.UnsupportedError, match="shares memory"):
        Pte(export(module, floats(2, 2)))


def test_a_branch_is_inside_the_delegate(device):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x.roll(1), lambda x: x.exp(), (x,)) + 1

    pte = Pte(export(branch, ramp(4)))
    pte.assert_whole()
    run = pte.load(device)
    for x in (ramp(4), -ramp(4)):
        assert_matches(run(x), branch(x))


def test_an_operator_outside_core_aten_is_delegated(device):
    def mixed(x):
        return torch.fft.fftn(x, norm="ortho").real + torch.einsum("ij,kj->ik", x, x)

    x = floats(4, 4)
    pte = Pte(export(mixed, x))
    pte.assert_whole()
    assert_matches(pte.load(device)(x), mixed(x))


def test_an_unknown_device_is_refused():
    from envoi.executorch import EnvoiPartitioner

    with pytest.raises(envoi.DeviceError, match="'tpu'"):
        EnvoiPartitioner(device="tpu")
