import pytest

from benchmarks.simulated import NETWORK, WEIGHTS_SECONDS, llama_cluster


def submit(cluster, count, *, gap=0.0, start=0.0, length=3000, tokens=8):
    for number in range(count):
        cluster.submit(start + number * gap, lambda at=number: [int(start) * 1000 + at + 1] * length, tokens)


@pytest.mark.parametrize("pipelines", [{"decode": 1}, {"prefill": 1, "decode": 1}])
def test_a_lone_stream_gets_a_token_for_each_read_of_the_weights(pipelines):
    cluster = llama_cluster(pipelines, 8192)
    submit(cluster, 1, length=100, tokens=11)
    cluster.run()
    (trace,) = cluster.traces
    assert (trace.last_token - trace.first_token) / 10 == pytest.approx(WEIGHTS_SECONDS, rel=0.01)
    assert trace.first_token >= WEIGHTS_SECONDS + 2 * NETWORK.message_seconds


def test_several_routers_share_the_pipelines_and_end_every_request():
    cluster = llama_cluster({"prefill": 2, "decode": 2}, 65536, routers=3)
    submit(cluster, 12, gap=0.05)
    cluster.run()
    assert [trace.outcome for trace in cluster.traces] == ["length"] * 12
    assert all(pipeline.rows for pipeline in cluster.pipelines)
    assert all(router.dispatcher.trace_log.recent for router in cluster.routers)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_pipeline_that_drains_finishes_its_requests_and_one_that_is_added_takes_the_rest(role):
    cluster = llama_cluster({"prefill": 1, "decode": 1}, 65536)
    (old,) = [pipeline for pipeline in cluster.pipelines if pipeline.role == role]
    submit(cluster, 4)
    cluster.run(until=0.01)
    new = cluster.add(role)
    cluster.drain(old)
    assert old in cluster.pipelines
    submit(cluster, 4, start=5.0)
    cluster.run()
    assert old not in cluster.pipelines
    assert old.rows == new.rows > 0
    assert [trace.attempts for trace in cluster.traces] == [1] * 8
