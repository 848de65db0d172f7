"""Trained models from Hugging Face, against transformers. espeak-ng does the speaking."""

import functools
import subprocess

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers

from envoi import language

pytestmark = pytest.mark.slow

CHAT, GPT2, WHISPER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "openai/whisper-tiny",
)
QUESTION = "Why is the sky blue?"
SENTENCE = "Early in the morning we went to the market."
PLACES = ["market", "station", "hospital", "library", "airport", "restaurant", "museum", "office"]


@functools.lru_cache(maxsize=1)
def exported(name, quantize=None):
    return language.export(name, quantize=quantize, cache_length=256 if name != WHISPER else None)


@functools.cache
def greedy_tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    else:
        prompt = tokenizer(QUESTION).input_ids
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)[0].tolist()
    assert len(tokens) == len(prompt) + 64
    return tokens, tokenizer.decode(tokens[-64:], skip_special_tokens=True)


@pytest.fixture(scope="module", params=[CHAT, GPT2])
def name(request):
    return request.param


def test_64_greedy_tokens(name, device):
    tokens, text = greedy_tokens(name)
    model = language.load(exported(name), device)
    chat = model.conversation()
    assert "".join(chat.generate(QUESTION, max_tokens=64)) == text
    assert (model.device, chat._cache.tokens) == (device, tokens[:-1])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_int4_still_answers(device):
    chat = language.load(exported(CHAT, "int4"), device).conversation()
    assert "Paris" in "".join(chat.generate("What is the capital of France?", max_tokens=30))


def speak(text, folder):
    subprocess.run(
        ["espeak-ng", "-v", "en-us", "-s", "140", "-w", folder / "a.wav", text], check=True
    )
    samples, rate = soundfile.read(folder / "a.wav", dtype="float32")
    return soxr.resample(samples, rate, 16000)


def expected_transcript(samples):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    is_long = len(samples) > 30 * 16000
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features
    tokens = model.generate(features, return_timestamps=is_long)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


def test_a_spoken_sentence(device, tmp_path):
    model, samples = language.load(exported(WHISPER), device), speak(SENTENCE, tmp_path)
    stereo = np.stack([soxr.resample(samples, 16000, 44100)] * 2, 1)
    soundfile.write(tmp_path / "stereo.wav", stereo, 44100, "PCM_24")
    expected = expected_transcript(samples)
    assert model.device == device
    assert "morning" in expected
    assert "".join(model.transcribe(samples, sample_rate=16000)) == expected
    assert "".join(model.transcribe(tmp_path / "stereo.wav")) == expected


def test_long_audio_is_transcribed_whole(tmp_path):
    story = " ".join(
        f"Early in the morning we walked to the {place}, and we stayed there for an hour. "
        "After that it was time to go."
        for place in PLACES
    )
    samples = speak(story, tmp_path)
    assert len(samples) > 60 * 16000
    model = language.load(exported(WHISPER), "cpu")
    text = "".join(model.transcribe(samples, sample_rate=16000))
    assert text == expected_transcript(samples)
    assert PLACES[0] in text
    assert PLACES[-1] in text
