"""The places where MLX's own operators differ from the IR's, each as a graph of one node."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import envoi
from envoi import _core
from support.running import export

pytestmark = pytest.mark.parametrize("device", ["mlx"])

NAN, INF = math.nan, math.inf
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def load(device, examples, build):
    graph = _core.Graph()
    inputs = [graph.add("input", [], dtype=name_of(x.dtype), shape=x.shape) for x in examples]
    graph.add_output(build(graph, inputs))
    writer = _core.ProgramWriter()
    writer.add_method(
        "forward",
        graph,
        symbols=[],
        input_names=[f"x{position}" for position in inputs],
        states=[],
        output_roles=[("result", 0)],
        call_spec="",
    )
    return envoi.load(envoi.Program(writer.finish()), device)


@pytest.fixture
def run(device):
    torch.manual_seed(0)

    def run_node(name, *inputs, **attributes):
        model = load(device, inputs, lambda graph, values: graph.add(name, values, **attributes))
        (result,) = model(*inputs)
        assert model._core.describe_last_run().startswith("mlx ")
        return result

    return run_node


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_within_ulps(actual, exact, ulps):
    expected, info = exact.to(actual.dtype), torch.finfo(actual.dtype)
    assert_close(actual, expected, rtol=ulps * info.eps, atol=info.tiny, equal_nan=True)


def floats(dtype):
    """Every magnitude, the ordinary range closely, and the special values."""
    magnitudes = torch.cat([torch.logspace(-37, 38, 1500), torch.linspace(0, 110, 3001)])
    values = torch.cat([magnitudes, torch.tensor([1, 0.5, 1.5, 2.5, 88.7, math.pi, INF, NAN])])
    return torch.cat([values, -values]).to(dtype)


def integers(dtype):
    info = torch.iinfo(dtype)
    values = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, info.max - 1, info.max]
    return torch.tensor([value for value in values if value >= info.min], dtype=dtype)


NAMED_AS_IN_TORCH = (
    "sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf sigmoid floor ceil trunc abs"
)
UNARY = {name: getattr(torch, name) for name in NAMED_AS_IN_TORCH.split()}
UNARY |= {"rint": torch.round, "negate": torch.neg}


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_functions_are_accurate_over_their_range(run, dtype):
    x = floats(dtype)
    for name, function in UNARY.items():
        assert_within_ulps(run("elementwise", x, op=name), function(x.double()), 4)


def test_activations(run):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e30, 1e30, NAN])])
    exact = {
        "silu": F.silu(x.double()),
        "gelu": F.gelu(x.double()),
        "gelu_tanh": F.gelu(x.double(), approximate="tanh"),
    }
    for name, expected in exact.items():
        actual = run("elementwise", x, op=name)
        assert_close(actual, expected.float(), rtol=1e-6, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_binary_floats_keep_nan_and_signs(run, dtype):
    values = torch.tensor([0, 1e-3, 0.5, 1, 2, 3, 7.25, 6e4, INF, NAN], dtype=dtype)
    a, b = torch.cartesian_prod(*[torch.cat([values, -values])] * 2).T.contiguous()
    for name in ("fmod", "atan2", "pow", "minimum", "maximum", "divide"):
        actual, exact = (
            run("elementwise", a, b, op=name),
            getattr(torch, name)(a.double(), b.double()),
        )
        assert_within_ulps(actual, exact, 2)
        if name not in ("minimum", "maximum"):
            assert_same(actual.signbit()[~exact.isnan()], exact.signbit()[~exact.isnan()])


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_integer_division(run, dtype):
    pairs = list(itertools.product(integers(dtype).tolist(), repeat=2))
    a, b = torch.tensor(pairs, dtype=dtype).T.contiguous()
    exact = {
        "floor_divide": lambda x, y: x // y,
        "trunc_divide": lambda x, y: abs(x) // abs(y) * (-1 if (x < 0) != (y < 0) else 1),
        "remainder": lambda x, y: x % y,
    }
    for name, function in exact.items():
        wrapped = [(function(x, y) + 2**63) % 2**64 - 2**63 for x, y in pairs if y != 0]
        assert_same(run("elementwise", a, b, op=name)[b != 0], torch.tensor(wrapped).to(dtype))


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.bool], ids=name_of)
def test_floats_wrap_into_integers(run, dtype):
    x = torch.tensor([-3e9, -300.7, -1.5, -0.0, 0.9, 255.5, 7e4, 5e12])
    expected = x != 0 if dtype == torch.bool else x.long().to(dtype)
    assert_same(run("cast", x, dtype=name_of(dtype)), expected)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=name_of)
def test_casts_to_half_types_round_to_even(run, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    midpoints = every[:-1] / 2 + every[1:] / 2
    x = torch.cat([every, midpoints, *(midpoints.nextafter(every[s:][:65535]) for s in (0, 1))])
    assert_same(run("cast", x, dtype=name_of(dtype)), x.to(dtype))
    assert_same(run("cast", x.to(dtype), dtype="float32"), x.to(dtype).float())


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_long_sums_do_not_drift(run, dtype):
    x = (torch.rand(200_000, 2) / 8).to(dtype)
    assert_within_ulps(run("reduce", x, kind="sum", axes=[0]), x.double().sum(0, True), 4)
    assert_within_ulps(run("scan", x.T, kind="sum"), x.T.double().cumsum(1), 16)


def with_ties_and_nan(dtype):
    x = torch.randint(-2, 3, (9, 70)).to(dtype)
    if dtype.is_floating_point:
        x[1, 0] = x[2, 69] = x[3, 33] = x[3, 40] = x[0, 5] = NAN
        x[4, 7], x[5], x[6, ::2], x[7, 3] = -NAN, -INF, -0.0, INF
    return x


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.uint8, torch.bool], ids=name_of)
def test_nan_wins_and_the_first_of_equals(run, dtype):
    x = with_ties_and_nan(dtype)
    for kind, extreme, running in (
        ("minimum", torch.min, torch.cummin),
        ("maximum", torch.max, torch.cummax),
    ):
        for axis in (0, 1):
            values, positions = extreme(x, axis, keepdim=True)
            assert_same(run("reduce", x, kind=kind, axes=[axis]), values)
            assert_same(run("reduce", x, kind=f"arg_{kind}", axes=[axis]), positions)
        assert_same(run("reduce", x, kind=kind, axes=[0, 1]), extreme(x).view(1, 1))
        assert_same(run("scan", x, kind=kind), running(x, 1).values)
    for descending in (False, True):
        expected = x.argsort(dim=1, descending=descending, stable=True)
        assert_same(run("argsort", x, descending=descending), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8], ids=name_of)
def test_scatter_combines_repeats_and_clamps(run, dtype):
    data, updates = with_ties_and_nan(dtype)[:4], with_ties_and_nan(dtype)[2:]
    index = torch.tensor([0, 0, 3, -(2**40), 1, 2**40, 1])
    clamped = index.clamp(0, 3)[:, None].expand_as(updates)
    for combine, reduction in zip(
        ("add", "multiply", "minimum", "maximum"), ("sum", "prod", "amin", "amax"), strict=True
    ):
        expected = data.scatter_reduce(0, clamped, updates, reduction)
        assert_same(run("scatter", data, updates, index, combine=combine), expected)
    assert_same(run("gather", data, index), data[index.clamp(0, 3)])


def test_reversed_and_overlapping_views(device):
    x = torch.arange(8.0) ** 2

    def sorted_reversal(graph, inputs):
        reversal = graph.add("slice", inputs, axis=0, start=6, length=4, step=-2)
        return graph.add("argsort", [reversal], descending=False)

    def window_sum(graph, inputs):
        windows = graph.add("strided", inputs, shape=[2, 2, 2], strides=[1, 3, 3], offset=0)
        return graph.add("reduce", [windows], kind="sum", axes=[0, 1, 2])

    assert load(device, [x], sorted_reversal)(x)[0].tolist() == [3, 2, 1, 0]
    assert load(device, [x], window_sum)(x)[0] == x.as_strided((2, 2, 2), (1, 3, 3)).sum()


def test_roll_by_more_than_int32(run):
    x = torch.arange(7)
    for shift in (2**40 + 3, -(2**62)):
        assert_same(run("roll", x, axis=0, shift=shift), x.roll(shift % 7))


def test_softmax_of_special_rows(run):
    x = torch.tensor([[0, -80, -20], [-INF] * 3, [NAN, 1, 2], [INF, 1, 2], [-3e38, -3e38, -INF]])
    assert_within_ulps(run("softmax", x), x.double().softmax(1), 32)


def test_a_long_layer_norm(run):
    x, weight, bias = torch.rand(1, 500_000) + 10, torch.randn(500_000), torch.randn(500_000)
    expected = F.layer_norm(x.double(), weight.shape, weight.double(), bias.double())
    actual = run("layer_norm", x, weight, bias, epsilon=1e-5)
    assert_close(actual, expected.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3), (5, 5), (1, 4)])
@pytest.mark.parametrize("masking", ["none", "bool", "infinite", "lowest"])
def test_attention_masks(run, queries, keys, masking):
    q, k, v = torch.randn(2, queries, 4, 8), torch.randn(2, keys, 2, 8), torch.randn(2, keys, 2, 6)
    visible = torch.rand(2, 4, queries, keys) < 0.6
    visible[0, 1, 0] = False
    hidden = torch.finfo(q.dtype).min if masking == "lowest" else -INF
    bias = torch.where(visible | (masking == "none"), 0.0, hidden)
    mask = {"none": [], "bool": [visible]}.get(masking, [bias])
    for causal, zero_masked_rows in itertools.product((False, True), repeat=2):
        scores = torch.einsum("blhd,bshd->bhls", q, k.repeat_interleave(2, 2)) * 0.3 + bias
        if causal:
            scores = scores.masked_fill(torch.ones(queries, keys).triu(1).bool(), -INF)
        weights = scores.softmax(-1).nan_to_num(0 if zero_masked_rows else NAN)
        expected = torch.einsum("bhls,bshe->blhe", weights, v.repeat_interleave(2, 2))
        options = {"scale": 0.3, "causal": causal, "zero_masked_rows": zero_masked_rows}
        options["wide_weights"] = False
        assert_close(run("attention", q, k, v, *mask, **options), expected, equal_nan=True)


def reference_convolution(x, weight, *, before, after, input_dilations, **options):
    x, weight = x.movedim(-1, 1), weight.movedim(-1, 1)
    sizes = [(size - 1) * gap + 1 for size, gap in zip(x.shape[2:], input_dilations, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *sizes)
    spread[(..., *(slice(None, None, gap) for gap in input_dilations))] = x
    padding = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(sizes) - 1]
    arguments = options["strides"], 0, options["dilations"], options["groups"]
    return convolve(F.pad(spread, padding), weight, None, *arguments).movedim(1, -1)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_of_every_kind(run, rank):
    choose = random.Random(rank).choices
    for groups in [1, 2, 4] * 40:
        options = {name: choose([1, 1, 2, 3], k=rank) for name in ("strides", "input_dilations")}
        options |= {name: choose([0, 1, 4], k=rank) for name in ("before", "after")}
        options |= {"dilations": choose([1, 1, 2], k=rank), "groups": groups}
        x = torch.randn(2, *choose([5, 6], k=rank), 4)
        weight = torch.randn(8, *choose([1, 2, 3], k=rank), 4 // groups)
        expected = reference_convolution(x, weight, **options)
        assert_close(run("convolution", x, weight, **options), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64], ids=name_of)
def test_matmul_accumulates_widely(run, dtype):
    a, b = torch.randint(1, 4, (2, 3, 5000)).to(dtype), torch.randint(1, 4, (5000, 4)).to(dtype)
    assert_same(run("matmul", a, b), (a.long() @ b.long()).to(dtype))


def in_float64(x, rows):
    names = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh"
    names += " atanh erf sqrt rsqrt floor ceil trunc round sigmoid"
    return [
        [getattr(torch, name)(x) for name in names.split()],
        [F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), x.clamp(-1, 0.5), x.atan2(x.flip(0))],
        [x.sum(0), x.prod(1), x.amax(1), x.amin(), x.cumsum(1), x.cumprod(0), x.softmax(1)],
        [F.layer_norm(x, [7]), F.batch_norm(x, x[0], x[1].abs()), F.max_pool1d(x, 3, 2, 1)],
        [x.T, x[:, 1::2], x.roll(2, 1), F.pad(x, (1, 2), value=0.1), x.unfold(1, 3, 2), x[rows]],
        [torch.cat([x, x]), x.index_add(0, rows, x[:3]), x.index_copy(0, rows[:2], x[:2])],
        [x[:4].long(), x[:4].abs().mul(2**61).to(torch.uint64), x.bool(), x.half(), x.float()],
        [torch.complex(x, x.flip(1))[:4].exp()],
    ]


def test_float64_runs_on_the_cpu_of_mlx(device):
    torch.manual_seed(0)
    x, rows = torch.randn(6, 7, dtype=torch.float64), torch.tensor([2, 0, 2])
    x[4, 1], x[5, 3] = NAN, -INF
    model = envoi.load(envoi.export(export(in_float64, x, rows)), device=device)
    assert_close(model(x, rows), in_float64(x, rows), rtol=1e-13, atol=1e-15, equal_nan=True)
    steps = [line for line in model._core.describe_last_run().splitlines() if "float64" in line]
    assert steps
    # A GPU only moves the bits of a float64.
    moves = ("concat", "gather", "pad", "permute", "roll", "slice", "strided")
    on_gpu = [step.removeprefix("mlx gpu: ") for step in steps if not step.startswith("mlx cpu: ")]
    assert [step for step in on_gpu if not step.startswith(moves)] == []


def test_complex128_results_are_aligned_for_torch(device):
    x = torch.randn(2, 3)
    result = envoi.load(envoi.export(export(torch.Tensor.cdouble, x)), device=device)(x)
    assert result.data_ptr() % result.itemsize == 0
    assert_same(result, x.cdouble())


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x: x @ x.T, "matmul"),
        (lambda x: x.argmax(1), "reduce"),
        (lambda x: x.sort().values, "argsort"),
        (lambda x: x.cummax(1).values, "scan"),
    ],
)
def test_other_float64_operators_are_refused_when_loading(device, function, operator):
    program = envoi.export(export(function, torch.ones(2, 3, dtype=torch.float64)))
    with pytest.raises(envoi.UnsupportedError, match=f"mlx device has no float64 {operator}"):
        envoi.load(program, device=device)


def test_an_axis_beyond_int32_is_refused(device):
    def long_sum(graph, inputs):
        repeated = graph.add("broadcast", inputs, shape=[2**31])
        return graph.add("reduce", [repeated], kind="sum", axes=[0])

    with pytest.raises(envoi.UnsupportedError, match="sizes up to 2147483647"):
        load(device, [torch.ones(1)], long_sum)(torch.ones(1))


def test_a_result_larger_than_memory_is_an_error(device):
    x = torch.ones(1, 1)
    with pytest.raises(envoi.DeviceError, match="out of memory"):
        load(device, [x], lambda g, x: g.add("broadcast", x, shape=[2**24, 2**24]))(x)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize(("before", "after", "pads"), [(0, 2, 1), (1, 3, 1), (2, 0, 0), (1, 1, 0)])
def test_metal_gets_no_more_padding_after_than_before(before, after, pads, groups, device):
    torch.manual_seed(0)
    x, weights = torch.randn(2, 9, 8), torch.randn(8, 3, 8 // groups)
    ones = {name: [1] for name in ("strides", "dilations", "input_dilations")}

    def build(graph, inputs):
        return graph.add(
            "convolution", inputs, before=[before], after=[after], groups=groups, **ones
        )

    model = load(device, [x, weights], build)
    expected = F.conv1d(F.pad(x.mT, (before, after)), weights.mT, groups=groups).mT
    assert_close(model(x, weights)[0], expected)
    kernels = model._core.describe_last_run()
    assert kernels.count(": pad") == pads
    assert f"after=[{min(before, after)}]" in kernels.splitlines()[-1]
