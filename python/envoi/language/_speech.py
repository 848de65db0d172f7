"""Whisper's greedy decoding."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO, cast

import numpy as np
import numpy.typing as npt

from envoi import _core
from envoi._core import FormatError, InputError
from envoi._extras import require
from envoi.language import _audio
from envoi.language._audio import Floats
from envoi.language._listener import Listener
from envoi.language._requests import Logits
from envoi.language._settings import MEL_FILTERS, SpeechSettings
from envoi.language._text import TextStream, Tokenizer

#: From peak to peak: the last bit of 16, either way, which is all that a muted input records.
_DITHER = 2 / 2**15


class SpeechModel:
    """One copy of Whisper's weights on one device. Each transcription has a cache of its own."""

    def __init__(
        self, program: _core.Program, generator: _core.Generator, settings: SpeechSettings
    ) -> None:
        self._program, self._generator, self._settings = program, generator, settings
        self._tokenizer = Tokenizer(program)
        shape = (settings.fft_length // 2 + 1, settings.bands)
        filters = program.attachment(MEL_FILTERS) or b""
        if len(filters) != 4 * shape[0] * shape[1]:
            raise FormatError("the file's mel filters are damaged")
        self._filters = np.frombuffer(filters, "<f4").reshape(shape)
        self._first_timestamp = settings.no_timestamps_token + 1

    @property
    def device(self) -> str:
        """The device that runs the model: "cpu", "cuda", "cuda:1" or "mlx"."""
        return self._generator.device()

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
        timed = features.shape[1] > settings.frames
        prompt: list[int] = []
        start = 0
        while start < features.shape[1]:
            frames, hop = settings.frames, settings.hop_length
            sound = samples[start * hop : (start + frames) * hop]
            # Whisper is sure of the words that it makes up for a window with no sound at all.
            if sound.size and np.ptp(sound) > _DITHER:
                window = features[:, start : start + frames]
                listener = Listener(self._generator, settings, window, timed)
                prompt = prompt or self._prompt(listener.opening, language, timed)
                tokens = listener.decode(prompt)
                del listener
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

    def _whole_phrases(self, tokens: list[int]) -> tuple[int, int]:
        """How many tokens to keep, and the frames that they cover. The rest is heard again."""
        is_time = [token >= self._first_timestamp for token in tokens]
        ends = [at for at in range(len(tokens) - 1) if is_time[at] and is_time[at + 1]]
        if not ends or is_time[-2:] == [False, True]:
            return len(tokens), self._settings.frames
        time = tokens[ends[-1]] - self._first_timestamp
        return ends[-1], time * self._settings.frames_per_timestamp
