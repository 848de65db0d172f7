"""`envoi export` of timm's and transformers' models, and `envoi run` on pictures and text."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageOps

from envoi.cli import main

LABELS = ["ant", "bee", "cat \x1b[31m", "dog"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A folder as timm saves one, its export, and what timm makes of a picture."""
    import timm

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("petit réseau")
    module = timm.create_model("test_vit", num_classes=len(LABELS)).eval()
    torch.nn.init.normal_(module.head.weight, std=0.2)
    timm.models.save_for_hf(module, folder, {"label_names": LABELS}, safe_serialization=True)
    assert main(["export", str(folder), "-o", str(folder / "m.envoi"), "--batch", "1:4"]) == 0
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))

    def logits_of(picture):
        return module(transform(picture.convert("RGB"))[None]).detach().numpy()

    return folder / "m.envoi", logits_of


@pytest.fixture(scope="module")
def photo():
    coarse = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((230, 171), Image.Resampling.BICUBIC)


def rotated(photo):
    exif = Image.Exif()
    exif[0x0112] = 6
    return photo.rotate(90, expand=True), {"exif": exif}


def half_clear(photo):
    picture = photo.convert("RGBA")
    picture.paste((9, 9, 9, 0), (0, 0, 100, 171))
    return picture


def half_white(photo):
    picture = photo.copy()
    picture.paste("white", (0, 0, 100, 171))
    return picture


def deep_grey(photo):
    return Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257)


#: A file's name, the picture and options that it is saved with, and how it looks.
PICTURES = {
    "une photo d'été.png": (lambda p: (p, {}), lambda p: p),
    "tall.bmp": (lambda p: (p.rotate(90, expand=True), {}), lambda p: p.rotate(90, expand=True)),
    "grey.png": (lambda p: (p.convert("L"), {}), ImageOps.grayscale),
    "deep.png": (lambda p: (deep_grey(p), {}), ImageOps.grayscale),
    "deep.tiff": (lambda p: (deep_grey(p), {}), ImageOps.grayscale),
    "opaque.png": (lambda p: (p.convert("RGBA"), {}), lambda p: p),
    "clear.png": (lambda p: (half_clear(p), {}), half_white),
    "palette.gif": (lambda p: (p.quantize(), {}), lambda p: p.quantize()),
    "cmyk.tiff": (lambda p: (p.convert("CMYK"), {}), lambda p: p),
    "rotated.png": (rotated, lambda p: p),
    "rotated.tiff": (rotated, lambda p: p),
    "rotated.jpg": (rotated, lambda p: p),
    "cmyk.jpg": (lambda p: (p.convert("CMYK"), {}), lambda p: p),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_is_read_as_it_looks(cli, classifier, photo, name):
    model, logits_of = classifier
    stored, looks = PICTURES[name]
    picture, options = stored(photo)
    is_lossy = name.endswith(".jpg")
    picture.save(name, **options, **({"quality": 100, "subsampling": 0} if is_lossy else {}))
    cli("run", model, name, "-o", "logits.npy")
    tolerance = 2e-2 if is_lossy else 1e-4
    np.testing.assert_allclose(np.load("logits.npy"), logits_of(looks(photo)), atol=tolerance)


def test_labels_come_out_for_each_picture(cli, classifier, photo):
    model, logits_of = classifier
    pictures = {"a.png": photo, "b.png": ImageOps.invert(photo)}
    for name, picture in pictures.items():
        picture.save(name)
    report = cli("run", model, *pictures, "--top", 3, "--json").json
    for row, (name, picture) in zip(report["labels"], pictures.items(), strict=True):
        scores, indices = torch.from_numpy(logits_of(picture))[0].softmax(0).topk(3)
        assert row["input"] == name
        assert [best["label"] for best in row["best"]] == [LABELS[index] for index in indices]
        assert [best["score"] for best in row["best"]] == pytest.approx(scores.tolist(), abs=1e-4)
    assert "%  cat \\x1b[31m\n" in cli("run", model, "a.png").out
    shape = cli("inspect", model, "--json").json["methods"][0]["inputs"][0]["shape"]
    assert shape == ["batch", 3, 160, 160]


def test_another_image_size(cli, classifier, photo):
    import timm

    folder = classifier[0].parent
    module = timm.create_model(f"local-dir:{folder}", pretrained=True, img_size=(48, 96)).eval()
    config = timm.data.resolve_model_data_config(module, {"input_size": (3, 48, 96)})
    expected = module(timm.data.create_transform(**config)(photo)[None]).detach()
    photo.save("photo.png")
    cli("export", folder, "--image-size", "48x96", "-o", "wide.envoi")
    cli("run", "wide.envoi", "photo.png", "-o", "logits.npy")
    np.testing.assert_allclose(np.load("logits.npy"), expected, atol=1e-4)


def test_a_picture_that_cannot_be_used_is_named(cli, classifier, photo):
    photo.save("whole.jpg")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:2000])
    photo.convert("F").save("float.tiff")
    Image.new("RGB", (1, 60000)).save("thread.png")
    causes = {"cut.jpg": "truncated", "float.tiff": "32-bit", "thread.png": "resized"}
    for name, cause in causes.items():
        message = cli("run", classifier[0], name, status=1).err
        assert name in message
        assert cause in message


