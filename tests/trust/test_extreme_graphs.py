"""Graphs that no model has, but that a file may hold."""

import os
import sys

import numpy as np
import pytest

import envoi
from envoi import _core
from support import graphs

MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def ones(graph, *shape):
    one = graph.add("reshape", [graph.add_literal("float32", 1.0)], shape=[1] * len(shape))
    return graph.add("broadcast", [one], shape=shape)


def pool(graph, x, **attributes):
    usual = {"window": [1], "strides": [1], "before": [0], "after": [0], "dilations": [1]}
    return graph.add("pool", [x], kind="sum", **(usual | attributes))


OVER_A_LIMIT = {
    "elements": (lambda g: ones(g, 2**24, 2**24 + 1), r"2\^48 elements"),
    "padded_elements": (
        lambda g: pool(g, ones(g, 1, 1, 4), after=[2**47], strides=[2**30]),
        r"2\^48 elements",
    ),
    "stride": (lambda g: pool(g, ones(g, 1, 1, 4), strides=[2**62]), "limit of 2147483647"),
    "dilation": (lambda g: pool(g, ones(g, 1, 1, 4), dilations=[2**31]), "limit of 2147483647"),
    "taps": (lambda g: pool(g, ones(g, 1, 2**31, 1), window=[2**30]), r"2\^56 operations"),
    "product": (lambda g: g.add("matmul", [ones(g, 2**22, 2**22)] * 2), r"2\^56 operations"),
    "scores": (
        lambda g: g.add(
            "attention",
            [ones(g, 1, 2**32, 1, 1)] * 3,
            scale=1,
            causal=True,
            zero_masked_rows=True,
            wide_weights=False,
        ),
        r"2\^56 operations",
    ),
}


@pytest.mark.parametrize("what", OVER_A_LIMIT)
def test_sizes_that_would_overflow_in_a_device_are_refused(what):
    build, message = OVER_A_LIMIT[what]
    with pytest.raises(_core.GraphError, match=message):
        build(_core.Graph())


def repeating(build):
    """A model that takes n, and gives build(graph, [1, n, 1, 1] ones)."""

    def method(graph, n):
        graph.add("read_size", [n], symbol=0)
        return build(graph, ones(graph, 1, _core.symbol(0), 1, 1))

    return envoi.load(graphs.program([("int64", [])], method, symbols=["n"]), "cpu")


def test_a_limit_holds_for_the_sizes_of_a_call():
    model = repeating(lambda graph, x: [x])
    with pytest.raises(envoi.InputError, match=r"2\^48 elements"):
        model(np.array(2**50))
    assert model(np.array(3))[0].tolist() == [[[[1]]] * 3]


def test_results_that_fit_in_memory_only_one_by_one_are_refused():
    model = repeating(lambda graph, x: [x] * 3)
    with pytest.raises(envoi.DeviceError, match="out of memory"):
        model(np.array(MACHINE_BYTES // 8))
    assert [result.sum() for result in model(np.array(2**20))] == [2**20] * 3


def test_planning_does_not_walk_over_what_can_never_fit():
    def build(graph, x):
        flat = {"strides": [1, 1], "before": [0, 0], "after": [0, 0], "dilations": [1, 1]}
        for _ in range(2):
            x = graph.add("pool", [x], kind="sum", window=[1, 1], **flat)
        return [graph.add("reduce", [x], kind="sum", axes=[1])]

    model = repeating(build)
    with pytest.raises(envoi.DeviceError, match="the machine has"):
        model(np.array(2**48))
    assert model(np.array(5))[0].item() == 5


@pytest.mark.skipif(sys.platform != "linux", reason="is about MLX's CPU")
@pytest.mark.parametrize("device", ["mlx"])
def test_windows_that_mlx_could_not_copy_are_refused(device):
    def build(graph, x):
        plain = {"strides": [1, 1], "dilations": [1, 1], "input_dilations": [1, 1], "groups": 1}
        return [graph.add("convolution", [x, x], before=[1024] * 2, after=[1024] * 2, **plain)]

    x = np.ones((1, 1024, 1024, 1), np.float32)
    model = envoi.load(graphs.program([("float32", x.shape)], build), device)
    with pytest.raises(envoi.DeviceError, match="a convolution copies"):
        model(x)


def test_any_number_of_threads():
    program = graphs.program([("float32", [4])], lambda g, x: [g.add("softmax", [x])])
    model = envoi.load(program, "cpu", threads=2**31 - 1)
    assert model(np.zeros(4, np.float32))[0].tolist() == [0.25] * 4
