"""Loads what `export` made."""

import functools
import os

import envoi
from envoi._core import FormatError
from envoi._model import Model
from envoi._program import Program
from envoi.language._cache import Cache, Forks
from envoi.language._conversation import Conversation
from envoi.language._files import open_program
from envoi.language._prompting import ChatEncoder
from envoi.language._settings import LanguageSettings, SpeechSettings, read_settings
from envoi.language._speech import SpeechModel
from envoi.language._text import Tokenizer


class LanguageModel:
    """One copy of the weights on one device, for any number of conversations."""

    def __init__(self, model: Model, settings: LanguageSettings) -> None:
        self._model = model
        self._settings = settings
        self._forks = Forks(model)

    @property
    def device(self) -> str:
        """The device that runs the model: "cpu", "cuda", "cuda:1" or "mlx"."""
        return self._model.device

    @property
    def cache_length(self) -> int:
        """The most tokens that a conversation or a cache can hold."""
        return self._settings.cache_length

    def cache(self) -> Cache:
        """An empty cache, to step the model on token ids."""
        return self._forks.lend(lambda model: Cache(model, self.cache_length))

    def conversation(
        self, *, system: str | None = None, raw: bool = False, allow_control_tokens: bool = False
    ) -> Conversation:
        """An empty conversation. With `raw`, or without a chat template, text is just continued.

        A message that spells a control token, such as the one that ends a turn, stays text unless
        `allow_control_tokens` is set.
        """
        encoder = None if raw else self._encoder
        return Conversation(
            self.cache(), self._tokenizer, self._settings, system, encoder, allow_control_tokens
        )

    @functools.cached_property
    def _encoder(self) -> ChatEncoder | None:
        if (template := self._settings.chat_template) is None:
            return None
        return ChatEncoder(self._tokenizer, template, self._settings)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._model._program)


def load(
    program: Program | str | os.PathLike[str], device: str = "auto", threads: int | None = None
) -> LanguageModel | SpeechModel:
    """Prepares a Program, a .envoi or a .pte file from `export`, as `envoi.load` does."""
    is_path = isinstance(program, str | os.PathLike)
    opened = Program(open_program(program)) if isinstance(program, str | os.PathLike) else program
    model = envoi.load(opened, device, threads)
    if language := read_settings(model._program, LanguageSettings):
        return LanguageModel(model, language)
    if speech := read_settings(model._program, SpeechSettings):
        return SpeechModel(model, speech)
    name = f"'{program}'" if is_path else "the program"
    raise FormatError(f"{name} was not exported as a language or speech model")
