import logging
import time

import pytest

from baton.common.errors import UserError
from baton.common.options import Options
from baton.common.plan.cards import Hosts
from baton.deploy.cluster import workers
from baton.deploy.cluster.workers import cluster_hosts, expected_gpus

TWO_PREFILLS = Options(prefill_replicas=2, prefill_pp=2, device="cuda")  # five ranks


@pytest.mark.parametrize(
    ("given", "resources", "expected"),
    [
        (TWO_PREFILLS, {"GPU": 3, "baton_prefill": 2, "baton_decode": 1}, 5),  # a pod is still pulling its image
        (TWO_PREFILLS, {"GPU": 5, "baton_prefill": 4, "baton_decode": 1}, 5),
        (TWO_PREFILLS, {"GPU": 2, "baton_prefill": 4, "baton_decode": 2}, 2),  # cards that are meant to be shared
        (TWO_PREFILLS, {"GPU": 2}, 2),
        (TWO_PREFILLS, {}, 5),
        (Options(), {"GPU": 2, "baton_prefill": 1, "baton_decode": 1}, 2),  # the default layout shrinks to fit
        (Options(), {"CPU": 8, "baton_prefill": 1}, 0),
    ],
)
def test_a_host_that_is_late_does_not_put_ranks_on_shared_cards(given, resources, expected):
    assert expected_gpus(given, 30, resources) == expected


def test_a_host_takes_as_many_ranks_as_both_its_gpus_and_its_role_allow(monkeypatch):
    offers = [{"CPU": 0}, {"GPU": 8, "baton_prefill": 4}, {"GPU": 2, "baton_prefill": 4}, {"GPU": 8}]
    nodes = [{"Alive": True, "Resources": offer} for offer in offers] + [{"Alive": False, "Resources": {"GPU": 8}}]
    monkeypatch.setattr("ray.nodes", lambda: nodes)
    assert cluster_hosts("GPU") == Hosts((8, 2, 8), {"prefill": (4, 2, 0)})


def test_a_worker_that_reads_the_model_reports_its_log_its_silences_and_its_refusal(monkeypatch, caplog):
    def read():
        time.sleep(0.2)
        logging.getLogger("baton.checkpoints").info("Checking")
        raise UserError("It is damaged.")

    monkeypatch.setattr(workers, "_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(logging.getLogger("baton"), "handlers", [])
    with caplog.at_level("INFO", "baton"):
        *lines, result = workers._read_and_report(read)
    assert "downloaded" in lines[0].text and any(line.text.endswith(": Checking") for line in lines)
    assert str(result).endswith("It is damaged.")
