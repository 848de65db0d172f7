"""Between text and tokens."""

from collections.abc import Sequence

from envoi import _core
from envoi._extras import require
from envoi.language._settings import TOKENIZER

#: What decoding gives for the bytes of a character that is not yet whole.
_INCOMPLETE = "\ufffd"
#: No character takes more tokens than it has bytes.
_LONGEST_CHARACTER = 4


class Tokenizer:
    def __init__(self, program: _core.Program) -> None:
        if (data := program.attachment(TOKENIZER)) is None:
            raise _core.InputError("the model was exported without a tokenizer")
        require("language")
        import tokenizers

        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(data)
        except Exception as error:
            raise _core.FormatError(f"the file's tokenizer cannot be read: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise _core.InputError(f"the text is not valid Unicode: {error}") from error
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Leaves special tokens out."""
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text


class TextStream:
    """Turns tokens into text as they come, in whole characters, up to a stop string.

    A token's text depends on the one before it, which decides a leading space, so each is decoded
    with the piece that was given out last. `context` is the text that the stream continues.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), stops: Sequence[str] = ()
    ) -> None:
        self._decode = tokenizer.decode
        self._stops = stops
        tails = (list(context[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        whole = (tail for tail in tails if (text := self._decode(tail)) and _INCOMPLETE not in text)
        self._before: list[int] = next(whole, [])
        self._pending: list[int] = []
        # Text that may be the beginning of a stop string.
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        # A lone space decodes to nothing, and would then not keep the next one from being dropped.
        kept = [] if self._decode(self._pending) else self._before
        self._before, self._pending = kept + self._pending, []
        return self._release(text)

    def finish(self) -> str:
        """What was held back."""
        text = "" if self.stopped else self._release(self._pending_text())
        return text + self._held

    def _pending_text(self) -> str:
        before, text = self._decode(self._before), self._decode(self._before + self._pending)
        # Some decoders give up on a whole run of bytes if one is invalid.
        return text[len(before) :] if text.startswith(before) else self._decode(self._pending)

    def _release(self, text: str) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                self._held = text[at:]
                return text[:at]
        return text
