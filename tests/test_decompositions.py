"""A user's own operator runs once it has a decomposition. NumPy computes it in eager PyTorch."""

import itertools

import numpy as np
import pytest
import torch
from torch.export import Dim

import envoi
from support.running import Function, Pte, assert_matches, export, load
from support.table import floats

NUMBERS = itertools.count()
DYNAMIC = ({0: Dim("rows", max=9)},)


def new_operator():
    """A registration lasts, so each test has an operator of its own."""

    @torch.library.custom_op(f"envoi_tests::moments{next(NUMBERS)}", mutates_args=())
    def moments(
        x: torch.Tensor, power: int = 2, *, shift: float = 0.5
    ) -> tuple[torch.Tensor, torch.Tensor]:
        powers = np.power(x.numpy() + np.float32(shift), power)
        return torch.from_numpy(powers), torch.from_numpy(powers.sum(0))

    moments.register_fake(lambda x, *_, **__: (torch.empty_like(x), x.new_empty(x.shape[1:])))
    return moments


def in_torch(x, power, *, shift):
    powers = (x + shift) ** power
    return powers, powers.sum(0)


def model_with(op):
    return lambda x: (*op(x.sin()), op(x, 3, shift=-1.0)[1] * 2)


@pytest.fixture(scope="module")
def function():
    op = new_operator()
    envoi.register_decomposition(op, in_torch)
    return model_with(op)


def test_in_an_export(function, device):
    model = load(export(function, floats(3, 2), dynamic=DYNAMIC), device)
    for x in (floats(0, 2), floats(1, 2), floats(7, 2)):
        assert_matches(model(x), function(x))


@pytest.fixture(scope="module")
def pte(function):
    return Pte(export(function, floats(3, 2), dynamic=DYNAMIC))


@pytest.mark.executorch
def test_in_a_pte(function, pte, device):
    pte.assert_whole()
    x = floats(5, 2)
    assert_matches(pte.load(device)(x), function(x))


@torch.no_grad()
def test_in_torch_compile(function):
    compiled = torch.compile(function, backend="envoi", fullgraph=True, dynamic=True)
    for x in (floats(3, 2), floats(5, 2)):
        assert_matches(compiled(x), function(x))


def test_the_error_points_to_it_and_the_last_registration_counts():
    op, x = new_operator(), floats(3, 2)
    exported = export(op, x)
    with pytest.raises(envoi.UnsupportedError, match=r"envoi\.register_decomposition"):
        envoi.export(exported)
    packet = getattr(torch.ops.envoi_tests, op._name)
    envoi.register_decomposition(packet.default, lambda x, *_, **__: (x * 0, x[0]))
    envoi.export(exported)
    envoi.register_decomposition(packet, in_torch)
    assert_matches(load(exported, "cpu")(x), op(x))


def test_a_result_whose_size_depends_on_data(device):
    @torch.library.custom_op(f"envoi_tests::above{next(NUMBERS)}", mutates_args=())
    def above(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.extract(x.numpy() > 0.25, x.numpy()))

    above.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    limit = torch.tensor([0.25])
    envoi.register_decomposition(above, lambda x: x[x > limit])
    model = load(export(lambda x: above(x) * 2, floats(6)), device)
    for x in (floats(6), torch.zeros(6)):
        assert_matches(model(x), above(x) * 2)


def test_a_branch_on_a_small_size_is_checked():
    op = new_operator()
    envoi.register_decomposition(
        op, lambda x, *args, **kwargs: in_torch(x if x.shape[0] > 1 else -x, *args, **kwargs)
    )
    model, x = load(export(op, floats(3, 2), dynamic=DYNAMIC), "cpu"), floats(2, 2)
    assert_matches(model(x), op(x))
    with pytest.raises(envoi.InputError, match="exported for other sizes"):
        model(floats(1, 2))


MISTAKES = {
    "shape": (lambda x: (x, x[:1]), r"float32\[1, 2\] as result 1, but .* torch.float32\[2\]"),
    "dtype": (lambda x: (x.double(), x[0]), r"float64\[3, 2\] as result 0"),
    "count": (lambda x: x, "gives 1 result, but the operator gives 2"),
    "nothing": (lambda x: (x, None), "a Python NoneType as result 1"),
    "fixed_size": (lambda x: (x / len(x), x[0]), "fixes a dynamic size"),
    "in_place": (lambda x: (x.add_(1), x[0]), "changes one of its operands"),
    "numpy": (lambda x: x.numpy(), r"(?s)cannot be traced.*test_decompositions.py:\d+"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_wrong_decomposition_is_refused(name):
    op, (wrong, message) = new_operator(), MISTAKES[name]
    envoi.register_decomposition(op, lambda x, power, shift: wrong(x))
    with pytest.raises(envoi.UnsupportedError, match=message):
        envoi.export(Function(op), (floats(3, 2),), dynamic_shapes=(DYNAMIC,))


def test_what_cannot_be_registered():
    @torch.library.custom_op(f"envoi_tests::clear{next(NUMBERS)}", mutates_args=["x"])
    def clear(x: torch.Tensor) -> None:
        x.zero_()

    with pytest.raises(envoi.UnsupportedError, match="changes its argument 'x' in place"):
        envoi.register_decomposition(clear, torch.zero_)
    with pytest.raises(envoi.InputError, match="takes an operator"):
        envoi.register_decomposition("mine::op", in_torch)
    with pytest.raises(envoi.InputError, match="give one of them"):
        envoi.register_decomposition(torch.ops.aten.add, in_torch)
    with pytest.raises(envoi.InputError, match="must be a function"):
        envoi.register_decomposition(new_operator(), None)
