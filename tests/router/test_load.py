"""The meter on simulated pipelines, whose costs are known."""

from functools import partial

import pytest

from baton.deploy.cluster.demand import Sample
from benchmarks import simulated

PROMPTS, LENGTH, ANSWER = 6, 1024, 20


def test_two_routers_count_their_own_requests_and_the_pipelines_work_once():
    cluster = simulated.llama_cluster({"prefill": 2, "decode": 2}, 2**16, routers=2)

    def sample():
        return Sample.of([router.meter.read() for router in cluster.routers], 1, 2)

    cluster.run(1)
    for pipeline in cluster.pipelines:
        pipeline.tick()
    cluster.run(2)
    sample()
    for number in range(PROMPTS):
        cluster.submit(2, partial(list, [number] * LENGTH), ANSWER)
    cluster.run(2.01)
    early = sample()
    assert (early.traffic.unread_prompts, early.traffic.unread_tokens) == (PROMPTS, PROMPTS * LENGTH)
    cluster.run()
    late = sample()
    assert (late.traffic.prompts, late.traffic.gaps) == ({LENGTH: PROMPTS}, PROMPTS * (ANSWER - 1))
    assert late.traffic.unread_tokens == late.traffic.streams == 0
    seconds = PROMPTS * LENGTH * simulated.TOKEN_SECONDS / simulated.STAGES["prefill"]
    assert early.usage.prompt_seconds + late.usage.prompt_seconds == pytest.approx(seconds, rel=0.05)
    assert late.usage.fastest_step == pytest.approx(simulated.WEIGHTS_SECONDS, rel=0.05)
