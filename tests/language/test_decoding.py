"""Recordings in the forms that people have them, against what libsndfile and soxr make of them."""

import io
import os
import threading
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

import envoi
from envoi import language
from envoi.language._decoding import decode
from support.language import recording, sound, unfinished

WHISPER = Path(__file__).parents[1] / "fixtures" / "format1" / "language" / "whisper.envoi"


def decoded(data):
    return decode(io.BytesIO(data), 16000)


def by_ffmpeg(samples, kind, codec, rate=16000):
    with av.open(file := io.BytesIO(), "w", format=kind) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono", bit_rate=96000)
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def assert_holds(samples, parts):
    """Lossy codecs change the samples a little, and pad each part."""
    assert -400 < len(samples) - sum(map(len, parts)) < 2400 * len(parts)
    end = 0
    for part in parts:
        middle = part[800:-800]
        likeness = np.correlate(samples[end : end + len(part) + 2400], middle)
        assert likeness.max() == pytest.approx(middle @ middle, rel=0.1)
        end += int(likeness.argmax()) + len(middle)


@pytest.mark.parametrize(
    ("name", "kind", "rate", "channels", "subtype"),
    [
        ("é.wav", "WAV", 44100, 2, "PCM_24"),
        ("a.flac", "FLAC", 48000, 1, "PCM_16"),
        ("no-suffix", "WAV", 16000, 6, "FLOAT"),
        ("array.wav", "WAV", 16000, 19, "DOUBLE"),
        ("misnamed.mp3", "AIFF", 22050, 2, "PCM_16"),
        ("concat:a|b", "WAV", 16000, 1, "PCM_32"),
    ],
)
def test_any_file_gives_the_same_samples(
    name, kind, rate, channels, subtype, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    samples = np.stack([sound(0.5, rate)] * channels, 1)
    samples[:, :2] *= [0.5, 1.5] if channels > 1 else 1
    Path(name).write_bytes(recording(samples, kind, rate, subtype))
    np.testing.assert_allclose(decode(name, 16000), sound(0.5), atol=2e-4)


def test_a_wav_whose_header_was_never_finished(device):
    data = unfinished(recording(sound(1), "WAV", subtype="FLOAT"))
    np.testing.assert_array_equal(decoded(data), sound(1))
    model = language.load(WHISPER, device)
    expected = list(model.transcribe(sound(1), sample_rate=16000))
    assert list(model.transcribe(io.BytesIO(data))) == expected != []


def test_a_tag_need_not_be_utf8():
    with soundfile.SoundFile(file := io.BytesIO(), "w", 16000, 1, "FLOAT", format="WAV") as wav:
        wav.title = "cafe"
        wav.write(sound(0.1))
    np.testing.assert_array_equal(decoded(file.getvalue().replace(b"cafe", b"caf\xe9")), sound(0.1))


@pytest.mark.parametrize(
    ("kind", "rate", "channels"), [("MP3", 16000, 1), ("MP3", 44100, 2), ("OGG", 16000, 1)]
)
def test_appended_recordings_are_read_whole(kind, rate, channels):
    second = np.stack([sound(0.8, rate)] * channels, 1)
    data = recording(sound(0.5), kind) + recording(second, kind, rate)
    assert_holds(decoded(data), [sound(0.5), sound(0.8)])


def test_a_tag_between_appended_mp3s_is_passed_over():
    parts = [sound(0.5), sound(0.8)]
    with pytest.warns(UserWarning, match=r"0\.0\d s of the recording are tags"):
        samples = decoded(b"".join(by_ffmpeg(part, "mp3", "libmp3lame") for part in parts))
    assert_holds(samples, parts)


def test_an_m4a_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[by_ffmpeg(sound(1), "ipod", "aac")])
    writer.start()
    assert_holds(decode(pipe, 16000), [sound(1)])
    writer.join()


def test_what_cannot_be_read_whole_is_an_error():
    flac, ogg = recording(sound(1), "FLAC"), recording(sound(0.2), "OGG")
    for data, cause in [
        (b"", "as audio"),
        (flac[: len(flac) // 2], "Invalid data"),
        (ogg + recording(sound(0.2, 44100), "OGG", 44100), "Ogg whose rate or channels change"),
        (recording(np.full(9, np.nan), "WAV", subtype="FLOAT"), "not finite"),
        (b"P5 1 1 255 a", "holds no audio|as audio"),
    ]:
        with pytest.raises(envoi.InputError, match=cause):
            decoded(data)


def test_nothing_but_the_named_file_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.mp3").write_bytes(recording(sound(0.2), "MP3"))
    for name in ("file:a.mp3", "concat:a.mp3|a.mp3"):
        with pytest.raises(envoi.InputError, match="No such file"):
            decode(name, 16000)
    playlists = {
        "a.ffconcat": "ffconcat version 1.0\nfile a.mp3\n",
        "a.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.mp3\n#EXT-X-ENDLIST\n",
    }
    for name, text in playlists.items():
        Path(name).write_text(text)
        with pytest.raises(envoi.InputError, match="as audio"):
            decode(name, 16000)
