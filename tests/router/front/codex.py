"""Has Codex finish a tool loop, wait out a long prefill and recover from a full context, against Baton's HTTP front.

    python -m tests.router.front.codex PATH_TO_CODEX [--model HuggingFaceTB/SmolLM2-135M-Instruct]

The model's output is scripted. With --model, Codex asks a real server one question instead; its weights must be
downloaded already. Everything runs in a network namespace that has loopback only, with Codex's telemetry and update
checks off. Needs `unshare` and `ip`, and Codex from the package `@openai/codex`.
"""

import argparse
import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from baton.router.front import reply
from benchmarks.harness.checkpoints import write_checkpoint
from benchmarks.harness.cluster import Server
from tests.router.front.fake import make_service, serving
from tests.router.front.families import FAMILIES, use_template

CONFIG = """\
model = "{model}"
model_provider = "baton"
model_context_window = {context}
approval_policy = "never"
sandbox_mode = "workspace-write"
check_for_update_on_startup = false

[model_providers.baton]
name = "Baton"
base_url = "{url}/v1"
wire_api = "responses"
stream_idle_timeout_ms = {idle_ms}
stream_max_retries = 0
request_max_retries = 0

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
exporter = "none"
metrics_exporter = "none"
"""
KNOWN_MODEL = "gpt-5.5"  # under a name that it knows, Codex offers a custom tool and tool_search
CONTEXT = 200_000
PREFILL_SECONDS = 35
IDLE_SECONDS = 15
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABAQAAAAA3bvkkAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="  # a PNG
FAMILY = FAMILIES["qwen3"]


