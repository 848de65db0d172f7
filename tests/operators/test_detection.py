"""torchvision's operators: NMS, pooling over regions, and deformable convolution."""

import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import envoi
from support.running import Function, Pte, assert_matches, export, load
from support.table import INF, NAN, Case, floats, integers, table_test

ops = pytest.importorskip("torchvision.ops")


def boxes(count, span=40):
    """On a grid, so that many overlaps are equal to a round threshold."""
    corner = integers(count, 2, low=-3, high=span, dtype=torch.float32)
    return torch.cat([corner, corner + integers(count, 2, low=0, high=12)], 1)


def scored(count, span=40):
    """Many of the scores are tied."""
    return boxes(count, span), integers(count, low=0, high=30, dtype=torch.float32)


def chain(count):
    """Each box overlaps only its neighbours, so each decision hangs on the one before."""
    x = torch.arange(float(count))
    return torch.stack([x, x * 0, x + 4, x * 0 + 1], 1), -x


def odd_boxes():
    rows = [[0, 0, 4, 4], [0, 0, 4, 4], [NAN, 0, 4, 4], [0, 0, 4, NAN], [1, 1, 1, 1], [1, 1, 1, 1]]
    rows += [[4, 4, 0, 0], [0, 0, INF, 4], [-INF, 0, INF, 4], [0, 0, 3e38, 3e38], [0, 1, 4, 5]]
    return torch.tensor(rows), torch.tensor([1, NAN, 9, -0.0, 0, INF, 2, -INF, NAN, 3, 1])


def nms(threshold):
    return lambda boxes, scores: ops.nms(boxes, scores, threshold)


# Their IoU is 3 / 10, which in float32 is above the float64 0.3.
TENTHS = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1], [0, 0, 7, 1]]), torch.tensor([3.0, 2, 1])

test_nms = table_test(
    Case("counts", nms(0.5), *scored(9), also=[scored(0), scored(1), scored(300), chain(140)]),
    Case("odd_boxes", nms(0.25), *odd_boxes()),
    Case("negative_threshold", nms(-1.0), *odd_boxes()),
    Case("threshold_rounds_up", nms(0.3), *TENTHS),
    Case("threshold_rounds_down", nms(0.7), *TENTHS),
    Case("none", nms(0.5), *scored(0)),
)


def detect(boxes, scores, classes):
    likely = scores > 2
    return ops.batched_nms(boxes[likely], scores[likely], classes[likely], 0.4)


@pytest.fixture(scope="module")
def detection():
    examples = (*scored(9), integers(9, low=0, high=3))
    return envoi.export(Function(detect), examples, dynamic_shapes=(({0: Dim("n")},) * 3,))


@pytest.mark.parametrize(("count", "classes"), [(0, 1), (1, 1), (200, 3), (1300, 2), (1300, 90)])
def test_batched_nms(detection, count, classes, device):
    """Above 1,000 boxes torchvision changes its method, and leaves the order of ties open."""
    inputs = boxes(count), floats(count).argsort() + 1.0, integers(count, low=0, high=classes)
    assert_matches(load(detection, device)(*inputs), detect(*inputs), exact=True)


def test_batched_nms_is_itself_again_after_an_export():
    code = ops.batched_nms.__code__
    envoi.export(Function(detect), (*scored(3), integers(3, low=0, high=3)))
    assert ops.batched_nms.__code__ is code


def regions(count):
    """Some lie partly or wholly outside the pictures, which are 20 by 24 at a scale of 1."""
    corner = floats(count, 2) * 10 + 6
    picture = integers(count, 1, low=0, high=2)
    return torch.cat([picture, corner, corner + floats(count, 2).abs() * 12], 1)


EDGES = torch.tensor(
    [
        [0, 0, 0, 24, 20],
        [1, 5, 5, 5, 5],
        [1, 9, 9, 3, 3],
        [0, -2, -2, 0, 0],
        [0, 23, 19, 25, 21],
        [1, -90, -70, 80, 200],
        [1, 2.5, 1, 7, 13],
    ]
)


def pooling(name, function, channels=3):
    calls = [(floats(2, channels, 10, 12), rois) for rois in (EDGES, regions(0), regions(1))]
    return Case(
        name, function, *calls[0], also=[*calls[1:], (floats(3, channels, 7, 9), regions(30))]
    )


test_regions = table_test(
    pooling("align", lambda x, rois: ops.roi_align(x, rois, 3, 0.5, 2, aligned=True)),
    pooling("align_legacy", lambda x, rois: ops.roi_align(x, rois, (2, 3), 0.5, 3)),
    pooling("align_adaptive", lambda x, rois: ops.roi_align(x, rois, (3, 2), 0.5, aligned=True)),
    pooling("align_adaptive_legacy", lambda x, rois: ops.roi_align(x, rois, 1, 0.3, 0)),
    pooling("pool", lambda x, rois: ops.roi_pool(x, rois, (2, 3), 0.5)),
    pooling("ps_align", lambda x, rois: ops.ps_roi_align(x, rois, 2, 0.5, 2), 8),
    pooling("ps_align_adaptive", lambda x, rois: ops.ps_roi_align(x, rois, (1, 2), 0.5), 4),
    pooling("ps_pool", lambda x, rois: ops.ps_roi_pool(x, rois, (2, 3), 0.5), 12),
)


