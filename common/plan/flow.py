"""How much state a pipeline may have on its way out, and on its way in, in bytes of the whole model."""

from baton.common.messages import Role
from baton.common.options import ResolvedOptions
from baton.common.plan.layout import shard_count
from baton.common.retention import Paging

_FETCH_CHUNKS = 4  # fetches are rare; this keeps two chunks of one link in flight
_CHEAP_STAGING_BYTES = 256 << 20
_FRACTION_OF_SPARE_POOL = 0.25  # of the pool beyond one context, so that the longest request still fits
_LEAST_SENDERS, _MOST_SENDERS = 2, 8
_ROWS_PER_POINT = 16  # in bytes: the resume points within a prompt add about a sixteenth to its rows
_FEWEST_CHUNKS_BETWEEN_POINTS = 4
_MOST_TOKENS_BETWEEN_POINTS = 16384
_WINDOW_UNIT = 2 << 20  # in which a GPU's driver maps memory
_WINDOW_UNITS_OF_A_SHARD, _MOST_UNITS_OF_A_WINDOW = 128, 32


def _busy_chunks(options: ResolvedOptions) -> int:
    """The chunks that keep one prefill pipeline busy: one in each stage, one planned, and one being committed."""
    return options.prefill_pp + 2


def sending_bytes(paging: Paging, options: ResolvedOptions, role: Role) -> int:
    """A link takes at most half, so one that is stuck leaves enough for the others."""
    if role == "decode":
        return _least_budget(paging, options, _FETCH_CHUNKS)
    return _budget(paging, options, 2 * _busy_chunks(options))


def staging_bytes(paging: Paging, options: ResolvedOptions, role: Role, pool_tokens: int) -> int:
    """Any number of senders can share it, and more may be added later.

    So the default keeps as many as eight busy, if that is cheap in bytes or beside the pool. Those at start always are.
    """
    if role == "prefill":
        return _least_budget(paging, options, _FETCH_CHUNKS)
    if options.kv_staging_chunks:
        return _budget(paging, options, options.kv_staging_chunks)
    if options.moves_kv and not options.prefill_replicas:  # only fetches come
        return _least_budget(paging, options, _FETCH_CHUNKS)
    senders_at_start = min(max(options.prefill_replicas, _LEAST_SENDERS), _MOST_SENDERS)
    least = _least_budget(paging, options, senders_at_start * _busy_chunks(options))
    pool_token_bytes = paging.token_bytes if paging.keeps_every_token else paging.row_bytes
    affordable = int((pool_tokens - options.context_length) * _FRACTION_OF_SPARE_POOL) * pool_token_bytes
    bytes_per_sender = _busy_chunks(options) * paging.chunk_bytes(options.chunked_prefill_size)
    senders = min(max(_CHEAP_STAGING_BYTES, affordable) // bytes_per_sender, _MOST_SENDERS)
    return max(least, _budget(paging, options, senders * _busy_chunks(options)))


def window_bytes(options: ResolvedOptions) -> int:
    """Of each link between ranks that share a device, or 0 if the transport has no windows.

    Processes take turns on a GPU, and each part of a payload may wait for two turns. So there a window is large.
    """
    if options.kv_transport != "ipc":
        return 0
    if options.device == "cpu":
        return _WINDOW_UNIT
    units = _WINDOW_UNITS_OF_A_SHARD // max(shard_count(options) - 1, 1)
    return _WINDOW_UNIT * min(max(units, 1), _MOST_UNITS_OF_A_WINDOW)


def all_windows_bytes(options: ResolvedOptions) -> int:
    """That one shard may own: a window for each other rank. Pipelines that are added later make no GPU fuller."""
    return window_bytes(options) * (shard_count(options) - 1)


def tokens_between_points(paging: Paging, options: ResolvedOptions) -> int:
    """The loss of a prefill pipeline costs at most this much of a prompt's work."""
    tokens = options.chunked_prefill_size
    chunks = _ROWS_PER_POINT * paging.largest_point // (paging.row_bytes * tokens)
    chunks = min(chunks, _MOST_TOKENS_BETWEEN_POINTS // tokens)
    return tokens * max(chunks, _FEWEST_CHUNKS_BETWEEN_POINTS)


def _budget(paging: Paging, options: ResolvedOptions, chunks: int) -> int:
    """For that many chunks, even of short prompts, which bring their windows with them."""
    return max(chunks * paging.chunk_bytes(options.chunked_prefill_size), _least_budget(paging, options, chunks))


def _least_budget(paging: Paging, options: ResolvedOptions, chunks: int) -> int:
    """For chunks of long prompts. Each half of it has room for a resume point beside them."""
    return chunks * options.chunked_prefill_size * paging.token_bytes + 2 * paging.largest_point
