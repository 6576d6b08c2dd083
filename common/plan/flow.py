"""How much KV a pipeline may have on its way out, and on its way in. Both are in its memory plan."""

from baton.common.messages import Role
from baton.common.models.config import ModelConfig
from baton.common.models.dtypes import DTYPE_BYTES
from baton.common.options import ResolvedOptions

_FETCH_CHUNKS = 4  # fetches are rare; this keeps two chunks of one link in flight
_CHEAP_STAGING_BYTES = 256 << 20
_FRACTION_OF_SPARE_POOL = 0.25  # of the pool beyond one context, so that the longest request still fits
_LEAST_SENDERS, _MOST_SENDERS = 2, 8


def _window(options: ResolvedOptions) -> int:
    """The chunks that keep one prefill pipeline busy: one in each stage, one planned, and one being committed."""
    return options.prefill_pp + 2


def sending_tokens(options: ResolvedOptions, role: Role) -> int:
    """A link takes at most half, so one that is stuck leaves enough for the others."""
    chunks = 2 * _window(options) if role == "prefill" else _FETCH_CHUNKS
    return chunks * options.chunked_prefill_size


def staging_tokens(config: ModelConfig, options: ResolvedOptions, role: Role, pool_tokens: int) -> int:
    """Any number of senders can share it, and more may be added later.

    So the default keeps as many as eight busy, if that is cheap in bytes or beside the pool. Those at start always are.
    """
    chunk_tokens = options.chunked_prefill_size
    if role == "prefill":
        return _FETCH_CHUNKS * chunk_tokens
    if options.kv_staging_chunks:
        return options.kv_staging_chunks * chunk_tokens
    token_bytes = 2 * config.layers * config.kv_heads * config.head_size * DTYPE_BYTES[options.kv_cache_dtype]
    cheap_senders = _CHEAP_STAGING_BYTES // (_window(options) * chunk_tokens * token_bytes)
    spare_tokens = int((pool_tokens - options.context_length) * _FRACTION_OF_SPARE_POOL)
    affordable_senders = spare_tokens // (_window(options) * chunk_tokens)
    senders = min(max(options.prefill_replicas, cheap_senders, affordable_senders, _LEAST_SENDERS), _MOST_SENDERS)
    return senders * _window(options) * chunk_tokens
