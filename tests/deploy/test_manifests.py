"""The Ray launch files and the Kubernetes manifests, checked as far as that goes without machines or pods."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from baton.common.checkpoints.config import read_config
from baton.common.plan.cards import Cards
from baton.common.plan.search import plan_on_cards
from baton.deploy.command.cli import parse_serve_args
from baton.deploy.config import Config
from baton.deploy.fitting import fit
from baton.deploy.merging import ENVIRONMENT
from tests.support.kubernetes import running_api_server
from tests.support.shapes import write_shape

ROOT = Path(__file__).parents[2]
KUBERNETES = ROOT / "deploy/kubernetes"
TOOLS = os.pathsep.join([f"{sys.prefix}/kubernetes/bin", os.environ["PATH"], "/usr/sbin"])
LAUNCH_FILES = sorted(path for path in ROOT.glob("deploy/ray/*.yaml") if path.name != "baton.yaml")
launch_files = pytest.mark.parametrize("path", LAUNCH_FILES, ids=lambda path: path.name)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


def tool(name):
    return shutil.which(name, path=TOOLS) or pytest.skip(f"{name} is not installed; .ci/run installs it")


def serve_configs(text, folders):
    """Parses each `baton serve` in the text, with the folders of its host mapped to ours."""
    commands = re.findall(r"(?m)baton serve (.*?)(?: 2>&1|'|$)", text.replace("\\\n", ""))
    for theirs, ours in folders.items():
        commands = [command.replace(theirs, str(ours)) for command in commands]
    return [parse_serve_args(shlex.split(command)) for command in commands]


def parse_ray_start(ray_start_args):
    from ray.scripts.scripts import start

    return start.make_context("start", list(ray_start_args)).params  # parses, and starts nothing


def run_with_mock_ray(command, home):
    """Runs a start command with a `ray` that only reports what it was given."""
    mock = home / "bin/ray"
    mock.parent.mkdir(exist_ok=True)
    mock.write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "print(json.dumps([sys.argv[1:], dict(os.environ), os.listdir(os.environ['HOME'])]))"
    )
    mock.chmod(0o755)
    (mock.parent / "cat").unlink(missing_ok=True)
    (mock.parent / "cat").symlink_to(shutil.which("cat"))
    environment = {"HOME": str(home), "PATH": str(mock.parent), "RAY_HEAD_IP": "192.0.2.10"}
    output = subprocess.check_output([shutil.which("bash"), "--norc", "-ec", command], env=environment)
    (verb, *args), environment, files = json.loads(output)
    assert verb == "start"
    return parse_ray_start(args), environment, files


def assert_reports_nothing(environment):
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert environment["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")


@launch_files
def test_a_launch_file_passes_rays_schema(path):
    from jsonschema import ValidationError
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load(path.read_text()))
    validate_config(config)
    with pytest.raises(ValidationError):
        validate_config(config | {"setup_comands": []})


@launch_files
def test_a_launch_files_serve_command_parses(path):
    (config,) = serve_configs(path.read_text(), {"~/baton/": f"{ROOT}/"})
    assert (config.ray_address, config.host, config.cluster_name) == ("auto", "127.0.0.1", "baton")


@launch_files
def test_a_head_starts_without_metadata_look_ups_or_reports(path, tmp_path):
    (command,) = yaml.safe_load(path.read_text())["head_start_ray_commands"]
    params, environment, files = run_with_mock_ray(command, tmp_path)
    assert params["head"]
    assert "ray_bootstrap_config.yaml" in files
    assert_reports_nothing(environment)

    written_by_ray_up = tmp_path / "ray_bootstrap_config.yaml"
    written_by_ray_up.write_text("cluster_name: baton")
    run_with_mock_ray(command, tmp_path)
    assert written_by_ray_up.read_text() == "cluster_name: baton"


@launch_files
def test_a_worker_joins_the_head(path, tmp_path):
    (command,) = yaml.safe_load(path.read_text())["worker_start_ray_commands"]
    params, _, _ = run_with_mock_ray(command, tmp_path)
    assert (params["address"], json.loads(params["resources"])) == ("192.0.2.10:6379", {})


def test_a_file_on_a_machine_gives_it_a_role(tmp_path):
    (command,) = yaml.safe_load((ROOT / "deploy/ray/machines.yaml").read_text())["worker_start_ray_commands"]
    (tmp_path / "baton-resources.json").write_text('{"baton_prefill": 2}\n')
    assert json.loads(run_with_mock_ray(command, tmp_path)[0]["resources"]) == {"baton_prefill": 2}


def test_own_machines_get_the_autoscaler_that_starts_them_all(tmp_path):
    (command,) = yaml.safe_load((ROOT / "deploy/ray/machines.yaml").read_text())["head_start_ray_commands"]
    _, environment, _ = run_with_mock_ray(f"export RAY_enable_autoscaler_v2=1; {command}", tmp_path)  # as `ray up` does
    assert environment["RAY_enable_autoscaler_v2"] == "0"


def test_the_clouds_commands_give_every_node_an_image_that_the_head_need_not_look_up(tmp_path):
    copy = tmp_path / "deploy/ray/aws.yaml"
    copy.parent.mkdir(parents=True)
    shutil.copy(ROOT / "deploy/ray/aws.yaml", copy)
    commands = re.findall(r"(?m)^#   ((?:image=|id=|sed ).*)", copy.read_text())
    subprocess.run(
        ["bash", "--norc", "-euc", "\n".join(["aws() { echo ami-0123; }", *commands])], cwd=tmp_path, check=True
    )
    nodes = yaml.safe_load(copy.read_text())["available_node_types"].values()
    assert [node["node_config"]["ImageId"] for node in nodes] == ["ami-0123"] * 3


def ranks(config):
    return {f"baton_{r}": config.replicas(r) * config.pp(r) * config.tp(r) for r in ("prefill", "decode")}


def test_the_cloud_starts_a_gpu_for_every_rank():
    path = ROOT / "deploy/ray/aws.yaml"
    (config,) = serve_configs(path.read_text(), {"~/baton/": f"{ROOT}/"})
    offered = Counter()
    for node in yaml.safe_load(path.read_text())["available_node_types"].values():
        offered.update({name: count * node.get("min_workers", 0) for name, count in node["resources"].items()})
    assert offered >= Counter(ranks(config) | {"GPU": sum(ranks(config).values())})


def test_the_images_command_parses_and_runs_as_the_manifests_user():
    dockerfile = (KUBERNETES / "Dockerfile").read_text()
    steps = dict(re.findall(r"(?m)^(ENTRYPOINT|CMD|USER) (.*)", dockerfile))
    (config,) = serve_configs(shlex.join(json.loads(steps["ENTRYPOINT"]) + json.loads(steps["CMD"])), {})
    assert f"EXPOSE {config.port}" in dockerfile
    assert {steps["USER"]} == set(re.findall(r"runAsUser: (\d+)", (KUBERNETES / "base/router.yaml").read_text()))


@pytest.fixture(scope="module", params=["base", "gpu", "mixture", "autoscaling"])
def manifests(request):
    built = subprocess.check_output([tool("kubectl"), "kustomize", KUBERNETES / request.param])
    return list(yaml.safe_load_all(built))


def spec_of(manifests, kind):
    (spec,) = [manifest["spec"] for manifest in manifests if manifest["kind"] == kind]
    return spec


def ray_groups(manifests):
    cluster = spec_of(manifests, "RayCluster")
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def mounted_files(manifests, pod):
    """The files that config maps put in the pod's container, by path."""
    maps = {m["metadata"]["name"]: m["data"] for m in manifests if m["kind"] == "ConfigMap"}
    volumes = {v["name"]: maps[v["configMap"]["name"]] for v in pod["volumes"] if "configMap" in v}
    return {
        mount["mountPath"] + ("" if "subPath" in mount else f"/{key}"): text
        for mount in pod["containers"][0]["volumeMounts"]
        for key, text in volumes.get(mount["name"], {}).items()
        if mount.get("subPath", key) == key
    }


