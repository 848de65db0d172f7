"""The cuda device's kernels for dense attention, beside PyTorch in float64."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support.running import export, has_wgmma, load

pytestmark = [pytest.mark.parametrize("device", ["cuda"]), pytest.mark.usefixtures("first_choices")]

#: Of each row of the result.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def attend(queries, keys, values, mask=None, **options):
    return F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True, **options)


def converted(inputs, dtype):
    return [x.to("cuda", dtype if x.is_floating_point() else None) for x in inputs]


def compiled(function, inputs, dtype, device, dynamic=None):
    examples = [x.cpu() for x in converted(inputs, dtype)]
    return load(export(function, *examples, dynamic=dynamic), device)


def assert_ran_on_tensor_cores(model, dtype):
    kernels = model._core.describe_last_run()
    streams = has_wgmma() and dtype != torch.float32
    assert ("streamed" if streams else "warps") in kernels


def check(model, function, inputs, dtype):
    inputs = converted(inputs, dtype)
    exact = function(*converted(inputs, torch.float64))
    # A second call finds the counters as the first left them.
    for _ in range(2):
        errors = (model(*inputs) - exact).norm(dim=-1)
        assert (errors <= TOLERANCES[dtype] * exact.norm(dim=-1)).all()


def compile_and_check(function, inputs, dtype, device):
    model = compiled(function, inputs, dtype, device)
    check(model, function, inputs, dtype)
    assert_ran_on_tensor_cores(model, dtype)


def padding(batch, keys):
    """From a sequence that is all padding to one that has none."""
    lengths = torch.linspace(0, keys, batch).round()
    return (torch.arange(keys) < lengths[:, None]).view(batch, 1, 1, keys)


MASKS = {
    "padding": lambda case: padding(case.batch, case.keys),
    "left_padding": lambda case: padding(case.batch, case.keys).flip(-1),
    "key_bias": lambda case: torch.randn(case.keys).where(padding(case.batch, case.keys), -1e3),
    "bias": lambda case: torch.randn(1, case.heads, case.queries, case.keys),
    "pairs": lambda case: torch.rand(case.batch, 1, case.queries, case.keys) < 0.3,
}


@dataclass(frozen=True)
class Case:
    queries: int
    keys: int
    size: int = 64
    dtype: torch.dtype = torch.bfloat16
    batch: int = 5
    heads: int = 12
    groups: int = 12
    causal: bool = False
    mask: str = ""

    def operands(self):
        queries = 2 * torch.randn(self.batch, self.heads, self.queries, self.size)
        queries[:, :, ::7] = 0
        keys, values = torch.randn(2, self.batch, self.groups, self.keys, self.size)
        # These move a query's peak in the middle of the keys.
        keys *= 1 + 4 * (torch.rand(self.keys, 1) < 0.01)
        return [queries, keys, values, *([MASKS[self.mask](self)] if self.mask else [])]


CASES = {
    "whole_tiles": Case(768, 1024),
    "ragged": Case(1025, 1025, dtype=torch.float16),
    "short": Case(197, 197, batch=40),
    "cross": Case(1500, 77, 40),
    "one_key_over": Case(600, 257, 72),
    "causal": Case(1100, 1100, causal=True, groups=4),
    "causal_128": Case(900, 900, 128, torch.float16, causal=True, groups=1),
    "causal_with_few_keys": Case(900, 300, 80, causal=True),
    "causal_with_many_keys": Case(500, 900, 32, causal=True),
    "wide": Case(300, 500, 160),
    "widest": Case(300, 500, 256, causal=True),
    "autoencoder": Case(2100, 2100, 512, batch=2, heads=1, groups=1),
    "split_heads": Case(900, 700, 320, torch.float16, heads=3, groups=3, mask="padding"),
    "padding": Case(600, 601, mask="padding"),
    "left_padding": Case(600, 512, 128, mask="left_padding"),
    "key_bias": Case(700, 300, 72, torch.float16, mask="key_bias"),
    "bias": Case(500, 500, mask="bias"),
    "pairs": Case(500, 333, 128, mask="pairs"),
    "float32": Case(197, 197, dtype=torch.float32, mask="padding"),
    "float32_one_sequence": Case(128, 128, 32, torch.float32, batch=1),
    "float32_windows": Case(49, 49, 32, torch.float32, batch=64, mask="bias"),
    "float32_causal": Case(700, 700, 40, torch.float32, groups=3, causal=True),
    "float32_wide": Case(70, 900, 128, torch.float32, mask="pairs"),
}


@pytest.mark.parametrize("name", CASES)
def test_shapes_and_masks(name, device):
    case = CASES[name]

    def function(*inputs):
        return attend(*inputs, is_causal=case.causal)

    inputs = case.operands()
    compile_and_check(function, inputs, case.dtype, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_slices_of_one_projection_with_a_gate(dtype, device):
    def function(merged, gate):
        queries, keys, values = merged.unflatten(-1, (3, 8, 40)).permute(2, 0, 3, 1, 4)
        return attend(queries, keys, values).transpose(1, 2).flatten(2) * gate

    inputs = [torch.randn(4, 900, 960), torch.randn(4, 900, 320)]
    compile_and_check(function, inputs, dtype, device)


def test_padding_that_is_joined_with_a_true_condition_stays_one_row(device):
    def function(queries, keys, values, mask):
        return attend(
            queries, keys, values, (torch.arange(300, device=mask.device) >= 0)[:, None] & mask
        )

    inputs = Case(300, 400, mask="padding").operands()
    model = compiled(function, inputs, torch.bfloat16, device)
    check(model, function, inputs, torch.bfloat16)
    assert "bool" not in model._core.describe_last_run()


def test_keys_that_all_sequences_share(device):
    def function(queries, keys, values):
        return attend(queries, keys.expand(6, 8, -1, -1), values.expand(6, 8, -1, -1))

    inputs = [torch.randn(6, 8, 700, 64), torch.randn(1, 8, 500, 64), torch.randn(6, 1, 500, 64)]
    compile_and_check(function, inputs, torch.float16, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("mask", ["", "padding"])
def test_sizes_that_change(mask, dtype, device):
    def function(*inputs):
        return attend(*inputs, is_causal=not mask)

    def operands(batch, length):
        return Case(length, length, batch=batch, mask=mask).operands()

    batch, length = Dim("batch"), Dim("length")
    dynamic = ({0: batch, 2: length},) * 3 + ({0: batch, 3: length},) * bool(mask)
    model = compiled(function, operands(3, 500), dtype, device, dynamic)
    for sizes in [(3, 500), (1, 1), (2, 129), (0, 4), (7, 1000)]:
        check(model, function, operands(*sizes), dtype)
    assert_ran_on_tensor_cores(model, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_huge_scores_pick_one_value(dtype, device):
    _, keys, values = Case(400, 600).operands()
    picks = torch.randint(600, (400,))
    keys = 6e4 * F.normalize(keys, dim=-1)
    inputs = converted([keys[:, :, picks], keys, values], dtype)
    model = compiled(attend, inputs, dtype, device)
    torch.testing.assert_close(model(*inputs), inputs[2][:, :, picks], rtol=5e-7, atol=0)
    assert_ran_on_tensor_cores(model, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_lowest_bias_on_every_key_weighs_them_alike(dtype, device):
    inputs = Case(400, 600).operands()
    inputs.append(torch.zeros(600).where(padding(5, 600), torch.finfo(dtype).min))
    compile_and_check(attend, inputs, dtype, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_infinities_and_nans_reach_only_the_results_that_read_them(dtype, device):
    queries, keys, values = clean = converted(Case(400, 600).operands(), dtype)
    queries[0, 3] = queries[0, 3].abs() + 0.1
    model = compiled(attend, clean, dtype, device)
    expected = model(*clean).clone()

    queries[0, 0, 5, 9] = expected[0, 0, 5] = torch.nan
    keys[0, 1, 599, 0] = expected[0, 1] = torch.nan
    values[0, 2, 300, 7] = expected[0, 2, :, 7] = -torch.inf
    values[0, 2, 0, 8] = expected[0, 2, :, 8] = torch.nan
    queries[1, 0, 17] *= 50
    keys[0, 3, 200, 4] = -torch.inf
    actual = model(queries, keys, values)

    without = attend(*(x[:1, 3:4].double() for x in clean))[0, 0]
    assert (actual[0, 3] - without).norm() <= TOLERANCES[dtype] * without.norm()
    expected[0, 3], expected[1, 0, 17] = actual[0, 3], actual[1, 0, 17]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert_ran_on_tensor_cores(model, dtype)


@pytest.mark.parametrize(("length", "size"), [(49, 32), (197, 64), (2000, 64), (300, 128)])
def test_float32_is_as_accurate_as_pytorchs(length, size, device):
    inputs = [torch.randn(2, 4, length, size) for _ in range(3)]
    # Sums of one sign show any bias of the rounding.
    inputs[2][1] += 3
    exact = attend(*(x.double() for x in inputs))
    model = compiled(attend, inputs, torch.float32, device)
    actual = model(*converted(inputs, torch.float32)).cpu()
    for ours, theirs, wanted in zip(actual, attend(*inputs), exact, strict=True):
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm()
    assert_ran_on_tensor_cores(model, torch.float32)


def test_wide_heads_of_any_length_without_a_head_axis(device):
    """PyTorch keeps the weights of these in float32, which only the tiled kernel does."""

    def function(x):
        return F.scaled_dot_product_attention(x, x, x, scale=0.01)

    dynamic = ({1: Dim("length")},)
    model = compiled(function, [torch.randn(2, 200, 512)], torch.float16, device, dynamic)
    for length in (1, 77, 300):
        check(model, function, [torch.randn(2, length, 512)], torch.float16)
    assert "warps" in model._core.describe_last_run()
