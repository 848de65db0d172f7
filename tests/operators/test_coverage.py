"""Every Core ATen overload has a handler, the docs say so, and PyTorch's own samples pass."""

import random

import pytest
import torch

from envoi._lowering.registry import find_handler
from support import operator_docs

# `make opinfo` runs all the entries and all their samples.
ENTRIES, SAMPLES = 16, 3


def test_every_core_overload_is_handled_or_excluded():
    core = list(operator_docs.core_overloads())
    assert torch.ops.aten.convolution.default in core
    assert [op for op in core if not (find_handler(op) or operator_docs.why_excluded(op))] == []


@pytest.mark.skipif(
    not torch.__version__.startswith("2.14"), reason="the page describes torch 2.14"
)
def test_the_page_is_up_to_date():
    assert operator_docs.PAGE.read_text() == operator_docs.page(), "run `make operator-docs`"


@pytest.mark.parametrize("draw", range(ENTRIES))
def test_pytorch_samples(draw, device):
    pytest.importorskip("expecttest")
    from support import opinfo

    choose = random.Random(draw)
    name = choose.choice([name for name in sorted(opinfo.entries()) if opinfo.dtypes_of(name)])
    samples = opinfo.samples_of(name, choose.choice(opinfo.dtypes_of(name)))
    counts, failures = opinfo.check(samples[:SAMPLES], [device])
    assert failures == []
    assert counts.total() > 0


@pytest.mark.parametrize("name", ["fmod", "remainder"])
def test_a_remainder_whose_quotient_overflows_is_no_failure(name, device):
    pytest.importorskip("expecttest")
    from torch.testing._internal.opinfo.core import SampleInput

    from support import opinfo

    x, y = torch.full((64,), -8.4375), torch.full((64,), 1.2e-38)
    counts, failures = opinfo.check(
        [opinfo.Sample(opinfo.entries()[name], SampleInput(x, y))], [device]
    )
    assert failures == []
    assert set(counts) <= {"MATCHES", "MATCHES_FLOAT64"}