class Codex:
    """One conversation, in a home and a working folder of its own."""

    def __init__(self, program, folder, url, model="default", context=CONTEXT, idle_seconds=300):
        self._program = program
        self.home = Path(tempfile.mkdtemp(dir=folder))
        self.work = Path(tempfile.mkdtemp(dir=folder))
        self._begun = False
        config = CONFIG.format(model=model, url=url, context=context, idle_ms=1000 * idle_seconds)
        (self.home / "config.toml").write_text(config)

    def say(self, text, *options):
        """The last answer, or the reason why the turn failed."""
        resume = ["resume", "--last"] if self._begun else []
        self._begun = True
        done = subprocess.run(
            [self._program, "exec", *options, *resume, "--json", "--skip-git-repo-check", text],
            cwd=self.work,
            env={"PATH": os.environ["PATH"], "HOME": str(self.home), "CODEX_HOME": str(self.home)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        events = [json.loads(line) for line in done.stdout.splitlines()]
        assert events, done.stderr
        if events[-1]["type"] == "turn.failed":
            return f"Failed: {events[-1]['error']['message']}"
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return [item["text"] for item in items if item["type"] == "agent_message"][-1]


@contextmanager
def scripted(front, *replies, wait=0):
    """Each request that is served gets the next reply, after `wait` seconds. Yields their prompts."""
    backend, remaining, prompts = front.backend, iter(replies), []
    backend.reset()
    backend.context_length = backend.pool_tokens = CONTEXT
    play = backend.play

    async def play_next(prompt, choice):
        prompts.append(front.service.tokenizer.decode(prompt.tokens))
        await asyncio.sleep(wait)
        front.say(next(remaining))
        await play(prompt, choice)

    with mock.patch.object(backend, "play", play_next):
        yield prompts


def call(name, **arguments):
    return FAMILY.write([(name, arguments)])


def expect(found, wanted):
    assert wanted in found, f"{wanted!r} is not in {found[-2000:]!r}"


def tool_loop(front, start):
    codex = start()
    (codex.work / "chart.png").write_bytes(base64.b64decode(PIXEL))
    both = call("exec_command", cmd="echo $((6 * 7)) | tee answer.txt") + call("view_image", path="chart.png")
    with scripted(front, f"<think>I will look.</think>{both}", "It is 42.") as prompts:
        expect(codex.say("Work out the answer."), "It is 42.")
    expect((codex.work / "answer.txt").read_text(), "42")
    expect(prompts[1], "<think>I will look.</think>")
    expect(prompts[1], "42\n<tool>[The image was left out")


def custom_tool_and_tool_search(front, start):
    codex = start(model=KNOWN_MODEL)
    patch = "*** Begin Patch\n*** Add File: tide.txt\n+High at noon.\n*** End Patch\n"
    replies = (call("apply_patch", input=patch), call("tool_search", query="get goal"), call("goals.get_goal"), "Done.")
    with scripted(front, *replies) as prompts:
        expect(codex.say("Note the tide."), "Done.")
    expect((codex.work / "tide.txt").read_text(), "High at noon.")
    assert "goals.get_goal" not in prompts[1]
    expect(prompts[2], "goals.get_goal")
    expect(prompts[3].rpartition("<tool>")[2], '"goal"')


def long_prefill(front, start):
    with scripted(front, "At last.", wait=PREFILL_SECONDS):
        expect(start(idle_seconds=IDLE_SECONDS).say("Hello"), "At last.")


def long_prefill_fails_without_pings(front, start):
    with scripted(front, "At last.", wait=PREFILL_SECONDS), mock.patch.object(reply, "PING_SECONDS", 3600):
        expect(start(idle_seconds=IDLE_SECONDS).say("Hello"), "idle timeout")


def full_context(front, start):
    """The output of tools overruns the context. So does the request for a summary, until Codex has shortened it."""
    with scripted(front, "Hello."):
        start().say("Hello")
        context = len(front.backend.prompts[0].tokens) + 12_000
    replies = ("Tide " * 2300 + call("exec_command", cmd="seq 100000 101000") * 4, "We counted.", "Done.")
    refusals = front.service.refusals
    with scripted(front, *replies) as prompts, mock.patch.object(refusals, "add", wraps=refusals.add) as refused:
        front.backend.context_length = context
        expect(start(context=context).say("Count."), "Done.")
    assert refused.called, "the context was never full"
    expect(prompts[-1], "We counted.")
    assert "100001" not in prompts[-1]


def context_shorter_than_codex_believes(front, start):
    """Codex understands the refusal, but does not compact by itself."""
    with scripted(front):
        front.backend.context_length = 1000
        expect(start().say("Hello"), "ran out of room in the model's context window")


CHECKS = [
    tool_loop,
    custom_tool_and_tool_search,
    full_context,
    context_shorter_than_codex_believes,
    long_prefill,
    long_prefill_fails_without_pings,
]


def run_scripted(program, folder, checks):
    write_checkpoint(folder / "model")
    failures = 0
    with serving(make_service(folder / "model", other_names=[KNOWN_MODEL])) as front:
        use_template(front, FAMILY.template)
        for check in checks:
            try:
                check(front, lambda **settings: Codex(program, folder, front.url, **settings))
                print(f"{check.__name__}: passed", flush=True)
            except (AssertionError, OSError) as error:
                failures += 1
                print(f"{check.__name__}: FAILED: {error}", flush=True)
    return failures


def run_real(program, folder, model):
    """Codex's own instructions and all its tools would overrun a small model's context."""
    instructions = folder / "instructions.md"
    instructions.write_text("Answer in one short sentence.")
    settings = [f'model_instructions_file="{instructions}"', "features.multi_agent=false", "features.goals=false"]
    with Server(model, env={"HF_HUB_OFFLINE": "1"}) as server:
        context = server.get("/v1/models")["data"][0]["max_model_len"]
        codex = Codex(program, folder, server.url, context=context, idle_seconds=IDLE_SECONDS)
        began = time.monotonic()
        answer = codex.say("What is the capital of France?", *(f"--config={setting}" for setting in settings))
        print(f"After {time.monotonic() - began:.0f} s: {answer}")
    return answer.startswith("Failed: ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("codex", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--only", choices=[check.__name__ for check in CHECKS])
    arguments = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        script = 'ip link set lo up && exec "$@"'
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh", *again])
    program = arguments.codex.absolute()
    print(subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout.strip())
    checks = [check for check in CHECKS if arguments.only in (None, check.__name__)]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model:
            sys.exit(run_real(program, Path(folder), arguments.model))
        sys.exit(run_scripted(program, Path(folder), checks))


if __name__ == "__main__":
    main()
