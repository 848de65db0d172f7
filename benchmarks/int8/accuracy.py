"""Compares pretrained models in int8 with their float32 selves, as Envoi and NNCF quantize them.

Both calibrate on the same inputs, and are judged on others. The pictures are random crops of
scikit-image's and scikit-learn's samples, and the sentences are from Python's reference manual.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import envoi
from benchmarks import models
from benchmarks.int8 import peers

MODELS = {
    "resnet50": "timm/resnet50.a1_in1k",
    "vit_base": "google/vit-base-patch16-224",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
#: No picture is in both.
CALIBRATION_PICTURES = ("astronaut.png", "coffee.png", "china.jpg", "grass.png", "coins.png")
TEST_PICTURES = (
    *("chelsea.png", "rocket.jpg", "flower.jpg", "motorcycle_left.png", "camera.png"),
    *("brick.png", "gravel.png", "page.png", "hubble_deep_field.jpg", "clock_motion.png"),
)
TOKENS = 48

Batches = list[models.Inputs]


class Logits(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.classifier(pixels).logits


class Embedding(models.TextEncoder):
    """As sentence-transformers pools it."""

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = super().forward(input_ids, attention_mask) * attention_mask.unsqueeze(-1)
        return F.normalize(tokens.sum(1), dim=-1)


def crops(names: tuple[str, ...], count: int, mean: list[float], std: list[float]) -> Batches:
    from PIL import Image
    from torchvision import transforms

    folders = [resources.files("skimage") / "data", resources.files("sklearn") / "datasets/images"]
    paths = [folder / name for name in names for folder in folders if (folder / name).is_file()]
    pictures = [Image.open(path).convert("RGB") for path in paths]
    steps = [transforms.RandomResizedCrop(224, scale=(0.25, 1)), transforms.RandomHorizontalFlip()]
    prepare = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(mean, std)])
    return [(prepare(pictures[number % len(pictures)])[None],) for number in range(count)]


def load(name: str, count: int, tests: int) -> tuple[nn.Module, Batches, Batches]:
    """The model, its calibration batches, and those to judge it by."""
    import timm
    import transformers

    torch.manual_seed(0)
    if name == "minilm":
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
        prose = " ".join(" ".join(topics.values()).split())
        found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,160}\.", prose)))
        texts = [found[position] for position in torch.randperm(len(found))[: count + tests]]
        shape = {"padding": "max_length", "max_length": TOKENS, "truncation": True}
        encoded = [tokenizer(text, return_tensors="pt", **shape) for text in texts]
        batches = [(each.input_ids, each.attention_mask) for each in encoded]
        encoder = transformers.AutoModel.from_pretrained(MODELS[name], add_pooling_layer=False)
        return Embedding(encoder), batches[:count], batches[count:]
    if name == "resnet50":
        module = timm.create_model(f"hf-hub:{MODELS[name]}", pretrained=True)
        scaling = module.pretrained_cfg["mean"], module.pretrained_cfg["std"]
    else:
        module = Logits(transformers.AutoModelForImageClassification.from_pretrained(MODELS[name]))
        scaling = [0.5] * 3, [0.5] * 3
    return (
        module,
        crops(CALIBRATION_PICTURES, count, *scaling),
        crops(TEST_PICTURES, tests, *scaling),
    )


def with_nncf(name: str, module: nn.Module, batches: Batches) -> Callable[..., torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(module, batches[0], path, external_data=False, verbose=False)
        quantized = peers.with_nncf(path, batches, transformer=name != "resnet50")
    # By default it would round what is left in floats to bfloat16.
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    model = peers.import_openvino().Core().compile_model(quantized, "CPU", settings)
    return lambda *inputs: torch.tensor(model([x.numpy() for x in inputs])[0])


def describe(name: str, actual: torch.Tensor, expected: torch.Tensor) -> str:
    text = f"error {models.relative_error(actual, expected):.2%}"
    if name == "minilm":
        return f"{text}, least cosine {F.cosine_similarity(actual, expected).min():.4f}"
    return f"{text}, same class {(actual.argmax(1) == expected.argmax(1)).float().mean():.0%}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.int8.accuracy", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--calibration", type=int, default=40, help="inputs to calibrate on")
    parser.add_argument("--tests", type=int, default=100, help="inputs to judge by")
    arguments = parser.parse_args()
    for name in arguments.models:
        module, batches, tests = load(name, arguments.calibration, arguments.tests)
        expected = torch.cat([module.eval()(*inputs) for inputs in tests])
        program = envoi.export(module, batches[0], quantize="int8", calibration=batches)
        print(f"{name}: {program.quantization}")
        quantized = {
            "envoi": envoi.load(program, device="cpu"),
            "nncf": with_nncf(name, module, batches),
        }
        for library, model in quantized.items():
            actual = torch.cat([model(*inputs) for inputs in tests])
            print(f"{name}, {library}: {describe(name, actual, expected)}", flush=True)


if __name__ == "__main__":
    main()
