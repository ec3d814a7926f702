"""Works out the offsets of a byte-level tokenizer's tokens from their ids.

Asking the library for offsets makes tokenizing about a third slower.
"""

import re
import unicodedata
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import tokenizers

# How such a vocabulary spells the bytes 0x80 to 0xBF, which continue a character in UTF-8.
_CONTINUATION = re.compile("[\xa1-\xac\xae-\xbf\u0122-\u0143]")
_UNKNOWN = 1 << 32  # more characters than any text has


def is_byte_level(backend: "tokenizers.Tokenizer") -> bool:
    """Whether the tokens spell a text's bytes, once that is in Unicode's form NFC."""
    from tokenizers.decoders import ByteLevel

    keeps_text = repr(backend.normalizer) in ("None", "NFC()", "Sequence(normalizers=[])")
    strips = any(one.lstrip or one.rstrip for one in backend.get_added_tokens_decoder().values())
    return isinstance(backend.decoder, ByteLevel) and keeps_text and not strips


class ByteLevelOffsets:
    def __init__(self, backend: "tokenizers.Tokenizer", size: int, added: dict[int, str]) -> None:
        self._backend = backend
        # For each id: how many characters start in it, and whether it starts within one.
        self._characters = np.full(size, _UNKNOWN, np.int64)
        self._continues = np.zeros(size, np.int64)
        self._characters[list(added)] = [len(text) for text in added.values()]

    def of(self, text: str, ids: NDArray[Any]) -> NDArray[np.int64] | None:
        """Return None unless the tokens spell the text. A vocabulary may lack some bytes."""
        if not len(ids) or not unicodedata.is_normalized("NFC", text):
            return None
        counts = self._characters.take(ids)
        ends = counts.cumsum()
        if ends[-1] >= _UNKNOWN:
            self._measure(ids[counts == _UNKNOWN].tolist())
            return self.of(text, ids)
        starts = ends - counts
        if not text.isascii():
            starts -= self._continues.take(ids)
        return np.array((starts, ends)).T if ends[-1] == len(text) else None

    def _measure(self, ids: list[int]) -> None:
        for token in set(ids):
            spelling = self._backend.id_to_token(token) or ""
            self._continues[token] = bool(_CONTINUATION.match(spelling))
            self._characters[token] = len(_CONTINUATION.sub("", spelling))
