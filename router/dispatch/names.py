"""A prompt's prefixes, under the names by which pipelines tell of them. See `common/scheduler/keys.py`."""

from array import array
from collections.abc import Sequence

from baton.common import messages as m
from baton.common.scheduler.keys import extend_keys, first_link, is_landmark, point_name, rows_name


class PromptNames:
    def __init__(self, tokens: Sequence[int], cache_salt: bytes, terms: m.CacheTerms) -> None:
        page = terms.page_size
        keys: list[bytes] = []
        salt = first_link(cache_salt, has_short_rope=len(tokens) <= terms.short_context)
        extend_keys(keys, tokens, page, (len(tokens) - 1) // page, salt, terms.key_overlap)
        self.terms = terms
        self.edges = range(page, page * len(keys) + 1, page)  # in tokens, of every block
        self.points = array("Q", b"".join(map(point_name, keys)) if terms.has_points else b"")  # for each edge
        self.landmarks = [edge for edge, key in zip(self.edges, keys, strict=True) if is_landmark(key)]
        self.rows = array("Q", b"".join([rows_name(keys[edge // page - 1]) for edge in self.landmarks]))  # for each
