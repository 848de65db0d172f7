"""Sizes at which the cuda device's kernels take another path, beside PyTorch in float64."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import envoi
from support.running import Function, export, has_wgmma, load

pytestmark = pytest.mark.parametrize("device", ["cuda"])

TOLERANCES = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(function, inputs, dtype, device):
    """Returns the description of the kernels that ran."""
    oracle = function
    if isinstance(function, nn.Module):
        oracle = copy.deepcopy(function.to(dtype).requires_grad_(False)).double()
    inputs = [x.to(dtype) for x in inputs]
    model = load(export(function, *inputs), device)
    results = model(*(x.cuda() for x in inputs))
    for actual, exact in zip(results, oracle(*(x.double() for x in inputs)), strict=True):
        assert (actual.dtype, actual.shape) == (dtype, exact.shape)
        assert (actual.cpu() - exact).norm() <= TOLERANCES[dtype] * exact.norm()
    return model._core.describe_last_run()


class Each(nn.Module):
    """Applies each layer to its own input."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]


def check_layers(rows, dtype, device):
    layers, shapes = zip(*rows, strict=True)
    return check(Each(layers), [torch.randn(shape) for shape in shapes], dtype, device)


@each_dtype
def test_reductions(dtype, device):
    def reduce(*inputs):
        return [y for x in inputs for y in (x.mean(0), x.mean(1), x.amax())]

    shapes = [(3, 200_000), (70_001, 6), (300, 520), (33, 49, 40)]
    check(reduce, [torch.rand(shape) for shape in shapes], dtype, device)


@each_dtype
def test_rows_of_every_length(dtype, device):
    def along_rows(*inputs):
        return [
            y for x in inputs for y in (x.softmax(1), F.layer_norm(x, x.shape[1:]), x.cumsum(1))
        ]

    shapes = [(130, 5), (9, 96), (5, 768), (3, 4104), (2, 50_257)]
    check(along_rows, [torch.rand(shape) for shape in shapes], dtype, device)


@each_dtype
def test_long_rows_are_scanned_in_chunks(dtype, device):
    def running(x, y):
        return x.cumsum(0), y.cumsum(1), y.cummax(1).values, (y + 1).cummin(1).values

    kernels = check(running, [torch.rand(32 * 4096) / 4, torch.rand(3, 70_001)], dtype, device)
    assert "[32, 4096]" in kernels


def test_long_scans_of_any_size(device):
    def running(x):
        flat = x.flatten()
        return flat.long().cumsum(0), flat.sign().cumprod(0), flat.cummax(0).values, x.nonzero()

    axes = {0: torch.export.Dim("rows", min=0), 1: torch.export.Dim("columns", min=0)}
    program = envoi.export(Function(running), (torch.ones(5, 7),), dynamic_shapes=((axes,),))
    model = load(program, device)
    for shape in [(300, 701), (1, 1), (64, 64), (1, 4097), (0, 3), (17, 5)]:
        x = torch.randint(-3, 4, shape) + 0.5
        x.view(-1)[9000::5000] = 0
        assert_close(model(x), running(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.float32], ids=str)
def test_many_updates_of_few_places(dtype, device):
    def scattered(base, places, values):
        return [base.scatter_reduce(0, places, values, kind) for kind in ("sum", "amax", "amin")]

    base = torch.tensor([0, -7, 100, 1, -100], dtype=dtype)
    inputs = base, torch.randint(4, (5000,)), torch.randint(-50, 40, (5000,)).to(dtype)
    assert_close(load(export(scattered, *inputs), device)(*inputs), scattered(*inputs))


def test_a_very_deep_product_goes_to_the_library(device):
    inputs = [torch.rand(200_000), torch.rand(200_000)]
    assert "cuBLAS" in check(lambda x, y: [x @ y], inputs, torch.bfloat16, device)


