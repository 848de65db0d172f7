"""FP8 products on the cuda device's tensor cores, beside their definition in float64."""

import copy

import pytest
import torch
from torch import nn

import envoi
from envoi import language
from support import running
from support.families import random_tokens
from support.int8 import relative_error
from support.language import language_model

pytestmark = pytest.mark.parametrize("device", ["cuda"])

FLOAT8 = torch.float8_e4m3fn
#: Rounding to bfloat16 gives 0.0017, and the tensor cores' sums add about as much.
TOLERANCE = 0.004
LAYERS = {
    "ragged": (lambda: nn.Linear(40, 22), (9, 40)),
    "large": (lambda: nn.Linear(768, 416), (9001, 768)),
    "deep": (lambda: nn.Linear(9008, 256), (2100, 9008)),
    "stem": (lambda: nn.Conv2d(3, 20, 7, 2, 3), (2, 3, 31, 30)),
    "picture": (lambda: nn.Conv2d(128, 64, 3, 1, 1), (12, 128, 40, 41)),
}


@pytest.fixture(autouse=True)
def with_float8(device):
    if running.planned_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    torch.manual_seed(0)


def count_products(model):
    return model._core.describe_last_run().count(" in FP8, ")


def quantize(module, example):
    """Inputs get the scale 1/64."""
    calibration = [(torch.full_like(example[:2], 3),)]
    dynamic = [{0: torch.export.Dim("rows")}]
    return envoi.export(
        module,
        (example,),
        dynamic_shapes=dynamic,
        quantize="fp8",
        calibration=calibration,
        max_error=1,
    )


def by_definition(layer, x):
    layer = copy.deepcopy(layer).float()
    scales = layer.weight.abs().amax(tuple(range(1, x.dim())), keepdim=True) / 448
    layer.weight.copy_((layer.weight / scales).to(FLOAT8).float() * scales)
    rounded = (x.float() * 64).clamp(-448, 448).to(FLOAT8).double() / 64
    return layer.double()(rounded)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_layer_is_its_definition(name, dtype, device):
    make, shape = LAYERS[name]
    layer, x = make().to(dtype).eval().requires_grad_(False), torch.randn(shape).to(dtype)
    layer.bias[1], x[1] = 0, 0
    x[0].view(-1)[:2] = torch.tensor([1e4, -torch.inf])
    model = running.load(quantize(layer, x), device)
    actual = model(x)
    assert count_products(model) == 1
    assert relative_error(actual, by_definition(layer, x)) < TOLERANCE
    assert not actual[1, 1].any()

    x[-1].view(-1)[-1] = torch.nan
    assert torch.equal(model(x).isnan(), by_definition(layer, x).isnan())
    for rows in (0, 1):
        assert model(x[:rows]).shape == actual[:rows].shape


def test_a_deep_sum_of_one_sign_does_not_stall(device):
    """Truncation takes up to 2% off a run of such terms, and would take more off the whole."""
    layer = nn.Linear(32768, 128, bias=False).bfloat16().eval().requires_grad_(False)
    layer.weight.abs_()
    x = torch.rand(1100, 32768).bfloat16()
    model = running.load(quantize(layer, x), device)
    assert relative_error(model(x), by_definition(layer, x)) < 0.02
    assert count_products(model) == 1


def test_activations_stay_in_bytes_between_layers(device):
    layers = nn.LayerNorm(256), nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)
    module, x = nn.Sequential(*layers).bfloat16().eval(), torch.randn(300, 256).bfloat16()
    program = envoi.export(module, (x,), quantize="fp8", calibration=[(x,)], max_error=1)
    model = running.load(program, device)
    assert relative_error(model(x).float(), running.load(program, "cpu")(x).float()) < 0.02
    assert len(model._core.describe_last_run().splitlines()) == 3
    assert count_products(model) == 2


def test_float32_keeps_its_sums_in_float32(device):
    layer, x = nn.Linear(768, 64).eval().requires_grad_(False), torch.randn(50, 768)
    model = running.load(quantize(layer, x), device)
    assert relative_error(model(x), by_definition(layer, x)) < 1e-6
    assert count_products(model) == 0


def test_scaled_mm_to_a_half_type(device):
    weight, by_column = (torch.randn(64, 256) * 40).to(FLOAT8), torch.rand(1, 64)

    def function(x, by_row):
        return torch._scaled_mm(x.to(FLOAT8), weight.T, by_row, by_column, out_dtype=torch.bfloat16)

    x, by_row = torch.randn(70, 256) * 10, torch.rand(70, 1)
    model = running.load(running.export(function, x, by_row), device)
    expected = (x.to(FLOAT8).double() * by_row) @ (weight.T.double() * by_column)
    assert relative_error(model(x, by_row), expected) < TOLERANCE
    assert count_products(model) == 1


def test_a_few_rows_take_the_gemv(device):
    layer, x = nn.Linear(768, 64).bfloat16().eval().requires_grad_(False), torch.randn(8, 768)
    x, calibration = x.bfloat16(), [(torch.full_like(x, 3).bfloat16(),)]
    program = envoi.export(layer, (x,), quantize="fp8", calibration=calibration, max_error=1)
    model = running.load(program, device)
    assert relative_error(model(x), by_definition(layer, x)) < TOLERANCE
    assert "few rows" in model._core.describe_last_run()


def test_a_prompt_takes_the_tensor_cores(device):
    source = language_model("llama").requires_grad_(False)
    program = language.export(source, cache_length=48, dtype="bfloat16", quantize="fp8")
    ours, theirs = (running.load(program, each) for each in (device, "cpu"))
    inputs = torch.tensor([random_tokens(0, 30)]), torch.arange(30)[None]
    expected = source(inputs[0]).logits[:, -1]
    errors = [relative_error(model(*inputs).float(), expected) for model in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1] < 0.4
    # The last layer's last product is of one token.
    assert count_products(ours) == 4 * source.config.num_hidden_layers - 1
