"""Faults for real stage processes. They enter as a model, a mailbox and a scheduler, like the production ones.

A test sets rules in a folder that the stages watch. Always on: every step is logged, and every block that holds
nothing is filled with NaN, so that a read of the wrong slot cannot pass for a right one.
"""

import json
import os
import sys
import threading
import time
from fnmatch import fnmatch
from pathlib import Path

from baton.common import messages as m
from baton.common.errors import UserError
from baton.common.retention import Keeps
from baton.decode.actor import DecodeActor
from baton.prefill.actor import PrefillActor
from benchmarks.harness.cluster import ROOT, Server, wait_for

FOLDER = "BATON_TEST_FAULTS"
NAN_TOKEN = 0


class Rules:
    """Each kind of rule names its shards with a pattern.

    pause    a step that reaches position `at`, with at least `drafted` tokens of draft, waits until the rule goes
    hold     pieces from position `at` on are kept back until the rule goes
    fail     a step of more than `above` tokens runs, and then raises MemoryError
    slow     every step takes `seconds` more
    nan      the activations of NAN_TOKEN become NaN
    test    its links fail their tests
    leak     the next release is skipped
    refuse   a load fails, if the model's folder matches the pattern `folder`
    """

    def __init__(self, folder):
        self.folder = Path(folder)

    def set(self, kind, shards, **details):
        self.clear(kind)
        (self.folder / "new").write_text(json.dumps({"shards": shards} | details))
        (self.folder / "new").rename(self.folder / f"{kind}.rule")

    def clear(self, kind="*"):
        for path in (*self.folder.glob(f"{kind}.rule"), *self.folder.glob(f"{kind}.struck")):
            path.unlink(missing_ok=True)

    def get(self, kind, shard):
        try:
            rule = json.loads((self.folder / f"{kind}.rule").read_text())
        except FileNotFoundError:
            return None
        return rule if fnmatch(shard, rule["shards"]) else None

    def strike(self, kind, shard):
        (self.folder / f"{kind}.struck").write_text(shard)

    def struck(self, kind):
        """Wait until the rule has met a shard, and return its name."""
        path = self.folder / f"{kind}.struck"
        return wait_for(lambda: path.exists() and path.read_text(), f"a stage to {kind}")

    def note(self, **event):
        with (self.folder / "steps").open("a") as log:
            log.write(json.dumps(event) + "\n")

    def take_steps(self):
        """The beginnings and ends of steps since the last call, of all shards, in the order that they happened."""
        path = self.folder / "steps"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]


class FaultyModel:
    def __init__(self, model, rules, name, paging):
        self.model, self.rules, self.name, self.paging = model, rules, name, paging

    def __getattr__(self, name):
        return getattr(self.model, name)

    def warm_up(self):
        self.model.warm_up()
        self.poison(slice(None))

    def poison(self, pages):
        """All ones are NaN in every type."""
        self.model.pages.memory[pages] = 255

    def forward(self, works, hidden):
        rules, name = self.rules, self.name
        while (rule := rules.get("pause", name)) and any(
            work.start >= rule["at"] and work.drafted >= rule.get("drafted", 0) for work in works
        ):
            rules.strike("pause", name)
            time.sleep(0.02)
        rules.note(shard=name, begins=[(work.request, work.start, work.known_end) for work in works])
        # Only the first stage hears of a release, so every stage also spoils a block before its first write.
        for work in works:
            for extent in work.new_blocks:
                group = self.paging.groups[extent.group]
                written = max(-(-(work.start - extent.start) // self.paging.page_size), 0)
                if group.keeps is not Keeps.SNAPSHOT and not work.replays:
                    self.poison(extent.pages[written * group.pages :])
        forward = self.model.forward(works, hidden)
        tokens = [token for work in works for token in work.tokens]
        if rules.get("nan", name):
            forward.hidden.numpy()[[row for row, token in enumerate(tokens) if token == NAN_TOKEN]] = float("nan")
        if rule := rules.get("slow", name):
            time.sleep(rule["seconds"])
        rules.note(shard=name, ends=True)
        if (rule := rules.get("fail", name)) and len(tokens) > rule["above"]:
            raise MemoryError("planted")
        return forward


class FaultyMailbox:
    def __init__(self, mailbox, rules, name):
        self.mailbox, self.rules, self.name = mailbox, rules, name

    def __getattr__(self, name):
        return getattr(self.mailbox, name)

    def try_link(self, to, seconds):
        result = self.mailbox.try_link(to, seconds)
        if result and self.rules.get("test", self.name):
            return m.LinkTestResult(result.number, "planted")
        return result

    def send(self, to, message, payload=None):
        rule = self.rules.get("hold", self.name) if isinstance(message, m.Piece) else None
        if rule and message.tokens[0] >= rule["at"]:
            self.rules.strike("hold", self.name)
            threading.Thread(target=self._send_later, args=(to, message, payload), daemon=True).start()
        else:
            self.mailbox.send(to, message, payload)

    def _send_later(self, *message):
        while self.rules.get("hold", self.name):
            time.sleep(0.02)
        self.mailbox.send(*message)


def faulty(role):
    class Actor(role):
        def make_model(self, *arguments):
            self.rules, given = Rules(os.environ[FOLDER]), self.assignment
            if (rule := self.rules.get("refuse", given.name)) and fnmatch(self.checkpoint.folder.name, rule["folder"]):
                raise UserError("Its load was told to fail.")
            return FaultyModel(super().make_model(*arguments), self.rules, given.name, self.plan.paging)

        def make_mailbox(self, deliver):
            return FaultyMailbox(super().make_mailbox(deliver), self.rules, self.assignment.name)

        def make_scheduler(self, layout, limits):
            scheduler = super().make_scheduler(layout, limits)
            pool, release = scheduler.pool, scheduler.pool.release

            def release_and_spoil(blocks):
                if self.rules.get("leak", self.assignment.name):
                    self.rules.clear("leak")
                    return
                free = len(pool._free)
                release(blocks)
                self.model.poison(pool._free[free:])

            pool.release = release_and_spoil
            return scheduler

    Actor.__name__ = Actor.__qualname__ = f"Faulty{role.__name__}"  # by which other processes import it
    return Actor


FaultyPrefillActor, FaultyDecodeActor = faulty(PrefillActor), faulty(DecodeActor)


class FaultyServer(Server):
    def __init__(self, folder, model, *flags):
        self.rules = Rules(folder)
        if not any(str(flag).startswith("--speculative") for flag in flags):  # rules name positions and count steps
            flags = (*flags, "--speculative-algorithm", "none")
        launcher = "from tests.support.faults import launch; launch()"
        env = {FOLDER: str(folder), "PYTHONPATH": str(ROOT)}
        super().__init__(model, *flags, command=(sys.executable, "-c", launcher), env=env)


def launch():
    from baton.deploy.command.cli import parse_serve_args
    from baton.deploy.command.serve import serve

    serve(parse_serve_args(sys.argv[1:]), {"prefill": FaultyPrefillActor, "decode": FaultyDecodeActor})
