"""A pipeline's runners in one process, driven by hand. The ranks of a stage run on threads, over real gloo."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from baton.common.checkpoints.pinned import pin_checkpoint
from baton.common.messages import Extent, Layout, Open, Sampling, Shard, Work
from baton.common.options import Options
from baton.common.plan.memory import plan_pipeline
from baton.common.plan.resolve import resolve
from baton.common.retention import Keeps
from baton.common.stage.load import load_model
from baton.common.transfer.groups import Rendezvous, join_group
from baton.common.transfer.routes import routes
from baton.decode.sampling.sampler import TokenSampler
from baton.kernels.cpu.kernels import available
from benchmarks.harness.checkpoints import Expected

NATIVE = pytest.param("native", marks=pytest.mark.skipif(not available(), reason="the native kernels are not built"))
CPU_KERNELS = ["reference", NATIVE]
GREEDY = Sampling(max_tokens=1 << 20, temperature=0, logprobs=2)


def on_ranks(call, size):
    """`call(rank)` on all ranks at once."""
    if size == 1:
        return [call(0)]
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(call, range(size)))


@contextmanager
def new_store():
    with open(os.memfd_create("weights"), "rb") as file:
        yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


class LocalPipeline:
    def __init__(self, folder, role="decode", pp=1, tp=1, threads=1, draft=None, **flags):
        mtp = flags.get("speculative_algorithm") == "mtp"
        quantization = flags.get("quantization")
        checkpoint = pin_checkpoint(str(folder), draft=draft and str(draft), mtp=mtp, quantization=quantization)
        self.config = checkpoint.config
        flags = {"kv_cache_dtype": "float32", "max_total_tokens": 4096, f"{role}_pp": pp, f"{role}_tp": tp} | flags
        flags.setdefault("speculative_algorithm", "auto" if draft else "none")
        self.options = resolve(Options(**flags), self.config, gpus=0)
        self.plan = plan_pipeline(self.config, self.options, role, 1 << 40)
        self.tp = tp
        self._meetings = [Rendezvous("127.0.0.1") for _ in range(pp)] if tp > 1 else []
        sampler = partial(TokenSampler, checkpoint.files, self.config.vocab_size)

        def load(stage, rank):
            group = None
            if tp > 1:
                group = join_group(self._meetings[stage].address, rank, tp, host="127.0.0.1", device="cpu", timeout=60)
            arguments = checkpoint, self.options, self.plan, stage * tp + rank
            return load_model(*arguments, threads=threads, sampler=sampler, group=group, store=store)

        with new_store() as store:
            self.stages = [on_ranks(partial(load, stage), tp) for stage in range(pp)]
        self.runners = [runner for ranks in self.stages for runner in ranks]
        for runner in self.runners:
            runner.pages.memory.fill_(255)  # NaN in every type
        self._free = random.Random(0).sample(range(self.plan.pages), self.plan.pages)
        self._blocks = {}

    def blocks(self, request, tokens):
        """Of each group. They are scattered over the pool, and the same on every call."""
        paging, extents = self.plan.paging, []
        for index, group in enumerate(paging.groups):
            count = group.pages * (1 if group.keeps is Keeps.SNAPSHOT else paging.blocks_for(tokens))
            held = self._blocks.setdefault((request, index), [])
            held += [self._free.pop() for _ in range(count - len(held))]
            extents.append(Extent(index, 0, tokens, held[:count]))
        return tuple(extents)

    @property
    def layout(self):
        shards = [Shard(str(index), "", each.layers, each.queries) for index, each in enumerate(self.plan.shards)]
        return Layout("", 1, self.tp, tuple(shards))

    def work(self, request, start, tokens, **fields):
        return Work(request, start, list(tokens), self.blocks(request, start + len(tokens)), **fields)

    def begin(self, request, prompt, sampling=GREEDY):
        for runner in self.runners:
            runner.begin(Open(request, 0, list(prompt), len(prompt), sampling, 0), lambda: None)

    def step(self, works):
        hidden = [None] * self.tp
        for runner in self.runners:
            runner.extend_tables(works)
        for ranks in self.stages:
            results = on_ranks(
                lambda rank, ranks=ranks, hidden=hidden: ranks[rank].forward(works, hidden[rank]), self.tp
            )
            hidden = [result.hidden for result in results]
        return results[0]

    def read(self, request, prompt, chunk=64, top=0):
        """Store the KV of all but the last token, and return the logprobs of all but the first."""
        scores = []
        for start in range(0, len(prompt) - 1, chunk):
            targets = tuple(prompt[start + 1 : start + 1 + chunk])
            work = self.work(request, start, prompt[start : start + len(targets)], targets=targets, top_logprobs=top)
            scores += self.step([work]).prompt_logprobs[0]
        return scores

    def decode(self, request, prompt, count):
        """Greedy samples after a prompt whose KV is stored."""
        self.begin(request, prompt)
        samples, token = [], prompt[-1]
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            samples += self.step([self.work(request, position, [token], sample=True)]).samples()
            token = samples[-1].token
        return samples

    def greedy(self, prompt, count, chunk=64, request=0):
        scores = self.read(request, prompt, chunk)
        return outcome(self.decode(request, prompt, count), scores)

    def send(self, to, request, tokens):
        """Give another pipeline the KV of a request's first tokens, cut by layers and heads."""
        for index, sender in enumerate(self.runners):
            for receiver, overlap in routes(self.layout, index, to.layout):
                kv = sender.read_kv(self.blocks(request, tokens), overlap)
                to.runners[int(receiver.name)].write_kv(to.blocks(request, tokens), overlap, kv)


def outcome(samples, scores):
    values = [sample.logprob.value for sample in samples]
    return Expected([sample.token for sample in samples], values, [score.value for score in scores])


def assert_close(actual, expected, tolerance=1e-3):
    assert actual.tokens == expected.tokens
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=tolerance)
    assert actual.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=tolerance)
