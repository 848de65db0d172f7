"""Seeded random graphs of dynamic sizes give eager PyTorch's results at any sizes, 0 and 1 too."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.random_steps import DTYPES, any_axis, binary, broadcasts, cast, is_exact, unary
from torch.export import Dim

import envoi
from support.running import Function, load

GRAPHS_PER_MODEL, STEPS = 6, 10
#: Shapes that agree at both of these agree by their structure.
EXAMPLES = [(5, 7), (11, 6)]
SIZES = [(3, 4), (1, 1), (2, 9), (1, 8), (8, 1), (0, 3), (4, 0), (0, 0), (13, 2)]
SHAPES = ["n", "nm", "nm", "n3", "2nm", "n4m", "nm8"]


def view(choose, x):
    if x.dim() == 0:
        return lambda x: x.expand(2, 3)
    axis, other = any_axis(choose, x), any_axis(choose, x)
    order = choose.sample(range(x.dim()), x.dim())
    amount, shift = choose.randint(1, 3), choose.randint(-9, 9)
    before = (slice(None),) * axis
    return choose.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.flatten(min(axis, other), max(axis, other)),
            lambda x: x.reshape([x.shape[at] for at in order]),
            lambda x: x.flip(axis),
            lambda x: torch.cat([x, x.flip(other)], axis),
            lambda x: torch.stack([x, x.flip(other)], axis),
            lambda x: F.pad(x, (amount, 2), value=1).roll(shift, -1),
            lambda x: F.pad(x, (amount, 2), value=1).unfold(-1, 2, amount),
            lambda x: torch.cat([x, x], axis)[(*before, slice(None, None, 2))],
            lambda x: x.unsqueeze(axis).expand(*x.shape[:axis], x.shape[other], *x.shape[axis:]),
            lambda x: x.index_select(axis, torch.arange(x.shape[axis]) // 2),
            lambda x: x + torch.arange(x.shape[-1]) % 3 + x.shape[other],
        ]
    )


def reduction(choose, x):
    if x.dim() == 0:
        return torch.sum
    axis, keep = any_axis(choose, x), choose.random() < 0.5
    return choose.choice(
        [
            lambda x: x.sum(axis, keep),
            lambda x: x.any(axis, keep),
            lambda x: x.cumsum(axis),
            lambda x: F.pad(x.int(), (1, 0)).argmax(-1, keep),
            lambda x: x.int().sort(axis)[0],
        ]
    )


class RandomGraph:
    def __init__(self, seed):
        choose = random.Random(seed)
        self.seed, self.shape, self.dtype = seed, choose.choice(SHAPES), choose.choice(DTYPES)
        self.steps, runs = [], [self.inputs(sizes) for sizes in EXAMPLES]
        while len(self.steps) < STEPS:
            count = len(runs[0])
            operands = [count - 1 - min(int(choose.expovariate(0.9)), count - 1)]
            kind = choose.choice([view, view, view, view, cast, unary, reduction, binary, binary])
            if kind is binary:
                fitting = [
                    at
                    for at in range(count)
                    if all(broadcasts(values[operands[0]], values[at]) for values in runs)
                ]
                operands.append(choose.choice(fitting))
            function = kind(choose, *(runs[0][at] for at in operands))
            results = [function(*(values[at] for at in operands)) for values in runs]
            if all(map(is_exact, results)):
                self.steps.append((function, operands))
                runs = [[*values, result] for values, result in zip(runs, results, strict=True)]
        used = {at for _, operands in self.steps for at in operands}
        self.ends = [at for at in range(2, len(runs[0])) if at not in used]

    def inputs(self, sizes):
        named = dict(zip("nm", sizes, strict=True))
        shape = [named[letter] if letter in named else int(letter) for letter in self.shape]
        generator = torch.Generator().manual_seed(self.seed)
        return [
            (torch.randint(-48, 48, shape, generator=generator) / 16).to(dtype)
            for dtype in (torch.float32, self.dtype)
        ]

    def dynamic_axes(self):
        axes = {axis: Dim.DYNAMIC for axis, letter in enumerate(self.shape) if letter in "nm"}
        return [axes, axes]

    def __call__(self, inputs):
        values = list(inputs)
        for function, operands in self.steps:
            values.append(function(*(values[at] for at in operands)))
        return [values[at] for at in self.ends]


class Batch:
    def __init__(self, number):
        seeds = range(number * GRAPHS_PER_MODEL, (number + 1) * GRAPHS_PER_MODEL)
        self.graphs = [RandomGraph(seed) for seed in seeds]
        shapes = (tuple(graph.dynamic_axes() for graph in self.graphs),)
        example = tuple(self.inputs(EXAMPLES[0]))
        self.program = envoi.export(Function(self.forward), example, dynamic_shapes=shapes)

    def inputs(self, sizes):
        return [graph.inputs(sizes) for graph in self.graphs]

    def forward(self, *inputs):
        pairs = zip(self.graphs, inputs, strict=True)
        return {f"seed {graph.seed}": graph(own) for graph, own in pairs}


@pytest.fixture(
    scope="module",
    params=[*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 60))],
)
def batch(request):
    return Batch(request.param)


def test_any_sizes_agree_with_eager(batch, device):
    model = load(batch.program, device)
    for sizes in SIZES:
        inputs = batch.inputs(sizes)
        torch.testing.assert_close(model(*inputs), batch.forward(*inputs), rtol=0, atol=0)
        if device != "mlx" and 0 not in sizes:
            assert "for any size" in model._core.describe_last_run()