@pytest.mark.parametrize("length", [1000, 2049, 50_257])
def test_sorting_is_stable_and_the_first_extreme_wins(length, device):
    def order(x):
        return (
            x.argsort(dim=1, descending=True, stable=True),
            x.argmax(1),
            x.T.contiguous().argmin(0),
        )

    x = torch.randint(-99, 99, (3, length)).float()
    x[1, [700, 900]] = torch.nan
    assert_close(load(export(order, x), device)(x), order(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_activations_of_every_half_value(dtype, device):
    def activations(x):
        return x.sigmoid(), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh")

    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x[~x.isinf()]
    expected = [y.to(dtype) for y in activations(x.double())]
    actual = load(export(activations, x), device)(x)
    assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-7, equal_nan=True)


@pytest.fixture(params=["native", "portable"])
def features(request, monkeypatch):
    monkeypatch.setenv("ENVOI_CUDA_PORTABLE", str(int(request.param == "portable")))


@each_dtype
@pytest.mark.usefixtures("features")
def test_linear_layers(dtype, device):
    rows = [
        (nn.Sequential(nn.Linear(768, 520), nn.GELU()), (2, 77, 768)),
        (nn.Linear(2048, 1000), (9, 2048)),
        (nn.Linear(45, 7), (300, 45)),
        (nn.Linear(256, 512), (9000, 256)),
    ]
    kernels = check_layers(rows, dtype, device)
    is_ours = dtype.itemsize == 2 or (dtype == torch.float32 and has_wgmma())
    assert kernels.count("tile" if is_ours else "cuBLASLt") == len(rows)


@each_dtype
def test_products_of_inputs(dtype, device):
    def products(a, b):
        return a @ b, a[0] @ b[0], a[1] @ a[2].T, a.mT @ a, a[0, :1, 1:] @ b[0, 1:], a @ b[:1]

    check(products, [torch.randn(3, 50, 72), torch.randn(3, 72, 33)], dtype, device)


@each_dtype
@pytest.mark.usefixtures("features")
def test_convolutions_and_pools(dtype, device):
    rows = [
        (nn.Conv2d(3, 64, 7, 2, 3), (2, 3, 61, 50)),
        (nn.Conv2d(64, 40, 3, 1, 2, dilation=2), (2, 64, 14, 15)),
        (nn.Conv2d(64, 128, 3, 1, 1), (16, 64, 40, 41)),
        (nn.Conv2d(24, 48, 1, 2), (1, 24, 9, 9)),
        (nn.Conv2d(32, 64, 3, 1, 1, groups=4), (2, 32, 10, 10)),
        (nn.Conv2d(48, 48, 3, 2, 1, groups=48), (8, 48, 57, 57)),
        (nn.Conv2d(10, 10, 7, 1, 3, groups=10), (1, 10, 9, 9)),
        (nn.Conv1d(16, 16, 31, 1, 15, groups=16), (2, 16, 70)),
        (nn.Conv1d(8, 20, 5, 2, 1), (2, 8, 70)),
        (nn.Conv3d(8, 16, 3, 1, 1), (1, 8, 5, 6, 7)),
        (nn.Conv3d(512, 1152, (1, 3, 3), 1, (0, 1, 1)), (1, 512, 1, 2, 2)),
        (nn.ConvTranspose2d(16, 8, 4, 2, 1), (1, 16, 9, 9)),
        (nn.MaxPool2d(3, 2, 1), (2, 64, 23, 23)),
    ]
    check_layers(rows, dtype, device)


@each_dtype
def test_patches_of_few_channels(dtype, device):
    rows = [
        (nn.Conv2d(3, 40, 8, 8), (2, 3, 32, 48)),
        (nn.Conv2d(3, 40, 8, 8), (2, 3, 32, 50)),
        (nn.Conv2d(1, 16, (3, 16), (2, 16), (1, 0)), (1, 1, 9, 16)),
        (nn.Conv1d(2, 8, 4, 4), (3, 2, 1200)),
    ]
    check_layers(rows, dtype, device)


@each_dtype
@pytest.mark.usefixtures("features")
def test_grouped_convolutions(dtype, device):
    rows = [
        (nn.Conv2d(128, 128, 3, 1, 1, groups=32), (5, 128, 29, 30)),
        (nn.Conv2d(64, 64, 3, 2, 1, groups=8), (9, 64, 41, 40)),
        (nn.Conv2d(6, 18, 5, 1, 2, groups=6), (2, 6, 9, 9)),
        (nn.Conv2d(15, 5, (1, 4), 1, "same", groups=5), (1, 15, 7, 9)),
        (nn.Conv3d(12, 8, 3, 1, 2, 2, groups=2), (1, 12, 5, 6, 7)),
        (nn.Conv2d(168, 168, 3, 1, 1, groups=3), (3, 168, 14, 15)),
        (nn.Conv2d(60, 45, 1, groups=3), (2, 60, 11, 9)),
        (nn.Conv2d(512, 600, 3, 1, 1, groups=2), (1, 512, 4, 4)),
        (nn.Conv1d(96, 96, 128, 1, 64, groups=2), (1, 96, 70)),
        (nn.ConvTranspose2d(32, 12, 4, 2, 1, groups=2), (1, 32, 9, 9)),
    ]
    kernels = check_layers(rows, dtype, device)
    assert ("cuDNN" in kernels) == (dtype == torch.float32)


@each_dtype
@pytest.mark.parametrize(
    ("queries", "keys", "size"),
    [(197, 197, 64), (49, 49, 32), (128, 128, 64), (1, 700, 128), (70, 33, 20)],
)
def test_attention(queries, keys, size, dtype, device):
    def attend(q, k, v, bias):
        options = [{}, {"is_causal": True}, {"attn_mask": bias}, {"attn_mask": bias[0, 0] < 1}]
        return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **o) for o in options]

    shapes = [(2, 4, queries, size), *[(2, 2, keys, size)] * 2, (1, 4, queries, keys)]
    check(attend, [torch.randn(shape) for shape in shapes], dtype, device)


