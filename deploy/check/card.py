"""What `baton check` does on one device. It uses the loader, runner, groups and mailboxes that a stage does."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from baton.common import messages as m
from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.common.stage.load import load_model
from baton.common.stage.runner import Runner
from baton.common.transfer.credentials import Credentials
from baton.common.transfer.groups import Rendezvous, TensorGroup, join_group
from baton.common.transfer.nccl import configure_nccl
from baton.common.transfer.routes import Overlap
from baton.common.transfer.torch_mailbox import TorchMailbox
from baton.common.transfer.zmq_mailbox import ZmqMailbox
from baton.decode.sampling.sampler import TokenSampler

HOST = "127.0.0.1"
LINK_SECONDS = 60.0
LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 2, 256, 512, 16, 8, 128, 1027
PROMPT = [(7 + 31 * position**2) % VOCABULARY for position in range(101)]
SENT_TOKENS = 80  # of the prompt, in the KV transfer
PAGE = 16
CONTEXT = 8 * PAGE
BLOCKS = (m.Extent(0, 0, CONTEXT, list(range(CONTEXT // PAGE))),)
ALL_KV = (m.Extent(0, 0, SENT_TOKENS, list(range(SENT_TOKENS // PAGE))),), Overlap((0, LAYERS), (0, HEADS))
SHARE_BYTES = 4 << 30
REPEATS = 4
SMALL_REPEATS = 200


class Card:
    def __init__(self, name: str, device: str, folder: Path, secret: str) -> None:
        configure_nccl(HOST, LINK_SECONDS)
        self._name, self._folder, self._secret = name, folder, secret
        self._cuda = device == "cuda"
        self._device = torch.device("cuda", 0) if self._cuda else torch.device("cpu")
        self._bulk_bytes = 256 << 20 if self._cuda else 8 << 20  # of a timed tensor
        self._received: SimpleQueue[tuple[m.StageMessage, Tensor | None]] = SimpleQueue()
        self._group: TensorGroup | None = None

    def describe(self) -> str:
        name = f"CPU, torch {torch.__version__}"
        if self._cuda:
            torch.cuda.init()  # type: ignore[no-untyped-call]
            card = torch.cuda.get_device_properties(self._device)
            name = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, torch {torch.__version__}"
        source, target = self._bulk(), self._bulk()
        return f"{name}, memory at {2 * self._bandwidth(partial(target.copy_, source)) / 1e9:.1f} GB/s"

    def write_model(self) -> None:
        """A Llama with random weights."""
        shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}
        queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
        layer = {
            "input_layernorm": (HIDDEN,),
            "self_attn.q_proj": (queries, HIDDEN),
            "self_attn.k_proj": (keys, HIDDEN),
            "self_attn.v_proj": (keys, HIDDEN),
            "self_attn.o_proj": (HIDDEN, queries),
            "post_attention_layernorm": (HIDDEN,),
            "mlp.gate_proj": (INNER, HIDDEN),
            "mlp.up_proj": (INNER, HIDDEN),
            "mlp.down_proj": (HIDDEN, INNER),
        }
        shapes |= {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
        torch.manual_seed(0)
        save_file(
            {f"{name}.weight": _weight(shape) for name, shape in shapes.items()}, self._folder / "model.safetensors"
        )
        config = {
            "model_type": "llama",
            "torch_dtype": "bfloat16",
            "num_hidden_layers": LAYERS,
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": CONTEXT,
        }
        (self._folder / "config.json").write_text(json.dumps(config))

    def score(self, chunks: list[int], flags: dict[str, Any]) -> list[list[float]]:
        """The prompt's logprobs, once for each chunk size. If one of those is 1, all its steps replay graphs."""
        runner = self._load(flags)
        if 1 in chunks:
            runner.warm_up()
        return [_score(runner, 0, len(PROMPT) - 1, chunk) for chunk in chunks]

    def _load(self, flags: dict[str, Any]) -> Runner:
        checkpoint = pin_checkpoint(str(self._folder))
        settings: dict[str, Any] = {
            "device": self._device.type,
            "kernels": "triton" if self._cuda else "auto",
            "prefill_replicas": 0,
            "page_size": PAGE,
            "max_total_tokens": CONTEXT,
            "max_running_requests": 2,
        }
        given = Options(**settings | flags)
        options = resolve(given, checkpoint.config, gpus=given.decode_tp)
        plan = plan_pipeline(checkpoint.config, options, "decode", SHARE_BYTES)
        group = self._group if options.decode_tp > 1 else None
        sampler = partial(TokenSampler, {}, VOCABULARY)
        return load_model(
            checkpoint, options, plan, group.rank if group else 0, threads=1, sampler=sampler, group=group
        )

    # Tensor parallelism

    def host_ranks(self) -> str:
        self._rendezvous = Rendezvous(HOST)
        return self._rendezvous.address

    def join_ranks(self, address: str, rank: int, size: int) -> float:
        """Returns the bytes that the group sums in a second."""
        self._group = join_group(address, rank, size, host=HOST, device=self._device, timeout=LINK_SECONDS)
        return self._bandwidth(partial(self._group.sum, self._bulk()))

    def time_small_sums(self) -> float:
        """Seconds for each, when they follow one another as in a step."""
        assert self._group
        row = torch.zeros(HIDDEN, dtype=torch.bfloat16, device=self._device)
        began = self._now()
        for _ in range(SMALL_REPEATS):
            self._group.sum(row)
        return (self._now() - began) / SMALL_REPEATS

    # Links

    def open_mailbox(self, window_bytes: int = 0) -> m.Shard:
        self._mailbox = TorchMailbox(
            partial(ZmqMailbox, host=HOST, credentials=Credentials(self._secret), pinned=self._cuda),
            lambda message, payload: self._received.put((message, payload)),
            name=self._name,
            host=HOST,
            device=self._device,
            timeout=LINK_SECONDS,
            window_bytes=window_bytes,
        )
        return m.Shard(self._name, self._mailbox.address, layers=(0, LAYERS), heads=(0, HEADS))

    def open_link(self, to: m.Shard, transport: str) -> None:
        if transport == "zmq":
            self._mailbox.give_up_link(to)
            return
        result = None
        while result is None:
            result = self._mailbox.try_link(to, seconds=1)
        if result.error:
            raise ConnectionError(f"the link to {to.name} failed its test: {result.error}")

    def close_links(self) -> None:
        self._mailbox.keep_links([])

    def ping(self, to: m.Shard) -> float:
        """The seconds that a message takes to a card that runs `echo`, and back."""
        seconds = []
        for number in range(SMALL_REPEATS):
            began = time.perf_counter()
            self._mailbox.send(to, m.Prepared(number, 0))
            self._received.get(timeout=LINK_SECONDS)
            seconds.append(time.perf_counter() - began)
        return median(seconds)

    def echo(self, to: m.Shard) -> None:
        for _ in range(SMALL_REPEATS):
            self._mailbox.send(to, *self._received.get(timeout=LINK_SECONDS))

    def send_bulk(self, to: m.Shard) -> None:
        bulk = self._bulk()
        for number in range(1 + REPEATS):
            self._mailbox.send(to, m.Prepared(number, 0), bulk)

    def receive_bulk(self) -> float:
        """Bytes a second."""
        return self._bandwidth(partial(self._received.get, timeout=LINK_SECONDS))

    def send_kv(self, to: m.Shard, transport: str) -> int:
        """Compute the start of the prompt, and send its KV. Returns the checksum."""
        runner = self._load({"kv_transport": transport})
        _score(runner, 0, SENT_TOKENS, SENT_TOKENS)
        kv = runner.read_kv(*ALL_KV)
        self._mailbox.send(to, m.Prepared(0, 0), kv)
        return runner.checksum(kv)

    def receive_kv(self, transport: str) -> tuple[int, list[float]]:
        """The checksum of what arrived, and the logprobs of the rest of the prompt on top of it."""
        runner = self._load({"kv_transport": transport})
        _, kv = self._received.get(timeout=LINK_SECONDS)
        assert kv is not None
        checksum = runner.checksum(kv)
        runner.write_kv(*ALL_KV, kv)
        return checksum, _score(runner, SENT_TOKENS, len(PROMPT) - 1, len(PROMPT))

    def _bulk(self) -> Tensor:
        return torch.zeros(self._bulk_bytes // 2, dtype=torch.bfloat16, device=self._device)

    def _bandwidth(self, move_bulk: Callable[[], object]) -> float:
        """Bytes a second. The first call, which may have to connect, is not timed."""
        move_bulk()
        began = self._now()
        for _ in range(REPEATS):
            move_bulk()
        return REPEATS * self._bulk_bytes / (self._now() - began)

    def _now(self) -> float:
        if self._cuda:
            torch.cuda.current_stream(self._device).synchronize()
        return time.perf_counter()


def _weight(shape: tuple[int, ...]) -> Tensor:
    weight = torch.rand(shape) + 0.5 if len(shape) == 1 else torch.randn(shape) * shape[1] ** -0.5
    return weight.bfloat16()


def _score(runner: Runner, start: int, end: int, chunk: int) -> list[float]:
    """The logprob of the token after each position from `start` to `end`. Only the first rank of a stage gets them."""
    logprobs: list[float] = []
    for first in range(start, end, chunk):
        last = min(first + chunk, end)
        works = [m.Work(0, first, PROMPT[first:last], BLOCKS, targets=tuple(PROMPT[first + 1 : last + 1]))]
        runner.extend_tables(works)
        logprobs += [each.value for scored in runner.forward(works, None).prompt_logprobs for each in scored]
    runner.end(0)
    return logprobs
