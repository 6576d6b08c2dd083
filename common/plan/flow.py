"""How much state a pipeline may have on its way out, and on its way in, in bytes of the whole model."""

from baton.common.messages import Role
from baton.common.options import ResolvedOptions
from baton.common.retention import Paging

_FETCH_CHUNKS = 4  # fetches are rare; this keeps two chunks of one link in flight
_CHEAP_STAGING_BYTES = 256 << 20
_FRACTION_OF_SPARE_POOL = 0.25  # of the pool beyond one context, so that the longest request still fits
_LEAST_SENDERS, _MOST_SENDERS = 2, 8
_ROWS_PER_POINT = 16  # in bytes: the resume points within a prompt add about a sixteenth to its rows
_FEWEST_CHUNKS_BETWEEN_POINTS = 4


def _busy_chunks(options: ResolvedOptions) -> int:
    """The chunks that keep one prefill pipeline busy: one in each stage, one planned, and one being committed."""
    return options.prefill_pp + 2


def sending_bytes(paging: Paging, options: ResolvedOptions, role: Role) -> int:
    """A link takes at most half, so one that is stuck leaves enough for the others."""
    return _budget(paging, options, 2 * _busy_chunks(options) if role == "prefill" else _FETCH_CHUNKS)


def staging_bytes(paging: Paging, options: ResolvedOptions, role: Role, pool_tokens: int) -> int:
    """Any number of senders can share it, and more may be added later.

    So the default keeps as many as eight busy, if that is cheap in bytes or beside the pool. Those at start always are.
    """
    if role == "prefill":
        return _budget(paging, options, _FETCH_CHUNKS)
    if options.kv_staging_chunks:
        return _budget(paging, options, options.kv_staging_chunks)
    tokens_per_sender = _busy_chunks(options) * options.chunked_prefill_size
    cheap_senders = _CHEAP_STAGING_BYTES // (tokens_per_sender * paging.token_bytes)
    affordable_senders = int((pool_tokens - options.context_length) * _FRACTION_OF_SPARE_POOL) // tokens_per_sender
    senders = min(max(options.prefill_replicas, cheap_senders, affordable_senders, _LEAST_SENDERS), _MOST_SENDERS)
    return _budget(paging, options, senders * _busy_chunks(options))


def tokens_between_points(paging: Paging, options: ResolvedOptions) -> int:
    """The loss of a prefill pipeline costs at most this much of a prompt's work."""
    tokens = options.chunked_prefill_size
    chunks = _ROWS_PER_POINT * paging.largest_point // (paging.row_bytes * tokens)
    return tokens * max(chunks, _FEWEST_CHUNKS_BETWEEN_POINTS)


def _budget(paging: Paging, options: ResolvedOptions, chunks: int) -> int:
    """Each half of it has room for a resume point beside its chunks."""
    return chunks * options.chunked_prefill_size * paging.token_bytes + 2 * paging.largest_point
