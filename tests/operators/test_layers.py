"""Matrix products, attention, convolution, pooling, normalization and resampling."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.running import assert_matches, export, load
from support.table import INF, NAN, Case, booleans, floats, integers, table_test

attend = F.scaled_dot_product_attention


def heads(*shapes):
    return [floats(*shape) for shape in shapes]


def convolution(name, function, shape, weight, outputs, **options):
    return Case(
        name,
        lambda *operands: function(*operands, **options),
        floats(*shape),
        floats(*weight) / 4,
        floats(outputs),
    )


test_products = table_test(
    Case(
        "matmul",
        lambda x, y: [x @ y, x[0, 0] @ y[0], x @ y[0, :, 0], x[0, 0, 0] @ y],
        floats(2, 1, 3, 4),
        floats(5, 4, 2),
    ),
    Case("bilinear", F.bilinear, floats(2, 3), floats(2, 4), floats(5, 3, 4), floats(5)),
    Case("integers", torch.mm, integers(3, 4), integers(4, 2)),
    Case("nothing_to_sum", torch.mm, floats(3, 0), floats(0, 2)),
    Case("linear", F.linear, floats(2, 3, 7), floats(5, 7), floats(5)),
    Case(
        "addmm",
        lambda *x: torch.addmm(*x, beta=0.5, alpha=2),
        floats(2),
        floats(3, 4),
        floats(4, 2),
    ),
    Case(
        "beta_zero_hides_nan",
        lambda *x: torch.baddbmm(*x, beta=0),
        torch.tensor(NAN),
        floats(2, 3, 4),
        floats(2, 4, 2),
    ),
    Case(
        "attention",
        lambda *x: attend(*x, scale=0.3),
        *heads((2, 3, 5, 8), (2, 3, 6, 8), (2, 3, 6, 4)),
    ),
    Case("attention_of_matrices", attend, *heads((5, 8), (6, 8), (6, 8), (5, 6))),
    Case("attention_in_five_axes", attend, *heads(*[(2, 2, 3, 4, 8)] * 3), booleans(2, 1, 1, 4, 4)),
    Case(
        "grouped_heads",
        lambda *x: attend(*x, is_causal=True, enable_gqa=True),
        *heads((1, 4, 5, 8), *[(1, 2, 5, 8)] * 2),
    ),
    convolution(
        "conv1d", F.conv1d, (2, 4, 11), (6, 2, 3), 6, stride=2, dilation=2, padding=1, groups=2
    ),
    convolution("conv2d", F.conv2d, (2, 3, 7, 8), (5, 3, 3, 2), 5, stride=(2, 1), padding=(1, 2)),
    convolution("depthwise", F.conv2d, (1, 4, 6, 6), (8, 1, 3, 3), 8, groups=4),
    convolution(
        "same_and_unbatched", F.conv2d, (2, 5, 6), (3, 2, 3, 3), 3, padding="same", dilation=2
    ),
    convolution("conv3d", F.conv3d, (1, 2, 4, 5, 4), (3, 2, 2, 3, 2), 3, padding=1),
    convolution(
        "transposed",
        F.conv_transpose2d,
        (1, 4, 4, 5),
        (4, 3, 3, 2),
        6,
        stride=(2, 3),
        padding=(3, 0),
        output_padding=(1, 2),
        groups=2,
    ),
    convolution(
        "transposed3d", F.conv_transpose3d, (1, 2, 2, 3, 2), (2, 1, 2, 2, 2), 1, dilation=2
    ),
    Case(
        "unfold_and_fold",
        lambda x: F.fold(F.unfold(x, (2, 3), 1, 1, 2), (5, 6), (2, 3), 1, 1, 2),
        floats(2, 2, 5, 6),
    ),
)


def adaptive(x):
    sizes = [1, (2, 3), (4, 5), (9, None)]
    return [
        (F.adaptive_avg_pool2d(x, size), F.adaptive_max_pool2d(x, size, True)) for size in sizes
    ]


def resizes(x, *modes):
    return [
        F.interpolate(x, mode=mode, **size, **corners)
        for mode in modes
        for size in ({"size": 7}, {"scale_factor": 2}, {"scale_factor": 0.7})
        for corners in ([{}] if "nearest" in mode else [{}, {"align_corners": True}])
    ]


def warps(x, grid, *modes):
    options = itertools.product(modes, ("zeros", "border", "reflection"), (False, True))
    return [F.grid_sample(x, grid, *option) for option in options]


def dynamic_image(x, weight):
    y = F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1), 3, 2, 1, ceil_mode=True)
    return [
        F.interpolate(y, scale_factor=2),
        F.interpolate(y, x.shape[2:], mode="bilinear"),
        F.adaptive_avg_pool2d(x, (3, 2)),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.group_norm(y, 2),
    ]


UNEVEN = torch.tensor([[[-INF, -INF, 2.0], [-INF, -INF, 2.0], [NAN, NAN, 1.0]]])

test_images = table_test(
    Case(
        "max_pool", lambda x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), True, True), floats(2, 3, 8, 7)
    ),
    Case("max_pool_ties", lambda x: F.max_pool2d(x, 2, 1, 1, return_indices=True), UNEVEN),
    Case(
        "pool_1d",
        lambda x: [F.max_pool1d(x, 3), F.avg_pool1d(x, 3, 2, 1), F.adaptive_avg_pool1d(x, 3)],
        floats(2, 10),
    ),
    Case(
        "pool_3d",
        lambda x: [
            F.max_pool3d(x, 2, return_indices=True),
            F.avg_pool3d(x, 2, 1, 1),
            F.adaptive_avg_pool3d(x, 3),
        ],
        floats(1, 2, 4, 5, 4),
    ),
    Case("divisor_override", lambda x: F.avg_pool2d(x, 2, divisor_override=3), floats(1, 2, 4, 5)),
    Case("adaptive", adaptive, floats(1, 2, 6, 9)),
    Case("resize_1d", lambda x: resizes(x, "linear", "nearest-exact"), floats(1, 2, 5)),
    Case("resize_2d", lambda x: resizes(x, "nearest", "bilinear", "bicubic"), floats(1, 2, 5, 9)),
    Case("resize_3d", lambda x: resizes(x, "trilinear"), floats(1, 1, 3, 4, 5)),
    Case(
        "antialias",
        lambda x: [
            F.interpolate(x, (3, 11), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")
        ],
        floats(1, 2, 8, 9),
    ),
    Case(
        "grid_sample",
        lambda x, grid: warps(x, grid, "bilinear", "nearest"),
        floats(2, 3, 4, 5),
        floats(2, 3, 2, 2),
    ),
    Case(
        "grid_sample_bicubic",
        lambda x, grid: F.grid_sample(x, grid, "bicubic", "reflection", False),
        floats(1, 2, 4, 5),
        floats(1, 3, 2, 2),
    ),
    Case(
        "grid_sample_3d",
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        floats(1, 2, 3, 4, 5),
        floats(1, 2, 3, 2, 3),
    ),
    Case(
        "dynamic_size",
        dynamic_image,
        floats(2, 3, 12, 16),
        floats(4, 3, 3, 3),
        also=[(floats(3, 3, 19, 13), floats(4, 3, 3, 3))],
        since="2.14",
    ),
)


def batch_norm(x, mean, variance, weight):
    return [
        F.batch_norm(x, mean, variance.exp(), weight, mean),
        F.batch_norm(x, None, None, training=True),
    ]


test_norms = table_test(
    Case("batch_norm", batch_norm, floats(2, 3, 4, 5), floats(3), floats(3), floats(3)),
    Case(
        "layer_norm",
        lambda x, w: [F.layer_norm(x, (3, 4), w, w), F.layer_norm(x, (4,))],
        floats(2, 3, 4),
        floats(3, 4),
    ),
    Case(
        "layer_norm_statistics",
        lambda x: torch.native_layer_norm(x, (4,), None, None, 1e-3),
        floats(2, 3, 4),
    ),
    Case(
        "rms_norm",
        lambda x, w: [F.rms_norm(x, (4,), w, 1e-3), F.rms_norm(x, (3, 4))],
        floats(2, 3, 4),
        floats(4),
    ),
    Case(
        "group_norm",
        lambda x, w: [F.group_norm(x, 2, w, w), F.instance_norm(x, weight=w)],
        floats(2, 6, 3, 4),
        floats(6),
    ),
    Case("normalize", F.normalize, floats(3, 5)),
)


def test_a_large_norm_scale_does_not_overflow_float16_weights(device):
    layers = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2)).eval().half()
    nn.init.constant_(layers[0].weight, 300)
    layers[1].running_var.fill_(1e-6)
    x = torch.full((1, 2, 3, 3), 1e-4).half()
    assert_matches(load(torch.export.export(layers, (x,)), device)(x), layers(x).detach())


@pytest.mark.parametrize(("gain", "is_folded"), [(1.0, True), (1e-6, False)])
def test_a_norm_folds_into_float16_weights_that_can_hold_it(device, gain, is_folded):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(8, 4, 1, bias=False), nn.BatchNorm2d(4))
    module[1].weight.data[0] = gain
    x = (torch.randn(1, 8, 3, 3) * 1e4).half()
    model = load(export(module.eval().half(), x), device)
    expected = module.float()(x.float()).detach()
    errors = (model(x) - expected).abs().amax((0, 2, 3)) / expected.abs().amax((0, 2, 3))
    assert errors.max() < 3e-3
    if device == "cpu":
        assert model._core.describe_last_run().count("convolution") == 1
        assert ("multiply" not in model._core.describe_last_run()) == is_folded
