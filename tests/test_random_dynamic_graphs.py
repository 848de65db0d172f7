"""Seeded random graphs of dynamic sizes give NumPy's results at any sizes, 0 and 1 too.

They are built from the IR's operators, since torch.export would narrow the sizes with its guards.
"""

import functools
import math
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from envoi import _core
from support import graphs
from support.running import load

GRAPHS_PER_MODEL, STEPS = 6, 10
SIZES = [(3, 4), (1, 1), (2, 9), (1, 8), (8, 1), (0, 3), (4, 0), (0, 0), (16, 2), (5, 5)]
SHAPES = ["n", "nm", "nm", "n3", "2nm", "n4m", "nm8"]
MOST_ELEMENTS = 40_000


def replaced(items, axis, item):
    return [*items[:axis], item, *items[axis + 1 :]]


class Step:
    """Each method adds nodes after the value `x`, and gives the last with its NumPy function."""

    def __init__(self, choose, graph, x):
        self.choose, self.graph, self.x = choose, graph, x
        self.shape = list(graph.shape(x))
        self.axis, self.other = (choose.randrange(len(self.shape)) for _ in range(2))
        self.size, self.amount = self.shape[self.axis], choose.randint(1, 3)

    def then(self, name, *others, **attributes):
        return self.graph.add(name, [self.x, *others], **attributes)

    def spread(self, x, shape):
        single = self.graph.add("reshape", [x], shape=[1] * len(shape))
        return self.graph.add("broadcast", [single], shape=shape)

    def permute(self):
        order = self.choose.sample(range(len(self.shape)), len(self.shape))
        return self.then("permute", axes=order), lambda x: x.transpose(order)

    def reshape(self):
        order = self.choose.sample(range(len(self.shape)), len(self.shape))

        def regrouped(shape):
            sizes = [shape[at] for at in order]
            return [math.prod(sizes[: self.amount]), *sizes[self.amount :]]

        shape = regrouped(self.shape)
        return self.then("reshape", shape=shape), lambda x: x.reshape(regrouped(x.shape))

    def slice(self):
        step = self.choose.choice([1, 2, 3, -1])
        first = _core.minimum(self.amount - 1, self.size) if step > 0 else self.size - 1
        length = (self.size - first + step - 1) // step if step > 0 else self.size
        value = self.then("slice", axis=self.axis, start=first, length=length, step=step)
        index = slice(self.amount - 1 if step > 0 else None, None, step)
        return value, lambda x: x[(*[slice(None)] * self.axis, index)]

    def roll(self):
        scale, shift = self.choose.randint(-1, 1), self.choose.randint(-9, 9)
        value = self.then("roll", axis=self.axis, shift=self.shape[self.other] * scale + shift)
        return value, lambda x: np.roll(x, x.shape[self.other] * scale + shift, self.axis)

    def repeat(self):
        def shapes(shape):
            lengths = (1, shape[self.other])
            return [[*shape[: self.axis], n, *shape[self.axis :]] for n in lengths]

        single, whole = shapes(self.shape)
        value = self.graph.add("broadcast", [self.then("reshape", shape=single)], shape=whole)
        return value, lambda x: np.broadcast_to(np.expand_dims(x, self.axis), shapes(x.shape)[1])

    def pad(self):
        def amounts(shape):
            none = [0] * len(shape)
            return [replaced(none, self.axis, n) for n in (self.amount, shape[self.other] % 3)]

        before, after = amounts(self.shape)
        value = self.then("pad", self.graph.add_literal("int64", 7), before=before, after=after)
        return value, lambda x: np.pad(x, np.transpose(amounts(x.shape)), constant_values=7)

    def concat(self):
        negated = self.then("elementwise", op="negate")
        value = self.then("concat", *[negated] * self.amount**2, axis=self.axis)
        return value, lambda x: np.concatenate([x, *[-x] * self.amount**2], self.axis)

    def add_positions(self):
        flat = self.graph.add("iota", [], length=math.prod(self.shape))
        size = self.spread(self.graph.add("size_value", [], size=self.size), self.shape)
        value = self.then(
            "elementwise", self.graph.add("reshape", [flat], shape=self.shape), op="add"
        )
        return (
            self.graph.add("elementwise", [value, size], op="multiply"),
            lambda x: (x + np.arange(x.size).reshape(x.shape)) * x.shape[self.axis],
        )

    def gather(self):
        rows = self.graph.add("iota", [], length=self.shape[0])
        squares = self.graph.add("elementwise", [rows, rows], op="multiply")
        value = self.then("gather", squares)
        return value, lambda x: x[np.minimum(np.arange(len(x)) ** 2, len(x) - 1)]

    def reduce(self):
        axes = tuple(sorted({self.axis, self.other}))
        return self.then("reduce", kind="sum", axes=axes), lambda x: x.sum(axes, keepdims=True)

    def scan(self):
        return self.then("scan", kind="sum"), lambda x: x.cumsum(-1)

    def sort(self):
        return self.then("argsort", descending=False), lambda x: x.argsort(-1, kind="stable")

    def pool(self):
        def as_signal(shape):
            return [math.prod(shape[:-1]), shape[-1], 1]

        def pool(x):
            padded = np.pad(x.reshape(as_signal(x.shape)), [(0, 0), (1, 2), (0, 0)])
            return sliding_window_view(padded, 3, 1)[:, :: self.amount].sum(-1)

        window = {"window": [3], "strides": [self.amount], "dilations": [1]}
        signal = self.then("reshape", shape=as_signal(self.shape))
        return self.graph.add("pool", [signal], kind="sum", before=[1], after=[2], **window), pool


