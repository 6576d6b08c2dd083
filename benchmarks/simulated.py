"""The cluster that the simulated benchmarks run on: `deploy/sizing/`, with a cost model of Llama-8B."""

from baton.common import messages as m
from baton.common.retention import Group, Paging
from baton.common.scheduler.limits import Limits, TierLimits
from baton.deploy.sizing.simulation import Simulation
from baton.deploy.sizing.specs import Network, PipelineSpec, StageSpec

# Llama-8B in 16 bits, on cards that sustain 400 TFLOP/s and 2.5 TB/s, linked at 25 GB/s. Steps have no launch overhead.
WEIGHTS_SECONDS = 16e9 / 2.5e12
TOKEN_SECONDS = 16e9 / 400e12
KNEE = 26_000  # the context at which a token's attention costs as much as its linear layers
KV_BYTES = 131_072
CONTEXT_SECONDS = KV_BYTES / 2.5e12
NETWORK = Network(message_seconds=0.0003, bytes_per_second=25e9)

STAGES = {"prefill": 2, "decode": 1}
SENDING_CHUNKS = {"prefill": 8, "decode": 4}
STAGING_CHUNKS = {"prefill": 4, "decode": 32}  # the defaults of a server with eight or more prefill pipelines
LAYERS = 2
PAGE, CHUNK = 16, 2048


def step_seconds(step: m.Step) -> float:
    """For the whole model: the longer of its arithmetic and its reads."""
    if not step.works:
        return 0.0
    arithmetic = sum(len(work.tokens) * (1 + (work.start + len(work.tokens) / 2) / KNEE) for work in step.works)
    context = sum(work.start for work in step.works)
    return max(arithmetic * TOKEN_SECONDS, WEIGHTS_SECONDS + context * CONTEXT_SECONDS)


def llama_pipeline(role: m.Role, pool_tokens: int, running: int, host_tokens: int = 0) -> PipelineSpec:
    host_tier = TierLimits("host", 4 * CHUNK * KV_BYTES, 4 * CHUNK * KV_BYTES, host_tokens // PAGE)
    count = STAGES[role]
    each = LAYERS // count
    stages = [StageSpec((at * each, (at + 1) * each), lambda step: step_seconds(step) / count) for at in range(count)]
    limits = Limits(
        pages=pool_tokens // PAGE,
        paging=Paging(PAGE, (Group(nbytes=KV_BYTES),)),
        chunk_tokens=CHUNK,
        max_running=running,
        sending_bytes=SENDING_CHUNKS[role] * CHUNK * KV_BYTES,
        staging_bytes=STAGING_CHUNKS[role] * CHUNK * KV_BYTES,
        transfer_timeout=1e9,
        attention_knee=KNEE,
        tiers=(host_tier,) if host_tokens else (),
        token_seconds=TOKEN_SECONDS / count,
    )
    return PipelineSpec(tuple(stages), limits)


def llama_cluster(
    pipelines: dict[m.Role, int], pool_tokens: int, running: int = 256, host_tokens: int = 0, **settings
) -> Simulation:
    """`settings` are those of `Simulation`."""
    specs = {role: llama_pipeline(role, pool_tokens, running, host_tokens) for role in pipelines}
    cluster = Simulation(specs, NETWORK, **settings)
    for role, count in pipelines.items():
        for _ in range(count):
            cluster.add(role)
    return cluster
