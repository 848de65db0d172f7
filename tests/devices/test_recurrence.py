"""Linear recurrences, against a loop over each sequence's tokens in float64."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import envoi
from support.products import assert_near, build, one_operator
from support.running import planned_capability

#: Each span is its first position and its count.
MIXED = ((7, 1), (0, 37), (40, 16), (0, 1), (3, 2), (9, 100), (1, 15))


@dataclass(frozen=True)
class Case:
    key_size: int
    value_size: int
    heads: int = 4
    groups: int = 2
    is_delta: bool = False
    #: Whether the decay differs along the keys, and along the values.
    decays: tuple = (False, False)


CASES = {
    "gated_delta": Case(128, 128, is_delta=True),
    "kimi_delta": Case(32, 24, is_delta=True, decays=(True, False)),
    "mamba2": Case(64, 64, groups=1),
    "mamba": Case(16, 200, heads=1, groups=1, decays=(True, True)),
    "odd_sizes": Case(37, 67, heads=3, groups=3, is_delta=True, decays=(False, True)),
    "sizes_of_one": Case(1, 1, heads=1, groups=1, is_delta=True),
    "narrow_delta": Case(48, 16, heads=2, is_delta=True),
    "long_keys": Case(600, 5, heads=2),
}


def operands_of(case, tokens):
    """Some tokens forget everything, write nothing, or write a large value."""
    torch.manual_seed(0)
    queries, keys = torch.randn(2, tokens, case.groups, case.key_size) * case.key_size**-0.5
    values = torch.randn(tokens, case.heads, case.value_size)
    values[5::11, 0, 0] *= 50
    rows, columns = (
        x if y else 1 for x, y in zip((case.key_size, case.value_size), case.decays, strict=True)
    )
    decay = torch.rand(tokens, rows, case.heads, columns) ** 0.1
    decay[20::23] = 0
    beta = torch.rand(tokens, case.heads)
    beta[3::7] = 0
    return [queries, keys, values, decay, beta]


def expected_of(case, operands, state):
    results, state = [], state.double()
    for query, key, value, decay, beta in zip(*(x.double() for x in operands), strict=True):
        query, key = (x.repeat_interleave(case.heads // case.groups, 0) for x in (query, key))
        state = state * decay
        if case.is_delta:
            value = value - torch.einsum("khv,hk->hv", state, key)
        state = state + torch.einsum("hk,hv,h->khv", key, value, beta)
        results.append(torch.einsum("khv,hk->hv", state, query))
    return torch.stack(results), state


@pytest.mark.parametrize("tokens", [1, 50, 70])
@pytest.mark.parametrize("name", ["gated_delta", "mamba", "odd_sizes"])
def test_one_sequence(name, tokens, device):
    case = CASES[name]
    operands = operands_of(case, tokens)
    state = torch.randn(1, case.key_size, case.heads, case.value_size)

    def recur(builder, *values):
        return builder.emit("recurrence", *values, is_delta=case.is_delta)

    model = build(recur, [*operands, state], device)
    expected = torch.cat(expected_of(case, operands, state[0]))
    assert_near(model(*operands, state), expected, torch.float32)
    assert "recurrence" in model.kernels()


@pytest.mark.parametrize("name", CASES)
def test_each_span_has_only_its_own_state(name, device):
    """The slots of spans at position 0, and those of none, hold NaN."""
    case = CASES[name]
    counts = [count for _, count in MIXED]
    operands = operands_of(case, sum(counts))
    slots = torch.tensor([5, 1, 0, 1, 5, 6, 0])
    states = torch.randn(7, case.key_size, case.heads, case.value_size)
    states[1:5] = torch.nan
    spans, results, last_states = [], [], []
    for (position, count), slot in zip(MIXED, slots, strict=True):
        spans.append([first := sum(map(len, results)), count, position])
        own = [x[first : first + count] for x in operands]
        start = states[slot] if position else torch.zeros_like(states[slot])
        result, state = expected_of(case, own, start)
        results.append(result)
        last_states.append(state)
    inputs = [*operands, states, torch.tensor(spans), slots]
    run = one_operator("paged_recurrence", inputs, device, is_delta=case.is_delta)
    expected = torch.cat(results + last_states).numpy()
    np.testing.assert_allclose(run(), expected, rtol=0, atol=1e-5 * abs(expected).max())
    assert "paged_recurrence" in run.kernels()
    # With 100 KiB of shared memory, a chunk of wide heads does not fit.
    if device == "cuda" and planned_capability() not in ((8, 6), (8, 9), (12, 0)):
        assert ("in chunks" in run.kernels()) == (name in ("gated_delta", "mamba2", "narrow_delta"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [3, 1000])
@pytest.mark.parametrize("device", ["cuda"])
def test_the_cuda_device_widens_and_normalizes_by_itself(tokens, dtype, device):
    """Nothing is forgotten here, so that errors would add up."""
    case = CASES["gated_delta"]
    queries, keys, values, decay, beta = operands_of(case, tokens)
    keys[2] = 0
    narrow = [(x * 9).to(dtype) for x in (queries, keys, values)]
    norms = torch.tensor([0.25, 1e-3, 128**-0.5, 1e-8])
    wide = [
        torch.nn.functional.rms_norm(x.double(), [128], eps=float(epsilon)) * scale
        for x, (scale, epsilon) in zip(narrow, norms.view(2, 2), strict=False)
    ]
    states = torch.randn(1, case.key_size, case.heads, case.value_size)
    rest = [torch.ones_like(decay), beta]
    inputs = [*narrow, *rest, states, torch.tensor([[0, tokens, 5]]), torch.tensor([0]), norms]
    run = one_operator("paged_recurrence", inputs, device, is_delta=True)
    expected = torch.cat(expected_of(case, [*wide, narrow[2], *rest], states[0])).numpy()
    np.testing.assert_allclose(run(), expected, rtol=0, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("operand", range(5))
def test_a_nan_reaches_no_earlier_token_and_no_other_head(operand, device):
    case = Case(32, 32, groups=4, is_delta=True)
    operands = operands_of(case, 80)
    operands[operand][41].view(case.heads, -1)[1, 0] = torch.nan
    state = torch.randn(1, case.key_size, case.heads, case.value_size)
    model = build(lambda b, *x: b.emit("recurrence", *x, is_delta=True), [*operands, state], device)
    expected = torch.cat(expected_of(case, operands, state[0])).float()
    assert expected[41:, 1].isnan().any()
    torch.testing.assert_close(model(*operands, state), expected, rtol=0, atol=1e-3, equal_nan=True)


def test_a_state_that_is_too_large_is_refused():
    case = Case(1025, 1)
    operands = [*operands_of(case, 1), torch.zeros(1, 1025, 4, 1)]
    with pytest.raises(envoi.Error, match="above the limit of 1024"):
        build(lambda builder, *x: builder.emit("recurrence", *x, is_delta=False), operands, "cpu")
