"""Structured output in the sampler. Worker processes compute each mask while the forward pass runs."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from functools import partial
from pathlib import Path

import numpy as np

from baton.common.checkpoints.tokenizer import RANKED_FILES, export
from baton.common.errors import UserError
from baton.common.grammar.pool import GrammarError, GrammarPool, WorkersLostError
from baton.common.grammar.protocol import Source, Vocabulary
from baton.common.messages import Error, Open
from baton.decode.sampling.arrays import DeviceArrays, PackedBits

GRACE_SECONDS = 0.005
"""How long finished logits wait for the masks of ordinary grammars. Running those rows again would cost more."""

_POLL_SECONDS = 0.001


def vocabulary_of(tokenizer_files: Mapping[str, bytes], vocab_size: int) -> Vocabulary:
    """From tokenizer.json, or else from what is exported of the other files."""
    if "tokenizer.json" in tokenizer_files and tokenizer_files.keys().isdisjoint(RANKED_FILES):
        return Vocabulary(tokenizer_files["tokenizer.json"], vocab_size)
    with tempfile.TemporaryDirectory(prefix="baton-tokenizer-") as folder:
        for name, content in tokenizer_files.items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        try:
            return Vocabulary(export(Path(folder)).tokenizer.encode(), vocab_size)
        except UserError as error:
            raise OSError(f"making a tokenizer.json for the model failed. {error}") from None


def prepare_vocabulary(tokenizer_files: Mapping[str, bytes], vocab_size: int) -> Callable[[], Vocabulary]:
    """Converting tiktoken's ranks takes many seconds, so that starts now, and not with the first grammar."""
    make = partial(vocabulary_of, tokenizer_files, vocab_size)
    if tokenizer_files.keys().isdisjoint(RANKED_FILES):
        return make
    thread = futures.ThreadPoolExecutor(1, "baton-vocabulary")
    early = thread.submit(make)
    thread.shutdown(wait=False)

    def vocabulary() -> Vocabulary:
        if early.exception():  # its cause may have passed
            return make()
        return early.result()

    return vocabulary


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, pool: GrammarPool, opened: Open, vocab_size: int, prepared: Callable[[], None]) -> None:
        sampling = opened.sampling
        assert sampling.grammar is not None
        self._pool = pool
        self._prepared = prepared
        self._first_stop_position = opened.prompt_length + sampling.min_tokens
        self._stop_tokens = frozenset(sampling.stop_token_ids)
        is_stop = np.zeros(vocab_size, np.bool_)
        is_stop[list(self._stop_tokens)] = True
        self._stop_bits = np.packbits(is_stop, bitorder="little")
        self._text_bits = np.packbits(~is_stop, bitorder="little")
        delivered = opened.tokens[opened.prompt_length :]
        self.cursor = pool.open(Source.decode(sampling.grammar), delivered, sampling.grammar_tier)

    @property
    def ready(self) -> bool:
        """Whether the next mask has come, or has failed."""
        return self.cursor.mask.done()

    def report_when_ready(self) -> None:
        """Call `prepared` once: now, or later on another thread."""
        self.cursor.mask.add_done_callback(lambda _: self._prepared())

    def allowed(self, position: int) -> PackedBits | Error:
        """The tokens that may come next. The grammar must be `ready`."""
        try:
            mask = self.cursor.mask.result(timeout=0)
        except GrammarError as error:
            return Error("constraint", f"The grammar failed: {error}")
        except WorkersLostError as error:
            return Error("internal", str(error))
        allowed = np.zeros_like(self._text_bits)
        bits = np.frombuffer(mask.bits, np.uint8)[: len(allowed)]
        allowed[: len(bits)] = bits
        allowed &= self._text_bits
        if mask.accepting and (position >= self._first_stop_position or not allowed.any()):
            allowed |= self._stop_bits
        return allowed

    def add(self, token: int) -> None:
        if not (token in self._stop_tokens or self.cursor.closed):  # its last draw may be read after its end
            self._pool.advance(self.cursor, token)

    def close(self) -> None:
        self._pool.close(self.cursor)


def wait_for_masks(grammars: Sequence[Grammar], arrays: DeviceArrays) -> None:
    """Wait until the device has the logits, and a little longer. No step waits for a grammar known to be costly."""
    pending = [grammar.cursor.mask for grammar in grammars if grammar.cursor.tier == 0 and not grammar.ready]
    if not pending:
        return
    device_is_done = arrays.fence().is_passed
    while not device_is_done() and not all(mask.done() for mask in pending):
        futures.wait(pending, _POLL_SECONDS)
    futures.wait(pending, GRACE_SECONDS)