KINDS = [Step.permute, Step.reshape, Step.slice] * 2
KINDS += [Step.roll, Step.repeat, Step.pad, Step.concat, Step.add_positions, Step.gather]
KINDS += [Step.reduce, Step.scan, Step.sort, Step.pool]


class RandomGraph:
    def __init__(self, seed):
        self.seed, self.choose = seed, random.Random(seed)
        self.letters = self.choose.choice(SHAPES)
        self.is_transposed = self.choose.random() < 0.25
        self.functions = []

    def shape(self, n, m):
        return [{"n": n, "m": m}.get(x) if x in "nm" else int(x) for x in self.letters]

    def input(self, sizes):
        x = np.random.default_rng(self.seed).integers(-9, 9, self.shape(*sizes))
        return np.asfortranarray(x) if self.is_transposed else x

    def build(self, graph, x):
        largest, earlier = self.input((16, 9)), {}
        while len(self.functions) < STEPS:
            earlier[graph.shape(x)] = x, len(self.functions)
            value, function = self.choose.choice(KINDS)(Step(self.choose, graph, x))
            result = function(largest)
            if result.size <= MOST_ELEMENTS and result.ndim <= 5:
                # A value of a shape that came before is added to that one, so that paths meet.
                partner, position = earlier.get(graph.shape(value), (None, None))
                x = (
                    value
                    if partner is None
                    else graph.add("elementwise", [value, partner], op="add")
                )
                self.functions.append((function, position))
                largest = result
        return x

    def __call__(self, x):
        values = [x]
        for function, partner in self.functions:
            values.append(function(values[-1]) + (0 if partner is None else values[partner]))
        return values[-1]


@functools.cache
def batch(number):
    members = [RandomGraph(number * GRAPHS_PER_MODEL + at) for at in range(GRAPHS_PER_MODEL)]
    n, m = _core.symbol(0), _core.symbol(1)
    inputs = [("bool", [n, m]), *(("int64", member.shape(n, m)) for member in members)]

    def build(graph, sizes, *values):
        return [member.build(graph, x) for member, x in zip(members, values, strict=True)]

    return members, graphs.program(inputs, build, ["n", "m"])


@pytest.mark.parametrize(
    "number", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 200))]
)
def test_any_sizes_agree_with_numpy(number, device):
    members, program = batch(number)
    model = load(program, device)
    # What a plan assumes depends on the call that it was made for.
    for sizes in SIZES[number % 3 :] + SIZES[: number % 3]:
        inputs = [member.input(sizes) for member in members]
        results = model(np.zeros(sizes, bool), *inputs)
        for member, x, result in zip(members, inputs, results, strict=True):
            message = f"seed {member.seed} at {sizes}"
            np.testing.assert_array_equal(result, member(x), message, strict=True)
        if device != "mlx" and sizes == SIZES[0]:
            assert "for any size" in model._core.describe_last_run()
