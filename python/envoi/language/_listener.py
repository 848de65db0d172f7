"""Whisper's rules for the tokens of one window of audio, as masks for the engine's sampler."""

import numpy as np
import numpy.typing as npt

from envoi import _core
from envoi.language._audio import Floats
from envoi.language._requests import Logits
from envoi.language._settings import SpeechSettings

Mask = npt.NDArray[np.bool_]


class Listener:
    """Encodes the window once. With `timed`, each phrase lies between two timestamps.

    `context` comes before the start token.
    """

    def __init__(
        self,
        generator: _core.Generator,
        settings: SpeechSettings,
        features: Floats,
        timed: bool,
        context: list[int],
    ) -> None:
        self._settings, self._timed, self._context = settings, timed, context
        self._vocabulary = generator.vocabulary_size()
        self._first_timestamp = settings.no_timestamps_token + 1
        padded = np.zeros((1, settings.bands, settings.frames), np.float32)
        padded[0, :, : features.shape[1]] = features
        self._sequence = generator.sequence([padded])
        self._first = self._choose([*context, settings.start_token], self._allowed([]))
        #: The logits after the start token, which tell the language.
        self.opening: Logits = self._first.logits

    def decode(self, task: list[int]) -> list[int]:
        """The window's tokens, or none if it has no speech. `task` begins with the start token."""
        settings, prompt = self._settings, self._context + task
        outputs: list[_core.Output] = []
        tokens: list[int] = []
        while (room := settings.cache_length - len(prompt) - len(tokens)) > 0:
            if not tokens and len(task) == 1:
                outputs.append(self._first)
            elif not tokens or self._timed:
                outputs.append(self._choose_next(prompt, tokens))
            else:
                # The mask no longer changes, so no step waits for the host.
                outputs += self._run(prompt + tokens, self._request(self._allowed(tokens)), room)
            tokens = [output.token for output in outputs]
            if tokens[-1] == settings.stop_token:
                del tokens[-1]
                break
        no_speech = self.opening[settings.no_timestamps_token - 1]
        chance = np.exp(no_speech - np.logaddexp.reduce(self.opening.astype(np.float64)))
        is_unsure = outputs and np.mean([x.logprob for x in outputs]) < settings.logprob_threshold
        return [] if chance > settings.no_speech_threshold and is_unsure else tokens

    def _request(self, allowed: Mask) -> _core.Request:
        request = _core.Request()
        request.sampling.allow(allowed)
        request.logprobs = 0
        return request

    def _choose(self, tokens: list[int], allowed: Mask) -> _core.Output:
        request = self._request(allowed)
        request.logits = True
        return self._run(tokens, request, 1)[0]

    def _run(self, tokens: list[int], request: _core.Request, count: int) -> list[_core.Output]:
        request.max_tokens, request.stop_tokens = count, [self._settings.stop_token]
        self._sequence.start(np.array(tokens, np.int64), request)
        return list(iter(self._sequence.next, None))

    def _choose_next(self, prompt: list[int], tokens: list[int]) -> _core.Output:
        allowed, first = self._allowed(tokens), self._first_timestamp
        output = self._choose(prompt + tokens, allowed)
        times = output.logits[first:][allowed[first:]]
        # The chance that a phrase ends is spread over many timestamps.
        could_end = self._timed and output.token < first and times.size
        if could_end and np.logaddexp.reduce(times) > output.logits[output.token]:
            allowed[:first] = False
            return self._choose(prompt + tokens, allowed)
        return output

    def _allowed(self, tokens: list[int]) -> Mask:
        allowed = np.ones(self._vocabulary, np.bool_)
        allowed[self._settings.suppressed] = False
        if not tokens:
            allowed[self._settings.suppressed_first] = False
        if self._timed:
            self._apply_timestamp_rules(allowed, tokens)
        return allowed

    def _apply_timestamp_rules(self, allowed: Mask, tokens: list[int]) -> None:
        """Timestamps come in pairs, and time never runs backwards."""
        settings, first = self._settings, self._first_timestamp
        allowed[settings.no_timestamps_token] = False
        if not tokens:
            allowed[:first] = False
            if settings.latest_first_timestamp is not None:
                allowed[first + settings.latest_first_timestamp + 1 :] = False
            return
        latest = max(tokens)
        if tokens[-1] < first:
            allowed[first : latest + 1] = False
        elif len(tokens) > 1 and tokens[-2] < first:
            # A phrase has ended, so the next one begins or the window ends.
            allowed[: settings.stop_token] = False
            allowed[first:latest] = False
        else:
            allowed[first:] = False
