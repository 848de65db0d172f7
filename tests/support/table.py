"""Tables of operator tests. A table is exported as one model, which keeps the tests quick."""

import functools
import itertools

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import envoi
from support.running import Pte, assert_matches, copies, export, load

NAN, INF = float("nan"), float("inf")

_generator = torch.Generator().manual_seed(0)


def floats(*shape, dtype=torch.float32):
    return torch.randn(
        shape, generator=_generator, dtype=torch.promote_types(dtype, torch.float32)
    ).to(dtype)


def integers(*shape, low=-50, high=50, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_generator).to(dtype)


def booleans(*shape):
    return integers(*shape, low=0, high=2, dtype=torch.bool)


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def specials(dtype=torch.float32):
    return torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 7.0], dtype=dtype)


class Case:
    """A function and its inputs.

    `also` holds more inputs for the same export: the axes whose sizes differ there are dynamic.
    `since` is the first torch that is known to run and trace the case rightly itself.
    """

    def __init__(self, name, function, *inputs, also=(), exact=False, since="2.11"):
        self.name, self.function, self.exact, self.since = name, function, exact, since
        self.calls = [inputs, *also]

    def inputs(self, turn):
        return copies(self.calls[turn % len(self.calls)])

    def dynamic_axes(self):
        for variants in zip(*self.calls, strict=True):
            sizes = zip(*(x.shape for x in variants), strict=True)
            yield {
                axis: Dim.DYNAMIC(max=max(*seen, 3))
                for axis, seen in enumerate(sizes)
                if len(set(seen)) > 1
            }


class Table:
    def __init__(self, *cases):
        self.cases = [case for case in cases if torch.__version__ >= case.since]
        self._turns = max(len(case.calls) for case in cases)
        self._results = {}

    def each_case(self, test):
        names = [case.name for case in self.cases]
        return pytest.mark.parametrize("case", self.cases, ids=names)(test)

    def check(self, case, device, *, through_pte=False):
        """Compares one case's results, and its inputs after the call, with eager PyTorch's."""
        key = (device, through_pte)
        if key not in self._results:
            try:
                self._results[key] = self._run(device, through_pte)
            except Exception as error:
                self._results[key] = error
        if isinstance(self._results[key], Exception):
            if len(self.cases) > 1:
                # If this case is the cause, it says so more clearly alone.
                Table(case).check(case, device, through_pte=through_pte)
            raise self._results[key]
        for turn in range(len(case.calls)):
            inputs = case.inputs(turn)
            expected = case.function(*inputs)
            actual = self._results[key][turn][self.cases.index(case)]
            assert_matches(actual, (expected, inputs), exact=case.exact)

    def _split(self, flat_inputs):
        remaining = iter(flat_inputs)
        return [list(itertools.islice(remaining, len(case.calls[0]))) for case in self.cases]

    def _inputs(self, turn):
        return [x for case in self.cases for x in case.inputs(turn)]

    def _forward(self, *flat_inputs):
        pairs = zip(self.cases, self._split(flat_inputs), strict=True)
        return [pytree.tree_leaves(case.function(*inputs)) for case, inputs in pairs]

    @functools.cached_property
    def exported(self):
        dynamic = tuple(axes for case in self.cases for axes in case.dynamic_axes())
        return export(self._forward, *self._inputs(0), dynamic=dynamic)

    @functools.cached_property
    def program(self):
        return envoi.export(self.exported)

    @functools.cached_property
    def _pte(self):
        pte = Pte(self.exported)
        pte.assert_whole()
        return pte

    def _run(self, device, through_pte):
        model = self._pte.load(device) if through_pte else load(self.program, device)
        turns = []
        for turn in range(self._turns):
            inputs = self._inputs(turn)
            results = pytree.tree_unflatten(
                pytree.tree_leaves(model(*inputs)), self.exported.call_spec.out_spec
            )
            turns.append(list(zip(results, self._split(inputs), strict=True)))
        return turns


def table_test(*cases, through_pte=False):
    """A test of every case on every device, and with `through_pte` by way of ExecuTorch too."""
    table = Table(*cases)
    routes = ["direct", pytest.param("pte", marks=pytest.mark.executorch)][: 1 + through_pte]

    @table.each_case
    @pytest.mark.parametrize("route", routes)
    def test(case, route, device):
        table.check(case, device, through_pte=route == "pte")

    return test