def test_a_classifier_of_transformers_takes_pictures(cli, photo):
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(LABELS))
    )
    module = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    module.save_pretrained("net")
    processor.save_pretrained("net")
    photo.save("photo.png")
    cli("export", "net", "--batch", 2)
    cli("run", "net.envoi", "photo.png", "-o", "out.npz")
    expected = module(**processor(photo, return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(np.load("out.npz")["logits"], expected, atol=2e-3)

    settings = Path("net/preprocessor_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"rescale_factor": 0.5}))
    assert "only arrays" in cli("export", "net").err
    assert "prepared array" in cli("run", "net.envoi", "photo.png", status=1).err


@pytest.mark.parametrize(
    "flags",
    [
        ["-o", "m.envoi"],
        pytest.param(["-o", "m.pte", "--length", 8], marks=pytest.mark.executorch),
    ],
)
def test_an_encoder_takes_text(cli, flags):
    import transformers

    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "café"]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=8, num_hidden_layers=1, max_position_embeddings=8, initializer_range=1.0, **sizes
    )
    module = transformers.BertForSequenceClassification(config).eval()
    module.save_pretrained("bert")
    tokenizer.save_pretrained("bert")
    cli("export", "bert", *flags)

    texts = ["", "good bad", "bad " * 6]
    cli("run", flags[1], *(f"--text={text}" for text in texts), "-o", "out.safetensors")
    expected = module(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    actual = safetensors.torch.load_file("out.safetensors")["logits"]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    message = cli("run", flags[1], "--text", "bad " * 7, status=1).err
    assert "9 tokens, and the model takes at most 8" in message


def test_a_wrong_source_or_flag_is_named_and_nothing_is_lost(cli):
    Path("kept.envoi").write_text("kept")
    torch.save(torch.nn.Linear(2, 2).state_dict(), "weights.pt2")
    Path("empty").mkdir()
    for source, cause in [
        ("gone.pt2", "no file or folder"),
        ("./gone", "no file or folder"),
        ("weights.pt2", "torch.export.save"),
        ("empty", "config.json"),
        ("kept.envoi", "the source itself"),
    ]:
        assert cause in cli("export", source, "-o", "kept.envoi", status=1).err
    for flags, cause in [
        (["-o", "m.onnx"], ".envoi or .pte"),
        (["--batch", "4"], "--batch does not apply"),
        (["--batch", "4:2"], "4 is more than 2"),
        (["--quantize", "int4"], "--quantize int4 does not apply"),
    ]:
        assert cause in cli("export", "weights.pt2", *flags, status=2).err
    assert Path("kept.envoi").read_text() == "kept"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "microsoft/resnet-50"])
def test_a_pretrained_classifier_by_name(cli, name):
    from sklearn.datasets import load_sample_image

    Image.fromarray(load_sample_image("flower.jpg")).save("flower.png")
    model = cli("export", name, "--json").json["output"]
    (row,) = cli("run", model, "flower.png", "--json").json["labels"]
    assert "daisy" in [best["label"] for best in row["best"]]
    assert cli("verify", name, "flower.png", "--json").json["agrees"]
