"""From samples as people have them to Whisper's log-mel features."""

import numbers

import numpy as np
import numpy.typing as npt

from envoi._core import InputError
from envoi.language._settings import SpeechSettings

Floats = npt.NDArray[np.float32]

#: Long audio is transformed in blocks, so that its spectrum is never whole.
_BLOCK_FRAMES = 3000
_MOST_CHANNELS = 64


def from_array(audio: npt.ArrayLike, source_rate: int | None, rate: int) -> Floats:
    """Mono samples at `rate`, from [samples] or [samples, channels]."""
    import soxr

    if not isinstance(source_rate, numbers.Real) or not 1000 <= float(source_rate) <= 1e6:
        raise InputError(f"samples need their sample_rate in Hz, not {source_rate!r}")
    samples = np.asarray(audio)
    channels = samples.shape[1] if samples.ndim == 2 else 1
    if samples.ndim not in (1, 2) or not 1 <= channels <= _MOST_CHANNELS:
        shape = list(samples.shape)
        raise InputError(f"audio must be [samples] or [samples, channels], but is {shape}")
    if samples.dtype.kind in "iu" and samples.dtype.itemsize <= 4:
        half = 2 ** (8 * samples.dtype.itemsize - 1)
        samples = samples / half - (samples.dtype.kind == "u")
    elif samples.dtype.kind != "f":
        raise InputError(f"audio must be floats or integers of up to 32 bits, not {samples.dtype}")
    mono = require_finite(samples.astype(np.float32).reshape(-1, channels).mean(1))
    return mono if source_rate == rate else require_finite(soxr.resample(mono, source_rate, rate))


def require_finite(samples: Floats) -> Floats:
    if not np.isfinite(samples).all():
        raise InputError("the audio has samples that are not finite")
    return samples


def log_mel(samples: Floats, filters: Floats, settings: SpeechSettings) -> Floats:
    """[bands, frames]. Audio shorter than the model's window is padded with silence."""
    length, hop = settings.fft_length, settings.hop_length
    count = max(len(samples) // hop, settings.frames)
    padded = np.pad(samples, (0, max(count * hop - len(samples), 0)))
    padded = np.pad(padded, length // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, length)[::hop][:count]
    window = np.hanning(length + 1)[:-1].astype(np.float32)
    features = np.empty((settings.bands, count), np.float32)
    for start in range(0, count, _BLOCK_FRAMES):
        block = slice(start, start + _BLOCK_FRAMES)
        power = np.abs(np.fft.rfft(frames[block] * window)) ** 2
        features[:, block] = np.log10(np.maximum(power @ filters, 1e-10)).T
    # Whisper keeps 80 dB below the loudest band, and scales that to about -1 to 1.
    np.maximum(features, features.max() - 8, out=features)
    features += 4
    features /= 4
    return features
