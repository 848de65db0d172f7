"""`round_e4m3`, and PyTorch's and torchao's float8 operators."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.nn import functional

import envoi
from support import graphs, running
from support.int8 import relative_error

FLOAT8 = torch.float8_e4m3fn
#: All of them, in the order of their codes. Two are NaN.
NUMBERS = torch.arange(256, dtype=torch.uint8).view(FLOAT8)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def hard_cases(dtype):
    if dtype != torch.float32:
        return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    steps = torch.cat([NUMBERS[:127].float(), torch.tensor([480.0, 512.0])])
    points = torch.cat([steps, (steps[1:] + steps[:-1]) / 2])
    neighbours = [points.nextafter(torch.tensor(end)) for end in (0.0, torch.inf)]
    others = torch.tensor([1e-45, 1e-38, 1e-20, 1e9, 3.4e38, torch.inf, torch.nan])
    positive = torch.cat([points, *neighbours, others])
    return torch.cat([positive, -positive])


def nearest(x):
    """ml_dtypes gives NaN where the operator saturates."""
    with np.errstate(invalid="ignore"):
        codes = x.float().clamp(-448, 448).numpy().astype(ml_dtypes.float8_e4m3fn)
    return torch.from_numpy(codes.astype(np.float32)).to(x.dtype)


def assert_same_numbers(actual, expected):
    running.assert_matches(actual, expected, exact=True)
    is_number = ~expected.isnan()
    assert torch.equal(actual[is_number].signbit(), expected[is_number].signbit())


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
def test_rounding_every_half_and_every_tie(name, device):
    x = hard_cases(getattr(torch, name))

    def build(graph, x):
        return [graph.add("elementwise", [x], op="round_e4m3")]

    (actual,) = torch.utils._pytree.tree_leaves(
        running.load(graphs.program([(name, x.shape)], build), device)(x)
    )
    assert_same_numbers(actual, nearest(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cast_and_back(dtype, device):
    def function(x):
        return (x * 3).to(FLOAT8).to(dtype)

    x = hard_cases(dtype) / 3
    exported = running.export(function, x, dynamic=({0: torch.export.Dim("length")},))
    model = running.load(exported, device)
    # Eager saturates as Envoi does only in later versions.
    saturates = not torch.tensor(1e3).to(FLOAT8).float().isnan()
    for part in (x, x[:1], x[:0]):
        assert_same_numbers(model(part), function(part) if saturates else nearest(part * 3))


def random_codes(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator) * 40).to(FLOAT8)


WEIGHT, FILTER = random_codes(16, 32), random_codes(4, 2, 3)
ROWS, ONE = torch.linspace(0.01, 0.03, 16)[:, None], torch.tensor(0.3)
BYTES = WEIGHT.view(torch.uint8).clone()
ops = torch.ops.quantized_decomposed
LIMITS = (-448, 448, FLOAT8)


def scaled_mm(x, *scales, **options):
    return torch._scaled_mm(x.to(FLOAT8), WEIGHT.T, *scales, **options).float()


def with_recipes(x):
    rowwise = functional.ScalingType.RowWise
    scales = (x[:, :1].abs(), rowwise, ROWS.T, rowwise)
    return functional.scaled_mm(x.to(FLOAT8), WEIGHT.T, *scales, output_dtype=torch.float32)


def pt2e(x):
    codes = ops.quantize_per_tensor(x, 0.05, 0, *LIMITS)
    weight = ops.dequantize_per_tensor(WEIGHT, 0.01, 0, *LIMITS)
    return functional.linear(ops.dequantize_per_tensor(codes, 0.05, 0, *LIMITS), weight)


def affine(x, scale):
    pytest.importorskip("torchao.quantization")
    codes = torch.ops.torchao.quantize_affine_float8_non_decomposed(x, scale, FLOAT8)
    weight = torch.ops.torchao.dequantize_affine_float8_non_decomposed(WEIGHT, ROWS)
    return torch.ops.torchao.dequantize_affine_float8_non_decomposed(codes, scale) @ weight.T


#: Their weights stay in bytes, also once they are loaded.
PRODUCTS = {
    "widened": lambda x: functional.linear(x, WEIGHT.float()),
    "scaled rows": lambda x: functional.linear(x, ROWS * WEIGHT.float()),
    "bytes": lambda x: functional.linear(x, BYTES.view(FLOAT8).float() * ONE),
    "scaled_mm": lambda x: scaled_mm(x, ONE, ONE, out_dtype=torch.float32),
    "scaled_mm by rows": lambda x: scaled_mm(x, x[:, :1].abs(), ROWS.T, out_dtype=torch.float32),
    "scaled_mm to float8": lambda x: scaled_mm(
        x, ONE, ONE, bias=ROWS.flatten() * 99, scale_result=ONE * 99, out_dtype=FLOAT8
    ),
    "recipes": with_recipes,
    "pt2e": pt2e,
    "affine": lambda x: affine(x, ONE),
    "affine blocks": lambda x: affine(x, ROWS[:6].reshape(3, 2)),
}
OTHERS = {
    "views": lambda x: torch.cat([x.to(FLOAT8).T[1:], WEIGHT[:2, :3]]).flatten().double().float(),
    "arithmetic": lambda x: (x.to(FLOAT8).abs() * torch.full((32,), 0.3, dtype=FLOAT8)).float(),
    "comparison": lambda x: (x * 0 + 0.3).to(FLOAT8) == 0.3,
    "lookup": lambda x: (WEIGHT.float() * ROWS)[x.abs().long() % 16],
    "scaled columns": lambda x: x[:, :16] @ (WEIGHT.float() * torch.arange(32.0)),
    "half weight": lambda x: (WEIGHT.float() * ROWS).bfloat16().float() + x[0],
    "filter": lambda x: functional.conv1d(x.view(3, 2, 16), FILTER.float() * ONE),
    "every code": lambda x: NUMBERS.float() + x[0, 0],
    "computed bytes": lambda x: (x.abs().long() + 120).byte().view(FLOAT8).float(),
    "no elements": lambda x: x[:, :0] + WEIGHT[:3, :0].float() * WEIGHT[0, 0].float(),
}


def skip_older_scaled_mm():
    if torch.__version__ < "2.14":
        pytest.skip("an older scaled_mm on the CPU has no scales for rows, and misses near ties")


@functools.cache
def lowered(name):
    function = (PRODUCTS | OTHERS)[name]
    if name in ("recipes", "scaled_mm by rows", "scaled_mm to float8"):
        skip_older_scaled_mm()
    x = torch.randn(3, 32, generator=torch.Generator().manual_seed(0)) * 10
    exported = running.export(function, x)
    return exported, envoi.export(exported), x, function(x)


@pytest.mark.parametrize("name", [*PRODUCTS, *OTHERS])
def test_an_operator_gives_pytorchs_values(name, device):
    _, program, x, expected = lowered(name)
    size = float(expected.float().nan_to_num().abs().sum()) / max(expected.numel(), 1)
    torch.testing.assert_close(
        running.load(program, device)(x), expected, rtol=1e-5, atol=1e-5 * size, equal_nan=True
    )
    assert ("quantized_matmul" in str(program)) == (name in PRODUCTS)


def test_float8_state(device):
    def remember(module, x):
        before = module.last.float()
        module.last.copy_(x)
        return before + module.last.float()

    module, x = running.Stateful(remember, last=WEIGHT[0].clone()), torch.randn(32)
    model = running.load(torch.export.export(module, (x,)), device)
    module.last = WEIGHT[0].clone()
    for gain in (1, 7):
        running.assert_matches(model(x * gain), module(x * gain), exact=True)


@pytest.mark.parametrize(
    ("function", "example", "cause"),
    [
        (lambda x: x.float(), WEIGHT, "the input .* is torch.float8_e4m3fn"),
        (lambda x: x.to(FLOAT8), ROWS, "the result .* is torch.float8_e4m3fn"),
        (lambda x: x.to(torch.float8_e5m2).float(), ROWS, "no dtype torch.float8_e5m2"),
        (lambda x: x.to(torch.float8_e4m3fnuz).float(), ROWS, "no dtype torch.float8_e4m3fnuz"),
        (lambda x: x.to(FLOAT8).view(torch.uint8), ROWS, "cannot be viewed as torch.uint8"),
        (
            lambda x: x.to(FLOAT8).view(torch.int32),
            WEIGHT.float(),
            "cannot be viewed as torch.int32",
        ),
    ],
)
def test_what_is_refused(function, example, cause):
    with pytest.raises(envoi.UnsupportedError, match=cause):
        envoi.export(running.export(function, example))


@functools.cache
def with_torchao(name):
    from torchao import quantization
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    torch.manual_seed(0)
    dtype = torch.bfloat16 if "bfloat16" in name else torch.float32
    module = nn.Sequential(nn.Linear(256, 512), nn.ReLU()).to(dtype).eval().requires_grad_(False)
    if "weights" in name:
        quantization.quantize_(module, quantization.Float8WeightOnlyConfig())
    else:
        # Float8DynamicActivationFloat8WeightConfig makes this very tensor, but asks for a GPU.
        each = quantization.PerRow() if "rows" in name else quantization.PerTensor()
        weight = quantization.Float8Tensor.from_hp(
            module[0].weight,
            granularity=each,
            mm_config=Float8MMConfig(use_fast_accum=True),
            act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=each),
        )
        module[0].weight = nn.Parameter(weight, requires_grad=False)
    length = {1: torch.export.Dim("length", min=2, max=99)}
    exported = torch.export.export(
        module, (torch.randn(2, 5, 256).to(dtype),), dynamic_shapes=[length]
    )
    return module, dtype, exported, envoi.export(exported)


TORCHAO = ["weights", "rows in bfloat16", slow("weights in bfloat16"), slow("tensor")]


@pytest.mark.parametrize("name", TORCHAO)
def test_torchaos_configurations(name, device, tmp_path):
    pytest.importorskip("torchao")
    if "rows" in name:
        skip_older_scaled_mm()
    module, dtype, _, program = with_torchao(name)
    torch.manual_seed(1)
    x = torch.randn(2, 21, 256).to(dtype)
    x[0, 3, 7] = 300
    error = relative_error(running.load(program, device)(x).float(), module(x).float())
    assert error < (1e-5 if dtype == torch.float32 else 5e-3)
    assert "quantized_matmul" in str(program)
    program.save(tmp_path / "model.envoi")
    assert (tmp_path / "model.envoi").stat().st_size < 1.1 * 256 * 512


def delegated(exported):
    from executorch.exir import EdgeCompileConfig

    # The Edge dialect's table of dtypes has no float8.
    pte = running.Pte(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    pte.assert_whole()
    return pte


@pytest.mark.executorch
@pytest.mark.parametrize("name", ["scaled_mm by rows", *map(slow, ["pt2e", "affine", "recipes"])])
def test_a_pte_has_one_delegate_call(name):
    exported, _, x, expected = lowered(name)
    pte = delegated(exported)
    assert relative_error(pte.load("cpu")(x)[0], expected) < 1e-5


@pytest.mark.slow
@pytest.mark.executorch
@pytest.mark.parametrize("name", TORCHAO)
def test_torchaos_configurations_in_a_pte(name):
    module, dtype, exported, _ = with_torchao(name)
    pte, x = delegated(exported), torch.randn(2, 9, 256).to(dtype)
    assert relative_error(pte.load("cpu")(x)[0].float(), module(x).float()) < 5e-3
    assert len(pte.buffer) < 1.2 * 256 * 512
