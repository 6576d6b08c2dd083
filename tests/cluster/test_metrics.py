import json
import re
from collections import Counter

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.cluster import ROOT, wait_for
from tests.router.ops.exposition import samples

NAME = r"(?:baton_|vllm:)\w+"


def scrape(cluster):
    """Once the server is idle and its pipelines have reported."""
    state = cluster.assert_clean()

    def caught_up():
        seen = samples(cluster.http.get("/metrics").text)
        committed = sum(value for key, value in seen.items() if key[0] == "baton_chunks_committed_total")
        return committed == state["chunks"]["committed"] and seen

    return wait_for(caught_up, "the metrics")


def test_metrics_count_what_requests_did(cluster):
    cluster.get("/flush_cache")
    before = scrape(cluster)
    for _ in range(2):
        cluster.complete(list(range(30, 70)), 5)
    after = scrape(cluster)
    grown = Counter({key: value - before[key] for key, value in after.items()})
    assert grown["baton_requests_total", "length"] == grown["baton_time_to_first_token_seconds_count",] == 2
    assert [grown[f"baton_{kind}_tokens_total",] for kind in ("prompt", "cached_prompt", "generated")] == [80, 32, 10]
    assert grown["baton_token_gap_seconds_count",] == 8
    assert grown["baton_computed_prompt_tokens_total", "prefill-0"] == 39 + 7
    assert grown["baton_chunks_committed_total", "decode-0"] == grown["baton_chunks_released_total", "prefill-0"] == 4
    assert grown["baton_kv_sent_bytes_total", "prefill-0"] > 0
    parts = [grown["baton_first_token_phase_seconds_sum", phase] for phase in ("queue", "prefill", "transfer")]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(grown["baton_time_to_first_token_seconds_sum",])
    blocks = cluster.pipeline("decode-0")["blocks"]
    assert all(after["baton_pool_blocks", "decode-0", state] == blocks[state] for state in ("free", "cached", "held"))
    assert (after["baton_ready",], after["vllm:num_requests_running", cluster.model]) == (1, 0)


def test_the_dashboard_and_the_alerts_name_only_series_that_exist(cluster):
    folder = ROOT / "deploy/monitoring"
    dashboard = json.loads((folder / "dashboard.json").read_text())
    [group] = yaml.safe_load((folder / "alerts.yaml").read_text())["groups"]
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [rule["expr"] for rule in group["rules"] if not rule["expr"].startswith("up{")]
    queries.append(dashboard["templating"]["list"][1]["query"])
    live = [
        each for family in text_string_to_metric_families(cluster.http.get("/metrics").text) for each in family.samples
    ]
    for query in queries:
        selectors = re.findall(rf"({NAME})(\{{.*?\}})?", query)
        assert selectors, query
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"(?:by|without) \((.*?)\)", query))))
        for name, matchers in selectors:
            wanted = dict(re.findall(r'(\w+)!?="(.*?)"', matchers))
            found = [each for each in live if each.name == name and wanted.items() <= each.labels.items()]
            assert found and grouped <= found[0].labels.keys(), query


def test_the_manual_lists_exactly_the_metrics_that_exist(cluster):
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    listed = re.findall(rf"^\| `({NAME})` \| (\w+)", manual, re.MULTILINE)
    assert set(listed) == set(re.findall(r"^# TYPE (\S+) (\w+)", cluster.http.get("/metrics").text, re.MULTILINE))


def test_requests_are_listed_with_their_timelines_and_without_their_text(cluster):
    reply = cluster.complete(["zebra crossing " * 6, "zebra"], 3, n=2)
    listing = cluster.http.get("/admin/requests?limit=1")
    assert [(row["id"], row["prompts"]) for row in listing.json()["requests"]] == [(reply["id"], 2)]
    details = [cluster.get(f"/admin/requests/{reply['id']}?index={index}") for index in range(2)]
    assert sum(detail["prompt_tokens"] for detail in details) == reply["usage"]["prompt_tokens"]
    for detail in details:
        assert (detail["outcome"], detail["completion_tokens"]) == ("length", 3)
        assert sum(detail["phases"].values()) == pytest.approx(detail["seconds"], abs=1e-5)
    assert "zebra" not in listing.text + json.dumps(details)
