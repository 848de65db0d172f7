"""Whisper's greedy decoding."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO, cast

import numpy as np
import numpy.typing as npt

from envoi._core import FormatError, InputError
from envoi._extras import require
from envoi._model import Model
from envoi.language import _audio
from envoi.language._audio import Floats
from envoi.language._cache import Cache, Forks
from envoi.language._sampling import Logits, likeliest
from envoi.language._settings import MEL_FILTERS, SpeechSettings
from envoi.language._text import TextStream, Tokenizer

#: From peak to peak: the last bit of 16, either way, which is all that a muted input records.
_DITHER = 2 / 2**15


class _Listener(Cache):
    """Gives the model a window of audio once, with the first tokens that follow it."""

    def __init__(self, model: Model, settings: SpeechSettings) -> None:
        super().__init__(model, settings.cache_length)
        self._features = np.zeros((0, settings.bands, settings.frames), np.float32)

    def encode(self, features: Floats) -> None:
        self.rollback(len(self))
        self._features = np.zeros((1, *self._features.shape[1:]), np.float32)
        self._features[0, :, : features.shape[1]] = features

    def _usual_calls(self) -> list[list[tuple[int, ...]]]:
        return [[(1, 1), (1, 1), (0, *self._features.shape[1:])]]

    def _call(self, *inputs: npt.NDArray[np.generic]) -> Logits:
        features, self._features = self._features, self._features[:0]
        return super()._call(*inputs, features)


def _logprob(logits: Logits, token: int) -> float:
    shifted = logits - logits[likeliest(logits)]
    return float(shifted[token] - np.log(np.exp(shifted).sum()))


class SpeechModel:
    """One copy of Whisper's weights on one device. Each transcription has a cache of its own."""

    def __init__(self, model: Model, settings: SpeechSettings) -> None:
        self._model, self._settings = model, settings
        self._forks = Forks(model)
        self._tokenizer = Tokenizer(model._program)
        shape = (settings.fft_length // 2 + 1, settings.bands)
        filters = model._program.attachment(MEL_FILTERS) or b""
        if len(filters) != 4 * shape[0] * shape[1]:
            raise FormatError("the file's mel filters are damaged")
        self._filters = np.frombuffer(filters, "<f4").reshape(shape)
        self._first_timestamp = settings.no_timestamps_token + 1

    @property
    def device(self) -> str:
        """The device that runs the model: "cpu", "cuda", "cuda:1" or "mlx"."""
        return self._model.device

    def transcribe(
        self,
        audio: str | os.PathLike[str] | BinaryIO | npt.ArrayLike,
        *,
        sample_rate: int | None = None,
        language: str | None = None,
    ) -> Iterator[str]:
        """Gives the transcript in pieces, one for each window of the audio.

        `audio` is a path, a binary file, or samples with their `sample_rate`. `language` is a code
        such as "de". The default is the checkpoint's own, or else is detected in the first window.
        """
        settings = self._settings
        known = settings.languages or ["en"]
        if language is not None and language not in known:
            raise InputError(
                f"language must be one of {', '.join(sorted(known))}, not {language!r}"
            )
        if not isinstance(audio, str | os.PathLike | io.IOBase):
            require("language", "soxr")
            array = cast(npt.ArrayLike, audio)
            samples = _audio.from_array(array, sample_rate, settings.sample_rate)
        elif sample_rate is None:
            require("language", "av", "soxr")
            from envoi.language._decoding import decode

            samples = decode(cast(str | BinaryIO, audio), settings.sample_rate)
        else:
            raise InputError("a file has its own sample rate, so leave sample_rate out")
        return self._pieces(self._windows(samples, language))

    def _pieces(self, windows: Iterator[list[int]]) -> Iterator[str]:
        stream, has_begun = TextStream(self._tokenizer), False
        for tokens in windows:
            piece = "".join(stream.add(x) for x in tokens if x < self._settings.stop_token)
            if piece := piece if has_begun else piece.lstrip():
                has_begun = True
                yield piece
        if piece := stream.finish():
            yield piece

    def _windows(self, samples: Floats, language: str | None) -> Iterator[list[int]]:
        """Long audio is decoded with timestamps, so that a window can begin between two phrases."""
        settings = self._settings
        features = _audio.log_mel(samples, self._filters, settings)
        listener = self._forks.lend(lambda model: _Listener(model, settings))
        timed = features.shape[1] > settings.frames
        prompt: list[int] = []
        start = 0
        while start < features.shape[1]:
            frames, hop = settings.frames, settings.hop_length
            sound = samples[start * hop : (start + frames) * hop]
            # Whisper is sure of the words that it makes up for a window with no sound at all.
            if sound.size and np.ptp(sound) > _DITHER:
                listener.encode(features[:, start : start + frames])
                opening = listener.feed([settings.start_token])
                prompt = prompt or self._prompt(opening, language, timed)
                tokens = self._decode(listener, opening, prompt, timed)
                kept, frames = self._whole_phrases(tokens) if timed else (len(tokens), frames)
                yield tokens[:kept]
            start += frames

    def _prompt(self, opening: Logits, language: str | None, timed: bool) -> list[int]:
        """`opening` holds the logits after the start token, which tell the language."""
        settings = self._settings
        if language is None and settings.forced_tokens:
            spoken, *rest = settings.forced_tokens
        else:
            spoken = settings.languages.get(language or settings.language or "")
            rest = [settings.task_token or settings.transcribe_token]
        if spoken is None and settings.languages:
            spoken = max(settings.languages.values(), key=lambda token: opening[token])
        tokens = [settings.start_token, spoken, *rest]
        if not timed:
            tokens.append(settings.no_timestamps_token)
        return [token for token in tokens if token is not None]

    def _decode(
        self, listener: _Listener, opening: Logits, prompt: list[int], timed: bool
    ) -> list[int]:
        """The tokens of a window, or none if it has no speech."""
        settings = self._settings
        no_speech = np.exp(_logprob(opening, settings.no_timestamps_token - 1))
        may_be_silent = no_speech > settings.no_speech_threshold
        tokens: list[int] = []
        logprobs: list[float] = []
        new = prompt[1:]
        while len(prompt) + len(tokens) < settings.cache_length:
            logits = listener.feed(new) if new else opening
            logits[settings.suppressed] = -np.inf
            if not tokens:
                logits[settings.suppressed_first] = -np.inf
            if timed:
                self._apply_timestamp_rules(logits, tokens)
            new = [likeliest(logits)]
            if may_be_silent:
                logprobs.append(_logprob(logits, new[0]))
            if new == [settings.stop_token]:
                break
            tokens += new
        return [] if logprobs and np.mean(logprobs) < settings.logprob_threshold else tokens

    def _apply_timestamp_rules(self, logits: Logits, tokens: list[int]) -> None:
        """Each phrase lies between two timestamps, and time never runs backwards."""
        settings, first = self._settings, self._first_timestamp
        logits[settings.no_timestamps_token] = -np.inf
        if not tokens:
            logits[:first] = -np.inf
            if settings.latest_first_timestamp is not None:
                logits[first + settings.latest_first_timestamp + 1 :] = -np.inf
            return
        latest = max(tokens)
        if tokens[-1] < first:
            logits[first : latest + 1] = -np.inf
        elif len(tokens) > 1 and tokens[-2] < first:
            # A phrase has ended, so the next one begins or the window ends.
            logits[: settings.stop_token] = -np.inf
            logits[first:latest] = -np.inf
        else:
            logits[first:] = -np.inf
        # The chance that a phrase ends is spread over many timestamps.
        if np.logaddexp.reduce(logits[first:]) > logits[:first].max():
            logits[:first] = -np.inf

    def _whole_phrases(self, tokens: list[int]) -> tuple[int, int]:
        """How many tokens to keep, and the frames that they cover. The rest is heard again."""
        is_time = [token >= self._first_timestamp for token in tokens]
        ends = [at for at in range(len(tokens) - 1) if is_time[at] and is_time[at + 1]]
        if not ends or is_time[-2:] == [False, True]:
            return len(tokens), self._settings.frames
        time = tokens[ends[-1]] - self._first_timestamp
        return ends[-1], time * self._settings.frames_per_timestamp
