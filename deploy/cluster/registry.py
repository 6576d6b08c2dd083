"""What a named cluster keeps in Ray's head, so that it outlives every process of its own.

The state holds the cluster's credentials. Whoever can read it has Ray's token, and could run any code there anyway.
"""

from dataclasses import replace
from typing import Any

from ray import cloudpickle
from ray.experimental import internal_kv

from baton.common.checkpoints.tokenizer import Exported
from baton.common.errors import UserError
from baton.common.release import release
from baton.deploy.cluster.state import State, Version

_NAMESPACE = "baton"


def _pickled(value: object) -> bytes:
    return cloudpickle.dumps(value)  # type: ignore[no-any-return, no-untyped-call]


class Registry:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._saved_versions: dict[str, Version] = {}  # each is written once, since its files may be tens of MB

    def found(self, state: State) -> None:
        """Of routers that do this at the same time, one wins."""
        self._write(state, overwrite=False)

    def save(self, state: State) -> None:
        self._write(state, overwrite=True)
        for version in self._saved_versions.keys() - state.versions.keys():
            self._delete(f"version/{version}")
        self._saved_versions = dict(state.versions)

    def _write(self, state: State, *, overwrite: bool) -> None:
        for name, version in state.versions.items():
            if version is not self._saved_versions.get(name):
                self._put(f"version/{name}", version, overwrite=overwrite)
        # Pickled twice, so that another release can read which one this is without meeting its classes.
        without_versions = _pickled(replace(state, versions={}))
        self._put("state", (release(), list(state.versions), without_versions), overwrite=overwrite)

    def load(self) -> State | None:
        saved = self._get("state")
        if saved is None:
            return None
        theirs, versions, without_versions = saved
        if theirs != release():
            raise UserError(
                f"The cluster {self._cluster} runs Baton {theirs}, and this is {release()}; "
                "use that release, or another --cluster-name, or `baton stop` it first."
            )
        state: State = cloudpickle.loads(without_versions)
        state.versions = {version: self._get(f"version/{version}") for version in versions}
        if None in state.versions.values():  # a rollout has just ended, or the cluster is being stopped
            return self.load() if self._get("state") != saved else None
        self._saved_versions = dict(state.versions)
        return state

    def tokenizer(self) -> Exported | None:
        """As the first router built it, which took transformers seconds. All versions have the same."""
        exported: Exported | None = self._get("tokenizer")
        return exported

    def share_tokenizer(self, exported: Exported) -> None:
        self._put("tokenizer", exported, overwrite=False)

    def erase(self) -> bool:
        """Returns whether there was anything."""
        return bool(internal_kv._internal_kv_del(self._key(""), del_by_prefix=True, namespace=_NAMESPACE))

    def _key(self, name: str) -> bytes:
        return f"{self._cluster}/{name}".encode()

    def _put(self, name: str, value: object, *, overwrite: bool) -> None:
        self._store(name, _pickled(value), overwrite=overwrite)

    def _get(self, name: str) -> Any:
        data = self._fetch(name)
        return None if data is None else cloudpickle.loads(data)

    # Where the bytes are kept

    def _store(self, name: str, data: bytes, *, overwrite: bool) -> None:
        internal_kv._internal_kv_put(self._key(name), data, overwrite, namespace=_NAMESPACE)

    def _delete(self, name: str) -> None:
        internal_kv._internal_kv_del(self._key(name), namespace=_NAMESPACE)

    def _fetch(self, name: str) -> bytes | None:
        return internal_kv._internal_kv_get(self._key(name), namespace=_NAMESPACE)
