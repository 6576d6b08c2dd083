"""A registry whose head is a dict."""

from types import SimpleNamespace as Fake

import pytest

from baton.common.errors import UserError
from baton.common.release import release
from baton.deploy.cluster import registry


def test_a_router_with_the_same_version_but_other_source_cannot_join(state, monkeypatch):
    kept = {}
    head = Fake(
        _internal_kv_put=lambda key, value, *_, **__: kept.setdefault(key, value),
        _internal_kv_get=lambda key, **_: kept.get(key),
    )
    monkeypatch.setattr(registry, "internal_kv", head)
    registry.Registry("prod").found(state)
    assert registry.Registry("prod").load().serving == state.serving

    other = release().partition("+")[0] + "+000000000000"
    monkeypatch.setattr(registry, "release", lambda: other)
    with pytest.raises(UserError) as refusal:
        registry.Registry("prod").load()
    assert f"The cluster prod runs Baton {release()}, and this is {other};" in str(refusal.value)
