"""Runs the manual's `ray up` commands for real, from the launch to an answer and `ray down`.

    python -m tests.cluster.ray_up

The operator's machine, the head and the workers are namespaces with no route out, joined by sshd and rsync. The launch
file is used as it is, except that a link to this environment replaces the install. A second launch starts with no
worker, so that Ray's autoscaler must add them for Baton's stages. It takes minutes, and so is not part of `make test`.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import yaml

from baton.common.checkpoints.source import locate
from benchmarks.harness.cluster import ROOT
from tests.support import ssh
from tests.support.hosts import PATH, Network, isolated, why_not_allowed

LAUNCH_FILE = "deploy/ray/machines.yaml"
LAUNCH = yaml.safe_load((ROOT / LAUNCH_FILE).read_text())
MODEL = yaml.safe_load((ROOT / "deploy/ray/baton.yaml").read_text())["model"]
OPERATOR = "192.0.2.2"
PATIENCE = 900


def manual_commands():
    manual = (ROOT / "docs/guides/ray.md").read_text()
    (block,) = re.findall(r"(?ms)^```sh\n(ray up deploy/ray/machines.*?)^```", manual)
    return block.replace("\\\n", "").splitlines()


def copy_checkout(target):
    for name in subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name, follow_symlinks=False)
    kept = [command for command in LAUNCH["setup_commands"] if not re.search("-m venv|pip install", command)]
    setup = [f"ln -sfn {sys.prefix} ~/baton-env", *kept]
    (target / LAUNCH_FILE).write_text(yaml.safe_dump(LAUNCH | {"setup_commands": setup}))
    with (target / "deploy/ray/baton.yaml").open("a") as config:
        config.write("max-total-tokens: 8192\n")  # the hosts share one machine's memory


class Operator:
    def __init__(self, host):
        self.host = host
        self.began = time.monotonic()

    def say(self, text):
        print(f"{time.monotonic() - self.began:4.0f} s  {text}", flush=True)

    def start(self, command):
        arguments = [*self.host.enter, "bash", "--norc", "-c", f"cd ~/checkout && {command}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(arguments, env=self.host.environment, text=True, errors="replace", **pipes)

    def run(self, command, until=lambda output: True, tries=1):
        self.say(f"$ {command}")
        for _ in range(tries):
            process = self.start(command)
            output, _ = process.communicate(timeout=PATIENCE)
            if process.returncode == 0 and until(output):
                return output
            time.sleep(5)
        raise SystemExit(f"That failed:\n{output}")


def active_nodes(status):
    active = status.partition("Active:")[2].partition("Pending:")[0]
    return sum(map(int, re.findall(r"(?m)^ (\d+) ", active)))


def running(host):
    """The host's processes, other than those of its logins and terminals."""
    names = []
    for process in Path(f"/proc/{host.init.pid}/root/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            names.append((process / "comm").read_text().strip())
    assert "sshd" in names
    return [name for name in names if not re.match("bash|cat|ssh|tmux", name)]


def launch(folder, cached_model):
    network = Network(folder, OPERATOR, {}, shared=[cached_model])
    addresses = [LAUNCH["provider"]["head_ip"], *LAUNCH["provider"]["worker_ips"]]
    hosts = [network.add(address) for address in addresses]
    ssh.add_user(network.head)
    key = ssh.make_key(network.head.home / ".ssh/id_ed25519")
    (network.head.home / ".ssh/config").write_text("StrictHostKeyChecking accept-new\n")
    for host in hosts:
        ssh.add_user(host)
        ssh.start_sshd(host, key)
    for worker in hosts[1:]:  # as if downloaded. The head has no copy, and cannot get one.
        cache = worker.home / ".cache/huggingface/hub"
        cache.mkdir(parents=True)
        (cache / cached_model.name).symlink_to(cached_model)
    copy_checkout(network.head.home / "checkout")

    operator = Operator(network.head)
    follow_manual(operator, hosts, first_nodes=len(hosts))
    with (network.head.home / "checkout" / LAUNCH_FILE).open("a") as launch_file:
        launch_file.write("min_workers: 0\n")
    follow_manual(operator, hosts, first_nodes=1)  # it also meets whatever the first has left on the machines


def follow_manual(operator, hosts, first_nodes):
    up, status, serve, read_log, attach, ask, *down = manual_commands()
    operator.run(up)
    operator.run(status, until=lambda output: active_nodes(output) == first_nodes, tries=40)
    operator.run(serve.replace("baton serve", "baton serve --prefill-pp 99"))
    operator.run(read_log, until=lambda output: "more stages than the model's" in output, tries=40)
    operator.run(serve)
    operator.run(read_log, until=lambda output: "Baton is ready" in output, tries=60)
    operator.say(f"$ {attach}")
    terminal = operator.start(attach)
    answer = operator.run(ask, until=lambda output: '"choices"' in output, tries=20)
    operator.say(json.loads(answer)["choices"][0]["message"]["content"])
    state = json.loads(operator.run("baton status --json"))
    stage_hosts = {stage["host"] for pipeline in state["pipelines"] for stage in pipeline["stages"]}
    assert stage_hosts <= {worker.address for worker in hosts[1:]}, stage_hosts
    terminal.communicate("exit\n", PATIENCE)

    (hosts[0].home / "baton.log").unlink()  # so that the next launch is judged by its own lines
    for command in down:
        operator.run(command)
    deadline = time.monotonic() + 120
    while left := [process for host in hosts for process in running(host)]:
        assert time.monotonic() < deadline, f"still running: {left}"
        time.sleep(1)
    operator.say(f"Stages ran on {' and '.join(sorted(stage_hosts))}, and no process of Ray or Baton is left.")


def main():
    if missing := [name for name in ("sshd", "ssh", "rsync", "tmux", "curl") if not shutil.which(name, path=PATH)]:
        sys.exit(f"Install {', '.join(missing)} first. On Debian: apt install openssh-server rsync tmux curl")
    if reason := why_not_allowed():
        sys.exit(f"Namespaces are not allowed here: {reason}")
    cached_model = locate(MODEL).parents[1]
    folder = tempfile.mkdtemp(prefix="ray-up-")
    inside = [sys.executable, "-m", __spec__.name, folder, cached_model]
    command = isolated("bash", "--norc", "-c", '"$@"; exit', "init", *inside)
    if subprocess.run(command, cwd=ROOT, env={"PATH": PATH}, stdin=subprocess.DEVNULL, check=False).returncode:
        sys.exit(f"The hosts' homes and logs are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        launch(*map(Path, sys.argv[1:]))
    else:
        main()
