"""Seeded random graphs give eager PyTorch's results, whether they run fused or a node at a time."""

import random

import pytest
import torch

from support.running import export, load

SHAPES = [(), (7,), (1, 5), (4, 6), (3, 1, 8), (2, 3, 4), (2, 3, 2, 5), (33, 9)]
DTYPES = [torch.float32, torch.float32, torch.int64, torch.int32, torch.int8, torch.bool]
GRAPHS_PER_MODEL, STEPS = 8, 12


def any_axis(choose, x):
    return choose.randrange(x.dim())


def view(choose, x):
    if x.dim() == 0:
        return lambda x: x.expand(2, 3)
    axis = any_axis(choose, x)
    size, order = x.shape[axis], choose.sample(range(x.dim()), x.dim())
    start, step, shift = choose.randrange(size), choose.randint(1, 3), choose.randint(-9, 9)
    factor = choose.choice([n for n in range(1, x.numel() + 1) if x.numel() % n == 0])
    return choose.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.reshape(factor, -1),
            lambda x: x.flip(axis),
            lambda x: x.roll(shift, axis),
            lambda x: x.select(axis, start),
            lambda x: x[(slice(None),) * axis + (slice(start, None, step),)],
            lambda x: x.unsqueeze(axis).expand(*x.shape[:axis], step, *x.shape[axis:]),
            lambda x: x.unfold(axis, start + 1, step),
            lambda x: torch.cat([x, x.narrow(axis, 0, start + 1)], axis),
            lambda x: torch.nn.functional.pad(x, (step, start), value=1),
        ]
    )


def cast(choose, x):
    if x.is_floating_point() and choose.random() < 0.4:
        narrow = choose.choice([torch.float16, torch.bfloat16])
        return lambda x: x.to(narrow).float()
    dtype = choose.choice(DTYPES)
    return lambda x: (x.clamp(-100, 100) if x.is_floating_point() else x).to(dtype)


def unary(choose, x):
    if x.dtype == torch.bool:
        return choose.choice([torch.logical_not, lambda x: x * 1.5, lambda x: x + 2])
    shared = [torch.neg, torch.abs, torch.sign, torch.relu, lambda x: x - 3, lambda x: x > 0]
    if x.is_floating_point():
        return choose.choice([*shared, torch.floor, torch.round, lambda x: x.clamp(-2, 5) * 0.5])
    return choose.choice([*shared, torch.bitwise_not, lambda x: x // 3, lambda x: x % -5])


def reduction(choose, x):
    if x.dim() == 0:
        return torch.sum
    axis, keep = any_axis(choose, x), choose.random() < 0.5
    options = [torch.sum, torch.amax, torch.amin, torch.any]
    function = choose.choice(options if x.dtype == torch.bool else [*options, torch.argmax])
    return choose.choice([lambda x: function(x, axis, keep)] * 4 + [lambda x: x.cumsum(axis)])


def binary(choose, x, y):
    functions = [torch.add, torch.mul, torch.maximum, torch.le, lambda x, y: x.where(y > 0, y)]
    return choose.choice(functions)


def is_exact(x):
    """Small multiples of 1/16 add up without rounding in any order, so results must be equal."""
    if x.numel() > 2000 or x.dim() > 5:
        return False
    return not x.is_floating_point() or bool((x.abs() < 400).all() and (x * 16 % 1 == 0).all())


def broadcasts(x, y):
    sizes = zip(reversed(x.shape), reversed(y.shape), strict=False)
    return all(left == right or 1 in (left, right) for left, right in sizes)


class RandomGraph:
    def __init__(self, seed):
        choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shape = choose.choice(SHAPES)
        self.inputs = [
            (torch.randint(-96, 96, shape[skipped:], generator=generator) / 16).to(dtype)
            for skipped, dtype in (
                (0, torch.float32),
                (choose.randint(0, 1), choose.choice(DTYPES)),
            )
        ]
        self.steps, values = [], list(self.inputs)
        while len(self.steps) < STEPS:
            operands = [len(values) - 1 - min(int(choose.expovariate(0.9)), len(values) - 1)]
            kind = choose.choice([view, view, view, cast, unary, unary, reduction, binary, binary])
            if kind is binary:
                fitting = [at for at, y in enumerate(values) if broadcasts(values[operands[0]], y)]
                operands.append(choose.choice(fitting))
            function = kind(choose, *(values[at] for at in operands))
            if is_exact(result := function(*(values[at] for at in operands))):
                self.steps.append((function, operands))
                values.append(result)
        used = {at for _, operands in self.steps for at in operands}
        self.ends = [at for at in range(len(self.inputs), len(values)) if at not in used]

    def values(self, inputs):
        values = list(inputs)
        for function, operands in self.steps:
            values.append(function(*(values[at] for at in operands)))
        return values

    def fused(self, inputs):
        values = self.values(inputs)
        return [values[at] for at in self.ends]

    def unfused(self, values):
        """Each step alone, on inputs of its own, so that there is nothing to fuse it with."""
        return [function(*(values[at] for at in operands)) for function, operands in self.steps]


class Batch:
    def __init__(self, number):
        seeds = range(number * GRAPHS_PER_MODEL, (number + 1) * GRAPHS_PER_MODEL)
        self.graphs = {seed: RandomGraph(seed) for seed in seeds}
        self.inputs = [
            (graph.inputs, [x.clone() for x in graph.values(graph.inputs)])
            for graph in self.graphs.values()
        ]
        self.exported = export(self.forward, *self.inputs)

    def forward(self, *inputs):
        return {
            f"seed {seed}": {"fused": graph.fused(first), "unfused": graph.unfused(every)}
            for (seed, graph), (first, every) in zip(self.graphs.items(), inputs, strict=True)
        }


@pytest.fixture(
    scope="module",
    params=[*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 120))],
)
def batch(request):
    return Batch(request.param)


def test_fused_unfused_and_eager_agree(batch, device):
    actual = load(batch.exported, device)(*batch.inputs)
    torch.testing.assert_close(actual, batch.forward(*batch.inputs), rtol=0, atol=0)
