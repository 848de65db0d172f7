"""torchvision's whole detectors, which torch.export cannot trace and torch.compile can."""

import pytest
import torch

import envoi

pytestmark = pytest.mark.slow

DETECTORS = {
    "fasterrcnn_mobilenet_v3_large_fpn": {
        "rpn_post_nms_top_n_test": 20,
        "box_detections_per_img": 5,
    },
    "retinanet_resnet50_fpn": {"score_thresh": 0.0, "topk_candidates": 20, "detections_per_img": 5},
}


@pytest.fixture(params=DETECTORS)
def detector(request):
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    options = {"num_classes": 3, "min_size": 96, "max_size": 128, **DETECTORS[request.param]}
    module = torchvision.models.get_model(request.param, weights_backbone=None, **options)
    # Fresh statistics would let the features vanish or explode, and all the scores tie.
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    module.requires_grad_(False).backbone(torch.randn(4, 3, 96, 128))
    return module.eval()


def test_torch_compile_finds_eagers_boxes(detector, device):
    torch._dynamo.reset()
    compiled = torch.compile(detector, backend="envoi", options={"device": device})
    for pictures in torch.rand(2, 1, 3, 96, 128):
        (expected,) = detector(list(pictures))
        assert len(expected["boxes"]) > 0
        torch.testing.assert_close(compiled(list(pictures))[0], expected, rtol=1e-3, atol=1e-3)


def test_an_export_names_the_line_and_torch_compile(detector, capfd):
    with pytest.raises(envoi.UnsupportedError, match='backend="envoi"') as caught:
        envoi.export(detector, ([torch.rand(3, 96, 128)],))
    message = str(caught.value)
    assert "torchvision" in message
    assert __file__ in message
    assert len(message.splitlines()) < 8
    assert capfd.readouterr() == ("", "")
