"""Vision-language models, with random weights, against transformers and its processors."""

import base64
import functools
import io
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

import envoi
from envoi import language
from envoi.language._tiling import tiles_of
from support.vision import asking, noise, picture_model

FAMILIES = ["idefics3", pytest.param("llava", marks=pytest.mark.slow)]


@functools.cache
def exported(family, **options):
    model, processor = picture_model(family)
    return (
        model,
        processor,
        language.export(model, tokenizer=processor, cache_length=256, **options),
    )


def assert_follows(family, messages, reply):
    source, processor, _ = exported(family)
    inputs = processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt"
    )
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = source.generate(**inputs, max_new_tokens=len(reply.tokens), **options)
    assert reply.tokens == output.sequences[0, inputs.input_ids.shape[1] :].tolist() != []
    for logits, entry in zip(output.logits, reply.logprobs, strict=True):
        wanted = logits[0].log_softmax(0)[[*entry.top]]
        np.testing.assert_allclose([*entry.top.values()], wanted, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_are_those_of_transformers(family, device):
    model = language.load(exported(family)[2], device, max_step_tokens=24)
    assert (model.device, model.why_not_paged) == (device, None)
    opening = "Look at this, and then tell me all that you see in it. "
    # The second has the tokens of the first, and must not take its pages.
    histories = [asking(opening, noise(50, 31, seed), "Well?") for seed in (0, 1)]
    histories += [asking(noise(9, 200), "or", noise(1, 1)), asking("No picture.")]
    replies = [model.chat(messages, max_tokens=6, logprobs=5) for messages in histories]
    readers = [threading.Thread(target=list, args=(reply,)) for reply in replies]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, readers))
    for messages, reply in zip(histories, replies, strict=True):
        assert_follows(family, messages, reply)
    assert model.stats.reused_tokens == 32


@pytest.mark.parametrize("family", FAMILIES)
def test_pixels_equal_those_of_the_processor(family):
    _, processor, program = exported(family)
    settings = language.load(program, "cpu")._vision._settings
    for size in [(1, 1), (2, 77), (97, 96), (96, 33), (500, 167), (334, 1001), (640, 480)]:
        tiles, text = tiles_of(noise(*size), settings)
        options = {"input_data_format": "channels_first"} if min(size) <= 3 else {}
        inputs = processor(text=["<image>"], images=[[noise(*size)]], **options)
        assert processor.tokenizer(text).input_ids == list(inputs["input_ids"][0])
        expected = np.reshape(inputs["pixel_values"], np.shape(tiles))
        np.testing.assert_allclose(tiles, expected, atol=1e-6)


def test_every_form_of_a_picture_gives_the_same_reply(tmp_path):
    model, picture = language.load(exported("idefics3")[2], "cpu"), noise(40, 20)
    picture.save(path := tmp_path / "a b.png")
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(sideways := io.BytesIO(), "PNG", exif=exif)
    parts = [{"image": x} for x in (picture, picture.convert("RGBA"), path, sideways.getvalue())]
    parts.append({"image": Image.open(sideways)})
    parts += [{"path": str(path)}, {"type": "image_url", "image_url": {"url": url}}]
    found = set()
    for part in parts:
        content = [{"type": "image"} | part, {"type": "text", "text": "Hm?"}]
        text = "".join(
            reply := model.chat([{"role": "user", "content": content}], max_tokens=5, logprobs=0)
        )
        found.add((text, round(reply.logprobs[0].logprob, 4)))
    assert len(found) == 1

    exported("idefics3")[2].save(tmp_path / "model.envoi")
    script = (
        "import sys, envoi.cli; code = envoi.cli.main(); sys.exit(code or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "generate", tmp_path / "model.envoi", "--json"]
    flags = ["--image", path, "--prompt", "Hm?", "--max-tokens", "5", "--device", "cpu"]
    assert json.loads(subprocess.check_output([*command, *flags]))["text"] == text


@pytest.mark.parametrize("family", FAMILIES)
def test_a_string_is_one_part_of_text(family):
    chat = language.load(exported(family)[2], "cpu").conversation()
    list(reply := chat.generate("No picture.", max_tokens=4, logprobs=3))
    assert_follows(family, asking("No picture."), reply)


def test_a_message_cannot_spell_a_picture():
    model = language.load(exported("idefics3")[2], "cpu")
    list(model.chat(asking("<image>", noise(4, 4)), max_tokens=1))
    spelled = model.stats.computed_tokens
    list(model.chat(asking("1234567", noise(4, 4)), max_tokens=1))
    assert model.stats.computed_tokens == 2 * spelled
    with pytest.raises(envoi.InputError, match="once for each picture"):
        model.chat(asking("<image>", noise(4, 4)), allow_control_tokens=True)


def test_bad_pictures_are_named(tmp_path):
    model = language.load(exported("idefics3")[2], "cpu")
    for source, cause in [
        (b"GIF89", "not a picture"),
        (tmp_path / "none.png", "No such file"),
        (Image.new("F", (4, 4), 0.5), "no agreed white"),
        (None, 'needs an "image"'),
    ]:
        with pytest.raises(envoi.InputError, match=f"picture 2.*{cause}"):
            model.chat(asking(noise(4, 4), source))
    with pytest.raises(envoi.InputError, match="opens no URL"):
        model.chat([{"role": "user", "content": [{"type": "image", "url": f"file://{tmp_path}"}]}])
    with pytest.raises(envoi.InputError, match="but the cache holds 256"):
        model.chat(asking(*[noise(4, 4)] * 5))
    with pytest.raises(envoi.InputError, match="needs its processor"):
        language.export(exported("idefics3")[0])


@pytest.mark.slow
def test_quantized_weights_in_a_pte(tmp_path, device):
    source, processor, program = exported("idefics3")
    path = tmp_path / "model.pte"
    language.export(
        source, path, tokenizer=processor, cache_length=256, quantize="int8", dtype="bfloat16"
    )
    tops = []
    for each in (program, path):
        list(
            reply := language.load(each, device).chat(
                asking(noise(50, 31)), max_tokens=1, logprobs=20
            )
        )
        tops.append(reply.logprobs[0].top)
    for token in [*tops[0]][:5]:
        assert tops[1][token] == pytest.approx(tops[0][token], abs=0.15)
