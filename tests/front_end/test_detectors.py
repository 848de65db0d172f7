"""torchvision's whole detectors, whose Python code depends on the boxes that they find."""

import pytest
import torch

import envoi

pytestmark = pytest.mark.slow

OPTIONS = {"weights_backbone": None, "num_classes": 3, "min_size": 96, "max_size": 128}
TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}


def detector(name, **options):
    torch.manual_seed(0)
    module = pytest.importorskip("torchvision").models.get_model(name, **OPTIONS, **options)
    # Fresh statistics would let the features vanish or explode, and all the scores tie.
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    module.requires_grad_(False).backbone(torch.randn(4, 3, 96, 128))
    return module.eval()


def faster_rcnn():
    counts = {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 5}
    return detector("fasterrcnn_mobilenet_v3_large_fpn", **counts)


def retinanet(threshold=0.0):
    counts = {"topk_candidates": 20, "detections_per_img": 5}
    return detector("retinanet_resnet50_fpn", score_thresh=threshold, **counts)


@pytest.mark.parametrize("build", [faster_rcnn, retinanet])
def test_torch_compile_finds_eagers_boxes(build, device):
    torch._dynamo.reset()
    module = build()
    compiled = torch.compile(module, backend="envoi", options={"device": device})
    for pictures in torch.rand(2, 1, 3, 96, 128):
        (expected,) = module(list(pictures))
        assert len(expected["boxes"]) > 0
        torch.testing.assert_close(compiled(list(pictures))[0], expected, **TOLERANCE)


@pytest.mark.parametrize("threshold", [0.0, 0.9], ids=["boxes", "no_boxes"])
def test_retinanet_exports(threshold, device):
    module, (example, picture) = retinanet(threshold), torch.rand(2, 3, 96, 128)
    model = envoi.load(envoi.export(module, ([example],)), device)
    torch.testing.assert_close(model([picture]), module([picture]), **TOLERANCE)


def test_an_export_of_faster_rcnn_names_the_line_and_torch_compile(capfd):
    with pytest.raises(envoi.UnsupportedError, match='backend="envoi"') as caught:
        envoi.export(faster_rcnn(), ([torch.rand(3, 96, 128)],))
    message = str(caught.value)
    assert "torchvision" in message
    assert __file__ in message
    assert len(message.splitlines()) < 8
    assert capfd.readouterr() == ("", "")