@pytest.fixture
def router_config(manifests, tmp_path):
    pod = spec_of(manifests, "Deployment")["template"]["spec"]
    ((path, text),) = mounted_files(manifests, pod).items()
    (tmp_path / "config.yaml").write_text(text)
    (config,) = serve_configs(pod["containers"][0]["args"][0], {path: tmp_path / "config.yaml"})
    return config


def test_the_routers_command_agrees_with_its_pod(manifests, router_config):
    deployment = spec_of(manifests, "Deployment")
    pod = deployment["template"]["spec"]
    (container,) = pod["containers"]
    assert (router_config.host, router_config.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert {*ENVIRONMENT.values(), "RAY_AUTH_TOKEN"} <= {e["name"] for e in container["env"] if "valueFrom" in e}
    (script,) = container["args"]
    subprocess.run(["bash", "-nc", script], check=True)
    node = parse_ray_start(shlex.split(re.search(r"ray start (.*)", script)[1]))
    assert (node["address"], node["num_cpus"], node["num_gpus"]) == (router_config.ray_address, 0, 0)


def test_routers_leave_one_at_a_time_and_each_has_time_to_drain(manifests, router_config):
    deployment = spec_of(manifests, "Deployment")
    assert router_config.cluster_name
    assert (deployment["replicas"], deployment["strategy"]["rollingUpdate"]["maxUnavailable"]) == (2, 0)
    pod = deployment["template"]["spec"]
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert int(pause) + router_config.shutdown_timeout < pod["terminationGracePeriodSeconds"]


def test_the_budget_covers_the_routers_and_blocks_no_drain(manifests):
    budget = spec_of(manifests, "PodDisruptionBudget")
    owners = [spec_of(manifests, "Deployment"), *ray_groups(manifests)]
    covered = [budget["selector"]["matchLabels"].items() <= o["template"]["metadata"]["labels"].items() for o in owners]
    assert (covered, budget["maxUnavailable"]) == ([True, False, False, False], 1)


def test_every_pod_asks_for_the_disk_that_it_writes_to(manifests):
    for owner in (spec_of(manifests, "Deployment"), *ray_groups(manifests)):
        assert "ephemeral-storage" in owner["template"]["spec"]["containers"][0]["resources"]["requests"]


def test_the_workers_have_room_for_every_rank(manifests, router_config):
    offered = Counter()
    for group in ray_groups(manifests)[1:]:
        # KubeRay pastes these into a shell command.
        args = shlex.split(" ".join(f"--{name}={value}" for name, value in group["rayStartParams"].items()))
        ((role, slots),) = json.loads(parse_ray_start(args)["resources"]).items()
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert int(limits["cpu"]) >= slots
        assert slots % router_config.tp(role.removeprefix("baton_")) == 0, "a pod holds whole stages"
        assert int(limits.get("nvidia.com/gpu", 0)) == (slots if router_config.device == "cuda" else 0)
        offered[role] += slots * group.get("replicas", group["minReplicas"])
        if router_config.autoscales:
            name = role.removeprefix("baton_")
            _, most = router_config.replica_bounds(name)
            assert slots * group["maxReplicas"] > most * router_config.pp(name) * router_config.tp(name)
    assert offered >= Counter(ranks(router_config))
    assert spec_of(manifests, "RayCluster").get("enableInTreeAutoscaling", False) == router_config.autoscales


def test_the_mixtures_layout_is_the_one_that_its_hosts_would_get_and_holds_the_context(tmp_path):
    model = read_config(write_shape(tmp_path, "deepseek-v3-fp8"))
    config, cards = (
        parse_serve_args(["--config", str(KUBERNETES / "mixture/baton.yaml")]),
        Cards.alike(32, 141 << 30, 8),
    )
    options = fit(config, model, cards).options
    assert options == fit(Config(enable_expert_parallel=True), model, cards).options
    assert min(plan.tokens for plan in plan_on_cards(model, options, cards)) >= model.context_length


def test_the_head_pod_starts_without_metadata_look_ups_or_reports(manifests):
    head = ray_groups(manifests)[0]
    parse_ray_start(f"--{name}={value}" for name, value in head["rayStartParams"].items())
    assert spec_of(manifests, "RayCluster")["rayVersion"] == version("ray")
    pod = head["template"]["spec"]
    environment = {variable["name"]: variable["value"] for variable in pod["containers"][0]["env"]}
    assert mounted_files(manifests, pod)[environment["HOME"] + "/ray_bootstrap_config.yaml"] == "{}"
    assert_reports_nothing(environment)


def test_every_pod_is_behind_the_network_policy(manifests):
    (policy,) = [m["spec"] for m in manifests if m["metadata"]["name"] == "baton-internal"]
    for owner in (spec_of(manifests, "Deployment"), *ray_groups(manifests)):
        assert policy["podSelector"]["matchLabels"].items() <= owner["template"]["metadata"]["labels"].items()


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    crd = ROOT.parent / "shared/data/kuberay_raycluster_crd.yaml"
    if not crd.exists():
        pytest.skip(f"KubeRay's RayCluster CRD is not at {crd}")
    with running_api_server(tmp_path_factory.mktemp("kubernetes"), tool) as server:
        server.must("create", "-f", crd)
        server.must("create", "-f", KUBERNETES / "base/namespace.yaml")
        server.wait_for("/apis/ray.io/v1/rayclusters")
        yield server


def pod_of(group, name):
    """The API server checks a RayCluster's templates only against the schema, so they are tried as pods too."""
    metadata = group["template"]["metadata"] | {"name": name, "namespace": "baton"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": group["template"]["spec"]}


def test_the_manifests_pass_a_server_side_dry_run(api_server, manifests):
    def dry_run(text):
        flags = ("--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors")
        return api_server.kubectl("apply", *flags, "-f", "-", input=text)

    pods = [pod_of(group, f"ray-{index}") for index, group in enumerate(ray_groups(manifests))]
    text = yaml.safe_dump_all(manifests + pods)
    done = dry_run(text)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("(server dry run)") == len(manifests + pods)

    spoilt = dry_run(text.replace("authOptions:", "authOptoins:").replace("runAsNonRoot: true", "runAsNonRoot: false"))
    assert spoilt.returncode != 0
    assert "authOptoins" in spoilt.stderr
    assert "violates PodSecurity" in spoilt.stderr
