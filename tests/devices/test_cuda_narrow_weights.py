"""Float32 weights that a half type holds exactly, which the cuda device keeps in 16 bits."""

import pytest
import torch
import torch.nn.functional as F

from envoi._lowering.weights import constant
from support.products import build
from support.running import assert_matches, export, load

pytestmark = pytest.mark.parametrize("device", ["cuda"])
each_half = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
#: One for each of the three kernels.
each_kernel = pytest.mark.parametrize("rows", [1, 5, 70])
NOTE = "weights in 16 bits"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def exact_weights(columns, depth, half):
    return torch.randn(columns, depth).to(half).float()


def product_by(weights, x, device, narrowed=True):
    model = build(lambda b, x: x.then("matmul", constant(b, weights).permute([1, 0])), (x,), device)
    model(x)
    assert (NOTE in model.kernels()) == narrowed
    return model


def assert_product(actual, x, weights):
    """Each result is within a few roundings of float32, relative to the size of its terms."""
    x, weights = x.double(), weights.double()
    expected = (x @ weights.T).float()
    finite = expected.isfinite()
    assert_matches(actual[~finite], expected[~finite])
    bound = 2.0**-20 * (x.abs() @ weights.abs().T) + 2.0**-140
    assert ((actual - expected).abs() <= bound)[finite].all()


@each_half
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "kernel"),
    [
        (1, 72, 1001, "team"),
        (1, 8200, 37, "team"),
        (1, 20_488, 5, "tile 16"),
        (2, 64, 40_001, "few rows"),
        (8, 8200, 37, "few rows"),
        (9, 520, 301, "tile 16"),
        (31, 2056, 1000, "tile 32"),
        (64, 4096, 2048, "tile 64"),
        (1001, 200, 4099, "tile 64"),
    ],
)
def test_a_product_of_any_shape(rows, depth, columns, kernel, half, device):
    x, weights = torch.randn(rows, depth), exact_weights(columns, depth, half)
    model = product_by(weights, x, device)
    assert kernel in model.kernels()
    assert_product(model(x), x, weights)
    assert torch.equal(model(x), model(x))


@each_half
@each_kernel
def test_every_bit_of_an_input_counts(rows, half, device):
    weights = torch.eye(264)[torch.randperm(264)]
    # Only float16 holds this, and no input meets it.
    weights[:, 0] = 1 + 2.0**-10 if half == torch.float16 else 0
    x = torch.randn(rows, 264) * 2.0 ** torch.randint(-149, 100, (rows, 264)).double()
    x = x.float().index_fill(1, torch.tensor(0), 0)
    assert torch.equal(product_by(weights, x, device)(x), (x.double() @ weights.double().T).float())


@each_half
@each_kernel
def test_a_long_sum_does_not_drift(rows, half, device):
    x, weights = torch.rand(rows, 16_384), exact_weights(40, 16_384, half).abs()
    errors = product_by(weights, x, device)(x) / (x.double() @ weights.double().T) - 1
    assert errors.mean().abs() < 2.0**-22
    assert errors.abs().max() < 2.0**-20


@each_half
@each_kernel
def test_the_ends_of_the_range(rows, half, device):
    limits = torch.finfo(half)
    weights = exact_weights(301, 264, half)
    weights[0], weights[1] = 0.0, -0.0
    weights[2] = torch.randint(-127, 128, (264,)) * (limits.tiny * limits.eps)
    weights[3, 7], weights[4, 263] = torch.inf, -torch.inf
    weights[5] = F.one_hot(torch.tensor(9), 264) * limits.max
    x = torch.randn(rows, 264)
    x[:, 7] = torch.arange(rows) + 1.0
    model = product_by(weights, x, device)
    for factor in (1, 0, 1e-36, 1e-42, 1e32, 1e36):
        assert_product(model(x * factor), x * factor, weights)
    for special in (torch.inf, torch.nan):
        x[rows // 2, 100] = special
        assert_product(model(x), x, weights)


@each_kernel
@pytest.mark.parametrize(
    ("depth", "last"),
    [(264, 1 + 2.0**-23), (264, torch.nan), (260, 1)],
    ids=["bit", "nan", "depth"],
)
def test_other_weights_stay_float32(rows, depth, last, device):
    weights, x = exact_weights(301, depth, torch.bfloat16), torch.randn(rows, depth)
    weights[-1, -1] = last
    assert_product(product_by(weights, x, device, narrowed=False)(x), x, weights)


class TiedLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(1001, 200), torch.nn.RMSNorm(200)
        self.gate, self.up = (torch.nn.Linear(200, 344) for _ in range(2))
        self.down = torch.nn.Parameter(torch.randn(344, 200))

    def forward(self, tokens):
        x = self.table(tokens)
        normed = self.norm(x)
        y = x + (F.silu(self.gate(normed)) * self.up(normed)) @ self.down
        return x, F.linear(y, self.table.weight)


@each_half
@pytest.mark.parametrize(
    ("bounds", "counts"),
    [(None, [1]), ((2, 8), [3, 8]), ((2, 9000), [40, 2, 17, 64, 65, 300, 8191])],
    ids=["one", "few", "any"],
)
def test_layers_and_a_tied_table_at_changing_rows(bounds, counts, half, device):
    module = TiedLayers().to(half).float().requires_grad_(False)
    dynamic = bounds and ({0: torch.export.Dim("rows", min=bounds[0], max=bounds[1])},)
    model = load(export(module, torch.arange(counts[0]), dynamic=dynamic), device)
    module.double()
    for count in counts:
        tokens = torch.randint(1001, (count,))
        (rows, logits), (wanted_rows, wanted) = model(tokens), module(tokens)
        assert model._core.describe_last_run().count(NOTE) == 3
        assert torch.equal(rows, wanted_rows.float())
        torch.testing.assert_close(logits.double(), wanted, rtol=0, atol=1e-6 * wanted.abs().max())


@each_kernel
def test_operands_that_are_views(rows, device):
    weights, x = exact_weights(700, 531, torch.bfloat16), torch.randn(rows, 536)
    module = torch.nn.Module()
    module.register_buffer("weights", weights)

    def forward(x, columns):
        return x[:, 4:532] @ module.weights[:528, 3:], columns.T @ module.weights[1::2, 1:529].T

    module.forward = forward
    columns = torch.randn(528, rows)
    model = load(export(module, x, columns), device)
    first, second = model(x, columns)
    assert model._core.describe_last_run().count(NOTE) == 2
    assert_product(first, x[:, 4:532], weights[:528, 3:].T)
    assert_product(second, columns.T, weights[1::2, 1:529])
