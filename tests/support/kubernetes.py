"""A real kube-apiserver and its etcd, in a network namespace of their own that has only loopback."""

import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

TIMEOUT = 180


@dataclass
class ApiServer:
    command: list
    folder: Path
    processes: list

    def kubectl(self, *args, input=None):
        environment = {"HOME": str(self.folder)}  # so that no kubeconfig of the user's is read
        return subprocess.run([*self.command, *args], input=input, env=environment, capture_output=True, text=True)

    def must(self, *args):
        done = self.kubectl(*args)
        assert done.returncode == 0, done.stderr

    def wait_for(self, path):
        """Polls until the path is served. `kubectl wait` fails on an object that has no conditions yet."""
        deadline = time.monotonic() + TIMEOUT
        while self.kubectl("get", f"--raw={path}").returncode:
            alive = all(process.poll() is None for process in self.processes)
            assert alive and time.monotonic() < deadline, (self.folder / "servers.log").read_text()[-3000:]
            time.sleep(0.5)


@contextmanager
def running_api_server(folder, tool):
    """`tool(name)` gives the path of a program, or skips the test."""
    etcd, api_server, kubectl, nsenter = map(tool, ("etcd", "kube-apiserver", "kubectl", "nsenter"))
    key, tokens, log_path = folder / "accounts.key", folder / "tokens.csv", folder / "servers.log"
    subprocess.run([tool("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text("test-token,admin,1,system:masters\n")

    with ExitStack() as stack:
        log = stack.enter_context(log_path.open("w"))

        def spawn(*command, **streams):
            process = stack.enter_context(subprocess.Popen(command, **{"stdout": log, "stderr": log} | streams))
            stack.callback(process.kill)
            return process

        hold = f"{tool('ip')} link set lo up && echo up && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        namespace = spawn(tool("unshare"), "--map-root-user", "--net", "sh", "-c", hold, **pipes)
        if namespace.stdout.readline() != b"up\n":
            pytest.skip(f"network namespaces are not allowed here: {log_path.read_text().strip()}")
        inside = [nsenter, f"--target={namespace.pid}", "--user", "--net", "--preserve-credentials"]

        servers = [
            spawn(*inside, etcd, f"--data-dir={folder}/etcd", "--unsafe-no-fsync"),
            spawn(
                *inside,
                api_server,
                "--etcd-servers=http://127.0.0.1:2379",
                "--bind-address=127.0.0.1",
                "--advertise-address=192.0.2.1",  # it insists on one that is not loopback
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=10.96.0.0/24",
                f"--cert-dir={folder}",
                f"--token-auth-file={tokens}",
                "--service-account-issuer=https://kubernetes.invalid",
                f"--service-account-key-file={key}",
                f"--service-account-signing-key-file={key}",
                "--disable-admission-plugins=ServiceAccount",  # no controller runs here to make the default account
            ),
        ]
        flags = ["--server=https://127.0.0.1:6443", "--token=test-token", "--insecure-skip-tls-verify"]
        server = ApiServer([*inside, kubectl, *flags], folder, servers)
        server.wait_for("/readyz")
        yield server
