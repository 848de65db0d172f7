"""Gates, rotations and norms inside the kernel before them, at any number of rows."""

import pytest
import torch
import torch.nn.functional as F

from envoi._lowering.weights import constant
from support.products import assert_near, build, project, quantized
from support.running import export, load

#: One row, few, one tile, and many.
ROWS = [1, 2, 8, 9, 64, 300]


class Gate(torch.nn.Module):
    def __init__(self, depth, width, bias):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(depth, width, bias) for _ in range(2))

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class Rotation(torch.nn.Module):
    """Its keys go to rows of a cache, and it also returns what it projected."""

    def __init__(self, size, has_norm):
        super().__init__()
        self.query, self.key = (torch.nn.Linear(136, heads * size) for heads in (3, 2))
        self.norm = torch.nn.RMSNorm(size) if has_norm else torch.nn.Identity()
        self.register_buffer("keys", torch.zeros(400, 2, size))

    def rotated(self, x, cos, sin):
        x = self.norm(x.unflatten(1, (-1, cos.shape[2])))
        lower, upper = x.chunk(2, 2)
        return x * cos + torch.cat([-upper, lower], 2) * sin

    def forward(self, x, cos, sin, rows):
        self.keys[rows] = self.rotated(self.key(x), cos, sin)
        return self.rotated(self.query(x), cos, sin), self.keys * 1


def run(module, inputs, device):
    """The results beside those of float64 on the same numbers."""
    model = load(export(module.bfloat16().requires_grad_(False), *inputs), device)
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    return model, model(*inputs), module.double()(*wide)


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("rows", [*ROWS, 2200])
@pytest.mark.parametrize(("depth", "width", "bias"), [(200, 96, True), (1024, 2464, False)])
def test_a_gate(rows, depth, width, bias, device):
    torch.manual_seed(0)
    x = torch.randn(rows, depth).bfloat16()
    x[1::5] = 0
    model, actual, expected = run(Gate(depth, width, bias), [x], device)
    assert_near(actual, expected, torch.bfloat16)
    assert len(model._core.describe_last_run().splitlines()) == 1


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("size", "has_norm"), [(64, False), (16, True), (128, True)])
def test_a_rotation_and_a_write_to_a_cache(rows, size, has_norm, device):
    torch.manual_seed(0)
    angles = torch.randn(rows, 1, size // 2).repeat(1, 1, 2)
    numbers = [x.bfloat16() for x in (torch.randn(rows, 136), angles.cos(), angles.sin())]
    inputs = [*numbers, torch.randperm(400)[:rows]]
    model, actual, expected = run(Rotation(size, has_norm), inputs, device)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, torch.bfloat16)
    joined = model._core.describe_last_run().count(", then ")
    assert joined == (4 if has_norm and rows == 1 else 2 if has_norm or rows <= 64 else 0)


class NormsOfAProjection(torch.nn.Module):
    def __init__(self, norm, heads, size):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(200, heads * size), norm(size)
        torch.nn.init.normal_(self.norm.weight)

    def forward(self, x, residual):
        return residual + self.norm(self.linear(x).view(residual.shape))


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("norm", [torch.nn.RMSNorm, torch.nn.LayerNorm])
@pytest.mark.parametrize(
    ("heads", "size", "kernels"),
    [(1, 1152, 1), (1, 5376, 1), (37, 128, 1), (3, 7, 1), (96, 128, 2)],
)
def test_the_last_block_of_a_gemv_runs_its_norms(norm, heads, size, kernels, device):
    torch.manual_seed(0)
    module = NormsOfAProjection(norm, heads, size)
    inputs = [torch.randn(1, 200).bfloat16(), torch.randn(heads, size).bfloat16()]
    model, _, _ = run(module, inputs, device)
    assert len(model._core.describe_last_run().splitlines()) == kernels
    # A block that came too early would read the columns of the call before.
    for scale in (0, 100, 1, -1) * 5:
        x = inputs[0] * scale
        assert_near(model(x, inputs[1]), module(x.double(), inputs[1].double()), torch.bfloat16)


@pytest.mark.parametrize("rows", ROWS[1:])
@pytest.mark.parametrize(
    ("bits", "depth", "width", "dtype", "has_zeros"),
    [(4, 2080, 1088, torch.bfloat16, False), (8, 160, 32, torch.float16, True)],
    ids=["int4", "int8"],
)
def test_a_gate_of_quantized_weights(rows, bits, depth, width, dtype, has_zeros, device):
    torch.manual_seed(0)
    parts, weights = quantized(2 * width, depth, bits, 32, has_zeros=has_zeros)

    def function(builder, x):
        both = project(builder, x, parts, bits)
        gate, up = (both.then("slice", axis=1, start=at, length=width, step=1) for at in (0, width))
        return gate * up

    x = torch.randn(rows, depth).to(dtype)
    model, (gate, up) = build(function, (x,), device), (x.double() @ weights.T).chunk(2, 1)
    assert_near(model(x), gate * up, dtype)
    assert device != "cuda" or len(model.kernels().splitlines()) == 1


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(2, 64, 1), (7, 8200, 37), (8, 520, 6000), (3, 72, 70_001)]
)
def test_few_rows_of_any_shape(rows, depth, columns, device):
    torch.manual_seed(0)
    x, weights = torch.randn(rows, depth).half(), torch.randn(columns, depth).half()
    x[0] = 0

    def function(builder, x):
        return x.then("matmul", constant(builder, weights).permute([1, 0]))

    model = build(function, (x,), device)
    assert_near(model(x), x.double() @ weights.double().T, torch.float16)
    assert "few rows" in model.kernels()
    x[1, 5] = torch.nan
    assert model(x).isnan().any(1).tolist() == [row == 1 for row in range(rows)]
