"""Encoder-decoders for text, with random weights, against transformers."""

import copy
import functools
import json
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import envoi
from envoi import language
from envoi.language import _attachments
from envoi.language._converting import converted
from envoi.language._settings import TextToTextSettings, read_settings
from support.language import byte_tokenizer
from support.text_to_text import SIZES, source_model

LENGTH = 40
PROMPT = "Grüße aus Wien"
FAMILIES = [pytest.param(x, marks=() if x in ("bart", "t5") else pytest.mark.slow) for x in SIZES]


@functools.cache
def exported(family, **options):
    source = source_model(family)
    return language.export(source, cache_length=LENGTH, tokenizer=byte_tokenizer(), **options)


def assert_follows(model, reference, lengths, count, tolerance):
    random = np.random.default_rng(0)
    prompts = [random.integers(3, 256, length).tolist() for length in lengths]
    for prompt, reply in zip(
        prompts, model.generate_batch(prompts, count, logprobs=5), strict=True
    ):
        assert len(reply) == count
        tokens = torch.tensor([[2, *reply[:-1]]])
        logits = reference(torch.tensor([prompt]), decoder_input_ids=tokens).logits[0]
        for row, entry in zip(logits, reply.logprobs, strict=True):
            wanted = row.log_softmax(0)[[*entry.top]]
            np.testing.assert_allclose([*entry.top.values()], wanted, atol=tolerance * row.std())


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_transformers(family, device):
    model = language.load(exported(family), device)
    assert model.device == device
    # A short source follows a long one in the same cache.
    assert_follows(model, source_model(family), [LENGTH, 1, 7], 5, 1e-4)
    assert_follows(model, source_model(family), [3], LENGTH, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "quantize"), [("t5", "bfloat16", "int8"), ("bart", "float32", "int4")]
)
def test_other_formats(family, dtype, quantize, device):
    program = exported(family, dtype=dtype, quantize=quantize)
    assert "quantized_matmul" in str(program)
    reference = converted(source_model(family), torch.float32, quantize)
    tolerance = 1e-4 if dtype == "float32" else 0.2
    assert_follows(language.load(program, device), reference, [9, 2], 6, tolerance)


def configured(**settings):
    """transformers' model with other settings, and Envoi's as an export would store them."""
    tuned, loaded = copy.deepcopy(source_model("bart")), language.load(exported("bart"), "cpu")
    tuned.generation_config.update(**settings)
    attachments = _attachments.text_to_text_attachments(tuned, byte_tokenizer(), LENGTH)
    stored = read_settings(types.SimpleNamespace(attachment=attachments.get), TextToTextSettings)
    return tuned, language.TextToTextModel(loaded._program, loaded._generator, stored)


def expected_tokens(source, **options):
    return source.generate(**byte_tokenizer()([PROMPT], return_tensors="pt"), **options)[
        0, 1:
    ].tolist()


def test_the_rules_of_the_generation_config():
    plain = expected_tokens(source_model("bart"), max_new_tokens=15)
    replies = set()
    for settings, reason in [
        ({}, "max_tokens"),
        ({"forced_bos_token_id": 9, "forced_eos_token_id": 258, "eos_token_id": 258}, "max_tokens"),
        ({"no_repeat_ngram_size": 1}, "max_tokens"),
        ({"no_repeat_ngram_size": 2, "repetition_penalty": 1.1}, "max_tokens"),
        ({"eos_token_id": plain[0]}, "stop"),
        ({"eos_token_id": plain[0], "min_length": 5}, None),
        ({"bad_words_ids": [plain[1:3]], "suppress_tokens": [plain[-1] + 1]}, "max_tokens"),
        ({"suppress_tokens": [plain[0]]}, "max_tokens"),
    ]:
        tuned, model = configured(max_length=16, **settings)
        text = "".join(reply := model.generate(PROMPT))
        assert reply.tokens == expected_tokens(tuned), settings
        assert reason in (None, reply.stop_reason)
        replies.add(text)
    assert len(replies) >= 6


def test_sampling_is_the_same_a_token_at_a_time():
    """This phrase never comes up, but has to be looked for after each token."""
    _, model = configured(bad_words_ids=[[257, 257, 257]])
    options = {"temperature": 1.0, "top_k": 0, "seed": 3, "max_tokens": 12}
    options |= {"presence_penalty": 0.7, "frequency_penalty": 0.4}
    list(reply := model.generate(PROMPT, **options))
    (whole,) = model.generate_batch([model.tokenizer.encode(PROMPT).ids], **options)
    assert reply.tokens == whole


def test_limits_are_named():
    _, model = configured(suppress_tokens=[byte_tokenizer().eos_token_id])
    list(reply := model.generate(PROMPT))
    assert (len(reply.tokens), reply.stop_reason) == (LENGTH, "cache_full")
    assert list(model.generate(PROMPT, max_tokens=0)) == []
    with pytest.raises(envoi.InputError, match="tokens, but the cache holds 40"):
        model.generate("x" * 41)
    with pytest.raises(envoi.InputError, match="top_p"):
        model.generate(PROMPT, top_p=3)
    with pytest.raises(envoi.InputError, match="prompt 1: token 9999"):
        model.generate_batch([[5], [9999]], 3)
    with pytest.raises(envoi.UnsupportedError, match="overflows in float16"):
        exported("t5", dtype="float16")


def test_the_command(tmp_path):
    exported("t5").save(tmp_path / "t5.envoi")
    command = [sys.executable, "-m", "envoi", "generate", tmp_path / "t5.envoi", "--json"]
    output = subprocess.check_output([*command, "--prompt", PROMPT, "--max-tokens", "9"])
    tokens = expected_tokens(source_model("t5"), max_new_tokens=9)
    assert json.loads(output)["text"] == byte_tokenizer().decode(tokens, skip_special_tokens=True)