def with_outliers(x):
    x[:, 0, 2, 3], x[:, 1, 4, 1], x[:, 1, -1, -1] = NAN, -INF, 1e30
    return x


def deformable(name, channels, weight, grid, offset_groups=1, masked=False, **settings):
    def convolve(x, offset, mask, weight, bias):
        mask = mask if masked else None
        return ops.deform_conv2d(x, offset, weight, bias, mask=mask, **settings)

    taps, parameters = offset_groups * weight[2] * weight[3], (floats(*weight), floats(weight[0]))
    calls = [
        (floats(n, channels, 6, 7), floats(n, 2 * taps, *grid) * 2, floats(n, taps, *grid))
        for n in (2, 1)
    ]
    return Case(name, convolve, *calls[0], *parameters, also=[(*calls[1], *parameters)])


test_sampling = table_test(
    deformable("deform", 3, (4, 3, 3, 3), (4, 5)),
    deformable(
        "deform_masked", 4, (2, 4, 3, 2), (3, 7), 2, True, stride=(2, 1), padding=1, dilation=(1, 2)
    ),
    deformable("deform_groups", 6, (4, 3, 1, 2), (6, 6), 3, True),
    Case(
        "deform_outliers_and_edges",
        lambda x, offset, weight: ops.deform_conv2d(x, offset, weight),
        with_outliers(floats(1, 2, 5, 5)),
        torch.cat(
            [
                integers(1, 1, 5, 5, low=-3, high=3),
                torch.tensor([-1, INF, 0.5, -1e20, 1]).expand(1, 1, 5, 5),
            ],
            1,
        ),
        floats(2, 2, 1, 1),
    ),
    Case(
        "align_outliers",
        lambda x, rois: ops.roi_align(x, [rois], 2, 1.0, 2),
        with_outliers(floats(1, 2, 9, 9)),
        torch.tensor([[0.0, 0, 4, 4], [4, 4, 7, 7], [20, 20, 30, 30]]),
    ),
    Case(
        "pool_outliers",
        lambda x, rois: ops.roi_pool(x, [rois], 4),
        with_outliers(floats(1, 2, 9, 9)),
        torch.tensor([[0.0, 1, 3, 4], [0, 0, 8, 8]]),
    ),
    Case(
        "align_adaptive", lambda x, rois: ops.roi_align(x, rois, 2), floats(2, 2, 9, 9), EDGES[:5]
    ),
    through_pte=True,
)


def test_a_sample_outside_the_picture_reads_nothing(device):
    """torchvision's CPU kernel multiplies the first pixel by 0, and its CUDA kernel does not."""
    x, rois = torch.full((1, 1, 4, 4), NAN), torch.tensor([[0.0, 9, 9, 12, 12]])
    model = load(export(lambda x, rois: ops.roi_align(x, rois, 2), x, rois), device)
    assert_matches(model(x, rois), ops.roi_align(torch.ones_like(x), rois, 2), exact=True)
    with pytest.raises(envoi.InputError, match=r"batch index of roi_align.*out of range"):
        model(x, torch.tensor([[1.0, 0, 0, 2, 2]]))
    with pytest.raises(envoi.InputError, match="infinite or too large"):
        model(x, torch.tensor([[0.0, 0, 0, INF, 2]]))


def test_offsets_must_fit_the_output():
    inputs = floats(1, 2, 5, 5), floats(1, 18, 5, 5), floats(2, 2, 3, 3)
    with pytest.raises(envoi.UnsupportedError, match="axis 2 of its offset must have size 3"):
        envoi.export(export(ops.deform_conv2d, *inputs))


@pytest.mark.executorch
def test_nms_in_a_pte(device):
    def bounded(boxes, scores):
        kept = ops.nms(boxes, scores, 0.3)
        # ExecuTorch plans memory for the largest result.
        torch._check(kept.shape[0] <= boxes.shape[0])
        return kept

    pte = Pte(export(bounded, *scored(40, 9)))
    pte.assert_whole()
    run = pte.load(device)
    for inputs in (scored(40, 9), scored(40)):
        assert_matches(run(*inputs), bounded(*inputs), exact=True)


@pytest.mark.slow
def test_an_export_does_not_import_torchvision():
    script = "import sys, torch, envoi; envoi.export(torch.nn.ReLU(), (torch.ones(1),));"
    script += "sys.exit('torchvision' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
