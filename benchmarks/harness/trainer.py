"""The trainer's side of an update over a process group, with slime's calls in slime's order."""

import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

_TIMEOUT = timedelta(seconds=180)


def post(server: Any, path: str, **body: object) -> dict[str, Any]:
    reply: dict[str, Any] = server.http.post(path, json=body).json()
    return reply


def succeed(server: Any, path: str, **body: object) -> None:
    reply = post(server, path, **body)
    assert reply["success"], reply["message"]


class Trainer:
    """Rank 0 of a gloo group, in which the server has `ranks`."""

    def __init__(self, server: Any, ranks: int = 1, name: str = "slime-pp_0") -> None:
        self._server, self._name = server, name
        self._calls = ThreadPoolExecutor(1)  # the server answers only once the trainer has done its part
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        size = 1 + ranks
        fields = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size, "backend": "gloo"}
        joined = self._calls.submit(succeed, server, "/init_weights_update_group", group_name=name, **fields)
        store = dist.TCPStore(host, port, size, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach())
        prefixed = dist.PrefixStore(name, store)
        group, _ = _new_process_group_helper(size, 0, [], "gloo", prefixed, group_name=name, timeout=_TIMEOUT)
        _world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
        self._group = group
        joined.result()

    def send(self, bucket: Mapping[str, Tensor], weight_version: str, **overrides: object) -> dict[str, Any]:
        fields = {
            "names": list(bucket),
            "dtypes": [str(each.dtype).removeprefix("torch.") for each in bucket.values()],
            "shapes": [list(each.shape) for each in bucket.values()],
            "group_name": self._name,
            "flush_cache": False,
            "weight_version": weight_version,
        }
        reply = self._calls.submit(post, self._server, "/update_weights_from_distributed", **fields | overrides)
        for work in [dist.broadcast(each, 0, group=self._group, async_op=True) for each in bucket.values()]:
            work.wait()
        return reply.result()

    def update(self, tensors: Mapping[str, Tensor], weight_version: str, buckets: int = 3) -> None:
        names = list(tensors)
        succeed(self._server, "/pause_generation")
        self._server.get("/flush_cache")
        for first in range(buckets):
            reply = self.send({name: tensors[name] for name in names[first::buckets]}, weight_version)
            assert reply["success"], reply["message"]
        succeed(self._server, "/continue_generation")

    def close(self) -> None:
        succeed(self._server, "/destroy_weights_update_group", group_name=self._name)
        dist.destroy_process_group(self._group)
        self._calls.shutdown()
