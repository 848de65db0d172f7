"""Whisper, with random weights, against transformers."""

import numpy as np
import pytest
import scipy.signal
import soundfile

import envoi
from envoi import language
from envoi.language import _audio
from support.language import speech_model


def sound(seconds, rate=16000):
    """Tones that change several times a second, all well below the lowest Nyquist frequency."""
    time = np.arange(int(seconds * rate))[:, None] / rate
    random = np.random.default_rng(0)
    pitches, beats = random.uniform(100, 6000, 40), random.uniform(0.2, 3, 40)
    loudness = np.sin(2 * np.pi * beats * time) ** 8 * np.sin(np.pi * time / seconds)
    return (loudness * np.sin(2 * np.pi * pitches * time)).sum(1).astype(np.float32) / 20


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "whisper.envoi"
    model, processor = speech_model()
    language.export(model, path, tokenizer=processor)
    return path


@pytest.fixture(scope="module")
def model(path):
    return language.load(path, "cpu")


def expected_transcript(samples, **options):
    model, processor = speech_model()
    is_long = len(samples) > processor.feature_extractor.n_samples
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features
    # A trained model writes no timestamps unless asked, so long audio alone is heard again.
    options |= {"return_timestamps": is_long, "force_unique_generate_call": not is_long}
    tokens = model.generate(features, task="transcribe", **options)[0].tolist()
    return processor.tokenizer.decode([token for token in tokens if token < 256])


@pytest.mark.parametrize(("seconds", "code"), [(1.3, None), (1.9, "en"), (7.1, None)])
def test_transcript_equals_transformers(path, seconds, code, device):
    model, samples = language.load(path, device), sound(seconds)
    expected = expected_transcript(samples, language=code)
    assert (model.device, bool(expected)) == (device, True)
    assert "".join(model.transcribe(samples, sample_rate=16000, language=code)) == expected


def test_a_decoding_step_neither_encodes_nor_copies_the_audio(model):
    list(model.transcribe(sound(1), sample_rate=16000))
    kernels = model._model._core.describe_last_run()
    assert kernels.count("scatter") == 4
    assert not any(word in kernels for word in ("convolution", "100", "6400"))


@pytest.mark.parametrize("seconds", [0.01, 2, 4.567])
def test_features_equal_transformers(model, seconds):
    samples, extractor = sound(seconds), speech_model()[1].feature_extractor
    whole = {"truncation": False, "padding": "longest"} if seconds > 2 else {}
    expected = extractor(samples, sampling_rate=16000, **whole).input_features[0]
    actual = _audio.log_mel(samples, model._filters, model._settings)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("é.wav", 44100, 2, "PCM_24"),
        ("a.flac", 48000, 1, "PCM_16"),
        ("no-suffix", 16000, 6, "FLOAT"),
    ],
)
def test_any_file_gives_the_same_samples(name, rate, channels, subtype, tmp_path):
    samples = np.stack([sound(1, rate)] * channels, 1)
    samples[:, :2] *= [0.5, 1.5] if channels > 1 else 1
    kind = "FLAC" if name.endswith("flac") else "WAV"
    soundfile.write(tmp_path / name, samples, rate, subtype, format=kind)
    np.testing.assert_allclose(_audio.read_file(tmp_path / name, 16000), sound(1), atol=2e-4)


def test_samples_of_any_type_and_rate():
    integers = (np.stack([sound(1, 44100)] * 2, 1) * 2**15).round().astype(np.int16)
    np.testing.assert_allclose(_audio.from_array(integers, 44100, 16000), sound(1), atol=2e-4)
    # Without a low-pass filter, this would come back as a tone of 4 kHz.
    whistle = scipy.signal.windows.hann(48000) * np.sin(np.arange(48000) * np.pi / 2)
    assert abs(_audio.from_array(whistle, 48000, 16000)).max() < 1e-4


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (np.ones(100), {}, "need their sample_rate"),
        (np.ones((2, 100)), {"sample_rate": 16000}, r"\[samples, channels\], but is \[2, 100\]"),
        (np.full(100, np.nan), {"sample_rate": 16000}, "not finite"),
        (np.ones(100), {"sample_rate": 16000, "language": "xx"}, "one of de, en, not 'xx'"),
        ("missing.wav", {}, "'missing.wav': No such file"),
        (__file__, {}, "as WAV, FLAC"),
    ],
    ids=["rate", "channels_first", "nan", "language", "missing", "not_audio"],
)
def test_bad_audio(model, audio, options, message):
    with pytest.raises(envoi.InputError, match=message):
        model.transcribe(audio, **options)


def test_the_command(cli, path):
    soundfile.write("speech.wav", np.stack([sound(1.3, 44100)] * 2, 1), 44100, "PCM_24")
    assert cli("transcribe", path, "speech.wav").out == expected_transcript(sound(1.3)) + "\n"
    for count in (0, 1000):
        soundfile.write("silence.wav", np.zeros(count), 8000)
        assert cli("transcribe", path, "silence.wav", "--json").json["text"] == ""
    assert "envoi transcribe" in cli("generate", path, "--prompt", "a", status=2).err
