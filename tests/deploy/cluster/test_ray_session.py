"""What keeps Ray from contacting anybody, checked with mocks. Ray never starts."""

import asyncio
import json
import subprocess
import sys
from unittest.mock import Mock

import pytest
from ray._private import services
from ray._private.node import Node

from baton.deploy.cluster.ray_session import local_environment, own_node_lost, without_autoscaler_or_reporter

# In a process of its own, because `local_ray` changes the environment and ends every child process.
WHAT_RAY_INIT_FINDS = """
import json, os, pathlib, ray
from ray._private.node import Node
from baton.deploy.cluster.ray_session import local_ray

def init(**arguments):
    print(json.dumps({
        "address": arguments["address"],
        "bootstrap": pathlib.Path("~/ray_bootstrap_config.yaml").expanduser().read_text(),
        "starters": [Node.start_monitor.__name__, Node.start_api_server.__name__],
    }))

ray.init = init
home = os.environ["HOME"]
with local_ray(1, 0) as scratch:
    assert os.environ["HOME"] == home
assert not scratch.exists()
"""


@pytest.fixture
def start_head(monkeypatch):
    """Runs Ray's own code for starting a head, on mocks. Returns the names of the processes that it tried to start."""
    started = []
    for name in dir(services):
        if name.startswith("start_"):
            monkeypatch.setattr(services, name, lambda *_, name=name, **__: started.append(name) or ("", None))
    monkeypatch.setattr("ray.autoscaler.v2.utils.is_autoscaler_v2", lambda **_: True)

    def start_head():
        started.clear()
        node = Mock(_gcs_address=None, _gcs_client=None, all_processes={})
        node._ray_params = Mock(no_monitor=False, ray_client_server_port=None, include_dashboard=False)
        node.get_log_file_names.return_value = (None, None)
        node.start_monitor = Node.start_monitor.__get__(node)
        node.start_api_server = Node.start_api_server.__get__(node)
        Node.start_head_processes(node)
        others = {name for name, _, _ in node.method_calls if name.startswith("start_")}
        return {*started, *others}

    return start_head


def test_a_head_starts_neither_its_autoscaler_nor_its_reporter_and_ray_is_left_as_it_was(start_head, caplog):
    with without_autoscaler_or_reporter():
        assert start_head() == {"start_gcs_server"}
    assert start_head() == {"start_gcs_server", "start_monitor", "start_api_server"}
    assert not caplog.messages


def test_a_ray_that_has_renamed_a_private_method_is_warned_of(monkeypatch, caplog):
    monkeypatch.delattr(Node, "start_monitor")
    with without_autoscaler_or_reporter():
        assert not hasattr(Node, "start_monitor")
    (warning,) = caplog.messages
    assert "Node.start_monitor" in warning


def test_ray_starts_in_the_private_home_with_both_methods_replaced():
    found = json.loads(subprocess.check_output([sys.executable, "-c", WHAT_RAY_INIT_FINDS]))
    assert found == {"address": "local", "bootstrap": "{}\n", "starters": ["start_nothing"] * 2}


def test_a_ray_that_does_not_start_is_explained_in_one_sentence():
    script = WHAT_RAY_INIT_FINDS.replace(
        "    print(json", "    raise Exception('The node timed out.\\nMore')\n    print(json"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert errors.endswith("UserError: Ray did not start: The node timed out.\n")


def test_in_that_home_ray_skips_its_metadata_look_up(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib

    look_up = Mock(return_value="unknown")
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", look_up)
    monkeypatch.setattr(usage_lib, "requests", None)  # in case Ray ever looks up by another function

    def look_ups(home):
        look_up.reset_mock()
        usage_lib.get_cluster_config_to_report(f"{home}/ray_bootstrap_config.yaml")
        return look_up.call_count

    assert look_ups(tmp_path) == 1
    environment = local_environment(tmp_path)
    assert look_ups(environment["HOME"]) == 0
    assert environment["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")


def test_the_router_notices_the_death_of_its_own_ray_node_and_of_no_other(monkeypatch):
    import ray

    def nodes(**alive):
        return [{"NodeID": name, "Alive": lives} for name, lives in alive.items()]

    silence = ray.exceptions.RpcError("the head does not answer")
    listed = Mock(side_effect=[nodes(ours=True, other=False), silence, nodes(ours=False, other=True), AssertionError])
    monkeypatch.setattr(ray, "nodes", listed)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: Mock(get_node_id=lambda: "ours"))
    asyncio.run(own_node_lost(period=0))
    assert listed.call_count == 3