@pytest.mark.usefixtures("features")
@pytest.mark.parametrize("dtype", list(TOLERANCES)[1:], ids=str)
def test_one_row_by_weights(dtype, device):
    sizes = [(64, 3), (576, 960), (104, 50_257), (8192, 2050), (20_480, 40), (2048, 6000)]
    rows = [(nn.Linear(depth, columns), (1, depth)) for depth, columns in sizes]
    assert check_layers(rows, dtype, device).count("batch") == len(sizes)


def test_like_layers_in_a_row(device):
    sizes = [784, 256, 256, 256, 256, 10]
    layers = [x for pair in itertools.pairwise(sizes) for x in (nn.Linear(*pair), nn.Tanh())]
    check_layers([(nn.Sequential(*layers), (1, 784))], torch.float32, device)


class Gated(nn.Module):
    """Combines the halves of each run of the projection, as a gate or a rotation does."""

    def __init__(self, norm, depth, runs, half):
        super().__init__()
        self.norm, self.project = norm(depth), nn.Linear(depth, runs * 2 * half)
        self.shape = (runs, 2, half)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        y = self.project(self.norm(x)).view(self.shape)
        return F.silu(y[:, 0]) * y[:, 1] if len(y) == 1 else y * 0.5 + y.flip(1) * 0.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_norm_and_pairs_of_columns_join_one_row_by_weights(dtype, device):
    def rms_norm(depth):
        return nn.RMSNorm(depth, 1e-5)

    forms = [(rms_norm, 576, 1, 1536), (nn.LayerNorm, 768, 12, 32), (rms_norm, 12_288, 150, 1)]
    forms += [(nn.LayerNorm, 72, 700, 3), (rms_norm, 2048, 1, 8191)]
    rows = [(Gated(*form), (1, form[1])) for form in forms]
    assert len(check_layers(rows, dtype, device).splitlines()) == len(forms)


class Recurrence(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(size), nn.Linear(size, 2 * size)
        self.register_buffer("state", torch.randn(1, size))

    def forward(self, x):
        gate, update = self.project(self.norm(self.state)).chunk(2, 1)
        return self.state.copy_(gate.sigmoid() * update + x) * 1


def test_a_state_that_is_its_own_projections_input(device):
    module, x = Recurrence(4096).requires_grad_(False), torch.randn(1, 4096)
    model = load(torch.export.export(copy.deepcopy(module), (x,)), device)
    for _ in range(5):
        assert_close(model(x), module(x))


@pytest.mark.usefixtures("features")
@pytest.mark.parametrize("dtype", list(TOLERANCES)[1:], ids=str)
def test_attention_of_one_query(dtype, device):
    def attend(*inputs):
        groups = zip(*[iter(inputs)] * 4, strict=True)
        return [F.scaled_dot_product_attention(*group, enable_gqa=True) for group in groups]

    inputs = []
    for heads, groups, keys, size in [(6, 6, 1500, 64), (8, 2, 70, 256), (70, 1, 5, 24)]:
        key_shape = (2, groups, keys, size)
        inputs += map(torch.randn, [(2, heads, 1, size), key_shape, key_shape, (2, 1, 1, keys)])
    assert check(attend, inputs, dtype, device).count("split") == 3
