"""Text to token ids, and each token id to its bytes."""

import re
from collections.abc import Sequence

import tokenizers

from baton.common.checkpoints.tokenizer import Exported
from baton.common.errors import UserError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 and up.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}
_SAFE_CHARACTERS = 2**19  # tokenized at once, whatever they are
_PIECE_CHARACTERS = 2**16
_TOKENS_OF_A_CUT = 256  # more than cutting a text in two can add
_NEVER_HIDDEN = ("<tool_call>", "</tool_call>")  # some models mark these special, yet the tool parser must see them


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, exported: Exported) -> None:
        self._inner = tokenizers.Tokenizer.from_str(exported.tokenizer)
        self._inner.no_truncation()
        self._inner.no_padding()
        self._added = self._inner.get_added_tokens_decoder()
        self.added_tokens = {added.content: token for token, added in self._added.items()}
        self._bytes: dict[int, bytes] = {}
        self._anchor: list[int] = self._inner.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._inner.decode(self._anchor, skip_special_tokens=False))
        self._bos = self._inner.token_to_id(exported.special_tokens.get("bos_token", ""))
        self._adds_bos = self._inner.encode("").ids[:1] == [self._bos]
        self.longest_token = max(map(len, self._inner.get_vocab()), default=0)
        if not self.longest_token:
            raise UserError("The model's folder has no tokenizer files; add its tokenizer.json.")
        self.special = frozenset(
            token for token, added in self._added.items() if added.special and added.content not in _NEVER_HIDDEN
        )
        self._special_starts = {self._added[token].content[:1] for token in self.special}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the interpreter lock.
        ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        if add_special_tokens and self._adds_bos and ids[:2] == [self._bos, self._bos]:
            del ids[0]  # the client rendered a template that has its own
        return ids

    def is_far_longer(self, text: str, tokens: int) -> bool:
        """Whether a text is sure to have more tokens than this, found in little memory. False decides nothing.

        Tokenizing takes about 100 bytes for each token, and each byte of a character can be a token.
        """
        if len(text) > tokens * self.longest_token:
            return True
        if len(text) <= _SAFE_CHARACTERS or len(text.encode(errors="surrogatepass")) <= tokens:
            return False
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self.encode(piece, add_special_tokens=False)) - _TOKENS_OF_A_CUT
            if count > tokens:
                return True
        return False

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of a whole prompt, special tokens included."""
        text: str = self._inner.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self._find_bytes(token)
        return known

    def first_bytes_of(self, token: int) -> bytes:
        """What a token adds at the start of a text, where SentencePiece's decoder drops a space."""
        raw = self.bytes_of(token)
        alone = self._inner.decode([token], skip_special_tokens=False).encode()
        return raw[1:] if raw == b" " + alone else raw

    def special_tokens_in(self, text: str) -> frozenset[int]:
        if self._special_starts.isdisjoint(text):
            return frozenset()
        return self.special.intersection(self.encode(text, add_special_tokens=False))

    def label(self, token: int) -> str:
        """A token's name in logprobs. Parts of characters are escaped, so that they stay distinct."""
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _find_bytes(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token].content).encode()
        name = self._inner.id_to_token(token)
        if name is None:  # embeddings are often padded past the vocabulary
            return b""
        # Decoders treat the start of a text specially, so the token is decoded behind another.
        text: str = self._inner.decode([*self._anchor, token], skip_special_tokens=False)[self._anchor_length :]
        if "\ufffd" in text:
            if match := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(letter in _BYTE_OF for letter in name):
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()
