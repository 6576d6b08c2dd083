"""Promise 6 for one epoch: nothing waits for what it does not need, calls take turns, bytes are bounded."""

from collections import Counter

from baton.common import messages as m
from baton.common.scheduler.sequence import Phase
from tests.simulator.sharing import WaitChecks

LONGEST_IDLE = 40.0  # many round trips, and a fifth of the transfer timeout


def cell_count(layers, heads):
    return (layers[1] - layers[0]) * (heads[1] - heads[0])


class IsolationChecks:
    def __init__(self, node):
        self.node, self.world = node, node.world
        self.scheduler, self.limits = node.scheduler, node.scheduler.limits
        self.ready = {}  # sequence: its position, and the time and step count at which it was first seen there
        self.last_progress, self.steps = 0.0, 0
        self.waits = WaitChecks(node)
        self.ungranted = {}  # request: its Open, and how often each other call has passed it
        self.out_of_turn = 0  # grants to resumed requests and to choices that share a prompt, which rightly go first

    def command(self, command):
        if isinstance(command, m.Open) and not command.resumed and command.parent is None:
            self.ungranted[command.request] = command, Counter()
        elif isinstance(command, m.Abort):
            self.ungranted.pop(command.request, None)

    def step(self, step):
        if step.works or step.sends:
            self.last_progress = self.world.now
            self.steps += bool(step.works)

    def events(self, events):
        # With one running place, every waiting request lacks the same thing, so the order alone decides.
        if self.limits.max_running == 1:
            for event in events:
                if isinstance(event, m.Granted):
                    self.took_its_turn(event.request)

    def took_its_turn(self, request):
        if request not in self.ungranted:
            self.out_of_turn += 1
            return
        granted = self.ungranted.pop(request)[0].call
        seen = {granted.number}
        for opened, passes in self.ungranted.values():
            if opened.call.number not in seen:
                seen.add(opened.call.number)
                assert opened.call.priority >= granted.priority, "promise 6: a lower priority went first"
                passes[granted.number] += opened.call.priority == granted.priority
                assert passes[granted.number] <= 2 + self.out_of_turn, "promise 6: calls do not take turns"

    def at_rest(self):
        """The scheduler has issued all that it will until it hears more."""
        ready, calls = {}, set()
        for sequence in self.scheduler._sequences.values():
            if sequence.phase is Phase.WAITING:
                calls.add(sequence.call.number)
            elif self.has_all_it_needs(sequence):
                ready[sequence] = self.advances(sequence)
        self.ready = ready
        for call in calls:
            self.lacks_room(call)
        self.sockets()
        self.waits.at_rest()

    def has_all_it_needs(self, sequence):
        sender = sequence.sender
        if not (sequence.runnable or sequence.owes_state):
            return False
        if not sender:
            return True
        return self.world.network.is_clear(self.node.name, sender.link.to.pipeline) and not self.is_stranded(sequence)

    def is_stranded(self, sequence):
        """Its receiver is dead, and its router cannot say so. Only a timeout ends it."""
        receiver = sequence.sender.link.to
        node, _ = self.world.network.addresses[receiver.shards[0].name]
        is_dead = not node.alive or node.layout != receiver
        return is_dead and self.node.switchboard._owners[sequence.request].stream.is_cut

    def advances(self, sequence):
        now, position = (
            self.world.now,
            (sequence.cursor, sequence.sender and (sequence.sender.next, sequence.sender.last_point)),
        )
        was, since, steps = self.ready.get(sequence, (None, now, self.steps))
        if was != position:
            return position, now, self.steps
        if self.node.lost_a_step:
            return was, since, steps
        assert now - max(since, self.last_progress) < LONGEST_IDLE, "promise 6: it waits for what it does not need"
        if sequence.generating and not sequence.isolated:
            assert self.steps - steps <= 2 * self.limits.max_running, "promise 6: a stream misses its turn"
        return was, since, steps

    def lacks_room(self, call):
        """Some waiting sequence of the call must lack something. This counts generously what it might need."""
        scheduler, limits = self.scheduler, self.limits
        waiting = [each for each in scheduler._sequences.values() if each.phase is Phase.WAITING]
        loader = scheduler.tiers.loader
        own = [each for each in waiting if each.call.number == call and not loader.is_waiting(each)]
        if len(scheduler._holders) + loader.waiters >= limits.max_running or any(map(self.is_held_back, own)):
            return
        if scheduler.tiers.is_holding_back or not own:
            return

        def pages(sequence):
            return limits.paging.pages_for(len(sequence.tokens) + limits.headroom_tokens) + limits.paging.row_pages

        kept = max((pages(each) for each in waiting if each.passes >= limits.max_passes), default=0)
        needed = max(map(pages, own)) + kept + scheduler._spare_pages + limits.pages_for_other_calls
        if self.node.role == "prefill" and scheduler._holders:
            needed += limits.pages // 4  # for other links
        pool = scheduler.pool.counts()
        assert pool.free + pool.cached < needed, "promise 6: it waits although there is room for it"

    def is_held_back(self, sequence):
        if self.node.role == "prefill":
            return sequence.waits_for == "link"
        is_local = sequence.opened.local or sequence.prompt_end <= self.limits.local_tokens
        return bool(self.scheduler._starved or (self.scheduler._grants and not is_local))

    def sockets(self):
        if queued := self.world.network.queued.get(self.node):
            pieces = [message for _, _, message, kv in queued if kv]
            chunks = {(each.target, each.epoch, each.loan, each.offset): each.nbytes for each in pieces}
            counted = self.limits.sending_bytes - self.scheduler.flow.links._free
            assert sum(chunks.values()) <= counted, "promise 6: sockets hold bytes that nobody counts"

    def staging(self, index):
        if "repeated" in self.world.scenario.rates:
            return  # no sender can answer for the bytes that the network makes up
        shard = self.node.layout.shards[index]
        pieces = [piece for piece, _ in self.node.stages[index].staged.values()]
        size = sum(piece.nbytes * cell_count(piece.layers, piece.heads) for piece in pieces)
        room = self.limits.staging_bytes * cell_count(shard.layers, shard.heads)
        assert size <= room, "promise 6: staging holds more than the plan"
