"""`envoi.export(..., quantize="int8")`."""

import functools

import pytest
import torch
from torch import nn

import envoi
from support import running
from support.int8 import Encoder, Residual, int8_steps, network, relative_error


def quantize(module, batches, **options):
    return envoi.export(module, batches[0], quantize="int8", calibration=batches, **options)


def error_on(model, module, batches):
    ours, theirs = (torch.cat([each(*batch) for batch in batches]) for each in (model, module))
    return relative_error(ours, theirs)


@functools.cache
def quantized_network(kind):
    module, batches = network(kind)
    return module, batches, quantize(module, batches, max_error=1)


@pytest.mark.parametrize("kind", [Residual, Encoder])
def test_the_reported_error_is_the_devices(kind, device):
    module, batches, program = quantized_network(kind)
    model, report = running.load(program, device), program.quantization
    assert 0 < report.error < 0.01
    assert error_on(model, module, batches) == pytest.approx(report.error, rel=0.1)
    assert (len(report.int8_layers), report.float_layers) == (6, [])
    assert sum(report.shares.values()) == pytest.approx(1)
    assert "6 of 6 layers are in int8" in str(report)
    if device == "cpu":
        assert len(int8_steps(model)) == 6
        assert kind is Encoder or all("in registers" in step for step in int8_steps(model))
    if device == "cuda":
        # The depthwise convolution stays in floats.
        assert len(int8_steps(model)) == (6 if kind is Encoder else 5)


@pytest.mark.parametrize("kind", [Residual, Encoder])
def test_bfloat16_leaves_the_integer_layers_alone(kind):
    module, batches, program = quantized_network(kind)
    model = envoi.load(program, device="cpu", precision="bfloat16")
    assert error_on(model, module, batches) < 2 * program.quantization.error
    assert len(int8_steps(model)) == 6


def test_a_file_holds_bytes_and_no_floats(tmp_path):
    module = nn.Linear(512, 512).eval()
    quantize(module, [(torch.randn(4, 512),)]).save(tmp_path / "model.envoi")
    assert (tmp_path / "model.envoi").stat().st_size < 1.2 * 512 * 512


def test_a_channel_with_outliers_does_not_drown_the_others():
    torch.manual_seed(0)
    module, sizes = nn.Linear(64, 64).eval().requires_grad_(False), torch.ones(64)
    sizes[7], module.weight[:, 7] = 300, module.weight[:, 7] / 300
    batches = [(torch.randn(50, 64) * sizes,) for _ in range(6)]
    model = running.load(quantize(module, batches[:4]), "cpu")
    assert error_on(model, module, batches[4:]) < 0.03


class Fragile(nn.Module):
    """The small layer's result is a difference of two large numbers."""

    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Linear(64, 256), nn.Linear(2, 256, bias=False)
        self.small.weight.data = torch.tensor([1.0, -1.0]).repeat(256, 1)

    def forward(self, x):
        return self.large(x) + self.small(torch.stack([x[:, 0] * 50 + x[:, 1], x[:, 0] * 50], 1))


def test_the_layers_that_cause_the_error_stay_in_floats():
    torch.manual_seed(0)
    module = Fragile().eval().requires_grad_(False)
    batches = [(torch.randn(30, 64),) for _ in range(3)]
    for max_error, kept in [
        (None, ["small"]),
        (0.02, ["small"]),
        (9, []),
        (1e-6, ["small", "large"]),
    ]:
        program = quantize(module, batches, max_error=max_error)
        model = running.load(program, "cpu")
        assert program.quantization.float_layers == kept
        assert (error_on(model, module, batches) < min(max_error or 1, 0.02)) == bool(kept)
        assert len(int8_steps(model)) == 2 - len(kept)


class Unusual(nn.Module):
    """A weight that is used twice, one that is transposed, state, and a path for one row."""

    def __init__(self):
        super().__init__()
        self.twice, self.matrix = nn.Linear(16, 16), nn.Parameter(torch.randn(16, 8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, gain):
        self.calls += 1
        x.mul_(gain)
        y = self.twice(self.twice(x).relu() * 30)
        return torch.addmm(x[:, :8], y if x.shape[0] > 1 else -y, self.matrix)


def test_calibrating_changes_neither_the_module_nor_the_batches():
    torch.manual_seed(0)
    module = Unusual().eval().requires_grad_(False)
    batches = [{"gain": torch.tensor(2.0), "x": torch.randn(rows, 16)} for rows in (40, 0, 90)]
    before = running.copies([batches, module.state_dict()])
    program = envoi.export(
        module,
        (torch.randn(5, 16),),
        {"gain": torch.tensor(1.0)},
        {"x": {0: torch.export.Dim("rows")}, "gain": None},
        quantize="int8",
        calibration=iter(batches),
        max_error=1,
    )
    running.assert_matches([batches, module.state_dict()], before, exact=True)
    assert program.quantization.int8_layers == ["twice", "twice (2)", "matrix"]
    model = running.load(program, "cpu")
    for rows in (1, 33):
        x, gain = torch.randn(rows, 16), torch.tensor(2.0)
        assert relative_error(model(x.clone(), gain=gain), module(x, gain=gain)) < 0.1
        assert len(int8_steps(model)) == 3


def test_an_input_of_zeros_and_a_weight_of_zeros():
    module = (
        nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 4)).eval().requires_grad_(False)
    )
    module[0].weight.zero_()
    x = torch.randn(3, 8)
    torch.testing.assert_close(running.load(quantize(module, [(x,)]), "cpu")(x), module(x))


X = torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantize": "int4", "calibration": [X]}, 'must be "int8", "fp8" or None'),
        ({"quantize": "int8"}, "needs calibration"),
        ({"calibration": [X]}, 'need quantize="int8"'),
        ({"quantize": "int8", "calibration": [X], "max_error": 0}, "a number above 0"),
        ({"quantize": "int8", "calibration": []}, "has no batches"),
        ({"quantize": "int8", "calibration": [X, (X, X)]}, "batch 1 has 2, but the model takes"),
        ({"quantize": "int8", "calibration": [X[:1]]}, r"float32 \[2, 4\], not .* \[1, 4\]"),
        ({"quantize": "int8", "calibration": ["text"]}, "must be a tensor, not str"),
        ({"quantize": "int8", "calibration": [X / 0]}, "infinite or NaN"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(envoi.InputError, match=cause):
        envoi.export(nn.Linear(4, 4).eval(), (X,), **options)


def test_a_model_without_layers_is_refused():
    with pytest.raises(envoi.UnsupportedError, match="nothing to quantize"):
        quantize(nn.ReLU().eval(), [(X,)])
